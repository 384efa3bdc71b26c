"""riffle takes a text corpus from raw files to scored, bucketed and exactly shuffled shards."""

from importlib import import_module

from riffle._version import __version__
from riffle.errors import DataError, RefusedError, RiffleError

# Importing `typing` would double the time that `import riffle` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from riffle.engine.summary import Summary
    from riffle.pipeline import run
    from riffle.stages.annotate import annotate
    from riffle.stages.bucket.stage import bucket
    from riffle.stages.calibrate import calibrate
    from riffle.stages.count import count
    from riffle.stages.shuffle.stage import shuffle

__all__ = [
    "DataError",
    "RefusedError",
    "RiffleError",
    "Summary",
    "__version__",
    "annotate",
    "bucket",
    "calibrate",
    "count",
    "run",
    "shuffle",
]

# These load Arrow and numba, so they are imported on first use.
_LAZY = {
    "Summary": "riffle.engine.summary",
    "annotate": "riffle.stages.annotate",
    "bucket": "riffle.stages.bucket.stage",
    "calibrate": "riffle.stages.calibrate",
    "count": "riffle.stages.count",
    "run": "riffle.pipeline",
    "shuffle": "riffle.stages.shuffle.stage",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'riffle' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

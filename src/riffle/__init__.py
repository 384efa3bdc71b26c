"""riffle takes a text corpus from raw files to the first training step."""

from importlib import import_module

from riffle._version import __version__
from riffle.errors import CacheWarning, DataError, RefusedError, RiffleError

# Importing `typing` would double the time that `import riffle` takes.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from riffle import sft
    from riffle.commands.annotate import annotate
    from riffle.commands.bucket import bucket
    from riffle.commands.calibrate import calibrate
    from riffle.commands.count import count
    from riffle.commands.dedup import dedup
    from riffle.commands.run.run import run
    from riffle.commands.shuffle.stage import shuffle
    from riffle.commands.tokenize import tokenize
    from riffle.commands.train.command import train
    from riffle.dataset.dataset import Dataset
    from riffle.dataset.first import main_process_first
    from riffle.dataset.load import load
    from riffle.dataset.mixture import concatenate, mix
    from riffle.dataset.mixture_file import load_mixture
    from riffle.dataset.sampler import Sampler
    from riffle.engine.summary import Summary
    from riffle.inspect.diff.compare import diff
    from riffle.inspect.query import sql
    from riffle.inspect.report import report
    from riffle.inspect.salvage import salvage
    from riffle.inspect.status import status
    from riffle.inspect.verify import verify
    from riffle.recipe.build import build
    from riffle.recipe.init.command import init

__all__ = [
    "CacheWarning",
    "DataError",
    "Dataset",
    "RefusedError",
    "RiffleError",
    "Sampler",
    "Summary",
    "__version__",
    "annotate",
    "bucket",
    "build",
    "calibrate",
    "concatenate",
    "count",
    "dedup",
    "diff",
    "init",
    "load",
    "load_mixture",
    "main_process_first",
    "mix",
    "report",
    "run",
    "salvage",
    "sft",
    "shuffle",
    "sql",
    "status",
    "tokenize",
    "train",
    "verify",
]

# These load Arrow and numba, so they are imported on first use.
_LAZY = {
    "Dataset": "riffle.dataset.dataset",
    "Sampler": "riffle.dataset.sampler",
    "concatenate": "riffle.dataset.mixture",
    "load": "riffle.dataset.load",
    "load_mixture": "riffle.dataset.mixture_file",
    "main_process_first": "riffle.dataset.first",
    "mix": "riffle.dataset.mixture",
    "Summary": "riffle.engine.summary",
    "annotate": "riffle.commands.annotate",
    "bucket": "riffle.commands.bucket",
    "build": "riffle.recipe.build",
    "diff": "riffle.inspect.diff.compare",
    "init": "riffle.recipe.init.command",
    "sql": "riffle.inspect.query",
    "calibrate": "riffle.commands.calibrate",
    "count": "riffle.commands.count",
    "dedup": "riffle.commands.dedup",
    "tokenize": "riffle.commands.tokenize",
    "train": "riffle.commands.train.command",
    "report": "riffle.inspect.report",
    "run": "riffle.commands.run.run",
    "salvage": "riffle.inspect.salvage",
    "shuffle": "riffle.commands.shuffle.stage",
    "status": "riffle.inspect.status",
    "verify": "riffle.inspect.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "sft":
            return import_module("riffle.sft")
        if name not in _LAZY:
            raise AttributeError(f"module 'riffle' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)

"""What decides the shards of a shuffle."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from typing_extensions import Self

from riffle import permutation
from riffle.errors import RefusedError, as_integer, require_choice
from riffle.formats.columns.chats import describe_chats
from riffle.formats.columns.fields import list_names
from riffle.formats.streams.compression import SUFFIXES
from riffle.keys import Sharding, TextField

_MOST_REPEATS = 10_000


@dataclass(frozen=True, kw_only=True)
class ShuffleSettings(TextField, Sharding):
    repeat: dict[str, Fraction] = field(default_factory=dict)

    @classmethod
    def of(cls, seed: int, lines: int, compression: Any, holdout: float | None, repeat: Any, text: str) -> Self:
        sharding = {"seed": seed, "lines_per_shard": lines, "compression": compression, "holdout": holdout}
        return cls(**sharding, repeat=parse_repeat(repeat), text_field=text)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", as_integer("--seed", self.seed))
        object.__setattr__(self, "lines_per_shard", as_integer("--lines-per-shard", self.lines_per_shard, minimum=1))
        require_choice("--compression", self.compression, SUFFIXES)
        if self.holdout is not None and not (isinstance(self.holdout, int | float) and 0 <= self.holdout < 1):
            raise RefusedError(f"--holdout must be a share below 1, such as 0.001, not {self.holdout!r}.")

    def describe(self) -> dict[str, Any]:
        holdout = {"share": self.holdout, "--text-field": self.text_field, **describe_chats(self.text_field)}
        return {
            "--seed": self.seed,
            "--lines-per-shard": self.lines_per_shard,
            "--compression": self.compression,
            "permutation version": permutation.VERSION,
            **({"--repeat": {name: _plain(times) for name, times in self.repeat.items()}} if self.repeat else {}),
            **({"--holdout": holdout} if self.holdout else {}),
        }

    def require_sources(self, present: Collection[str], what: str) -> None:
        if unknown := [name for name in self.repeat if name not in present]:
            raise RefusedError(f"--repeat names {unknown[0]!r}, but {what} are {list_names(list(present))}.")


def parse_repeat(given: str | Mapping[str, float] | None) -> dict[str, Fraction]:
    if given is None:
        return {}
    pairs = [part.rpartition("=")[::2] for part in given.split(",")] if isinstance(given, str) else list(given.items())
    repeat: dict[str, Fraction] = {}
    for name, times in pairs:
        name = str(name).strip().rstrip("/")
        try:
            # Through its digits, so that 0.1 is a tenth.
            if not name or not 0 <= float(times) <= _MOST_REPEATS:
                raise ValueError
            exact = Fraction(repr(float(times)))
        except (ValueError, TypeError):
            form = f"names with numbers from 0 to {_MOST_REPEATS:,}, as in High=3,Medium=0.5,Low=0"
            raise RefusedError(f"--repeat must be {form}, not {given!r}.") from None
        if name in repeat:
            raise RefusedError(f"--repeat names {name!r} twice. Give it once.")
        repeat[name] = exact
    return repeat


def _plain(times: Fraction) -> float:
    return int(times) if times.denominator == 1 else float(times)

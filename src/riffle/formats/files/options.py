"""The user's choices about reading input. Each input file carries them to wherever it is read."""

import codecs
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath, PurePosixPath
from typing import TypedDict

from riffle.errors import RefusedError, require_choice

MAX_RECORD_BYTES = 256 << 20
WHOLE_OBJECT = "."
VALUE_OPTIONS = {"--encoding": "encoding", "--header": "header", "--quotes": "quotes", "--rows-key": "rows_key"}
EXTRACTOR = "resiliparse"
IN_PLANS = (*VALUE_OPTIONS, "--lines", "--no-extract", EXTRACTOR)
"""The settings of a plan that come from its input, and not from its stage."""

_ASCII_WITH_SHIFTS = "a,\n\x1b$BF|\x1b(B ~{F|~} +AOk-"
_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?) *((?P<prefix>[KMGT])I?)?B?", re.IGNORECASE)


class FileKeywords(TypedDict, total=False):
    """Which files are read, and how they are decoded."""

    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    encoding: str | None
    max_record: int | str | None
    header: str | Sequence[str] | None
    quotes: str | None
    rows_key: str | None
    lines: bool
    extract: bool


class ReadingKeywords(FileKeywords, total=False):
    """Those of `parse_reading`. Each is also a flag, and a source's key."""

    on_error: str
    split: str | None


@dataclass(frozen=True, kw_only=True)
class Reading:
    skip: bool = False
    """Bad records are passed over, rather than raised."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    encoding: str | None = None
    """The code page of tables and texts that are not Unicode."""
    max_record: int = MAX_RECORD_BYTES
    header: str | None = None
    """Of tables: "first", "none", or the names of the columns with commas between."""
    quotes: str | None = None
    """In a TSV: "text" or "csv"."""
    rows_key: str | None = None
    split: str | None = None
    lines: bool = False
    """Each line of plain text is a document, and not each file."""
    extract: bool = True
    """A crawl's pages give their main text, and not their HTML."""

    def wants(self, name: str) -> bool:
        return (not self.include or _matches(name, self.include)) and not _matches(name, self.exclude)

    def names_suffix(self, name: str, suffix: str) -> bool:
        """Whether a pattern of --include that selects the file spells out this suffix."""
        return _matches(name, tuple(one for one in self.include if suffix.lower() in one.lower()))

    def asks_for(self, name: str) -> bool:
        """Whether --include names the file's own suffix, which makes it data whatever that is."""
        suffix = PurePosixPath(name).suffix if self.include else ""
        return bool(suffix) and _matches(name, tuple(one for one in self.include if one.endswith(suffix)))

    def describe(self) -> dict[str, str | bool]:
        """For a plan or a cache key: what makes the same bytes give other values."""
        values = {option: getattr(self, name) for option, name in VALUE_OPTIONS.items()}
        values |= {"--lines": self.lines, "--no-extract": not self.extract}
        return {option: value for option, value in values.items() if value}

    def too_long(self) -> str:
        return f"the record is over the limit of {self.max_record >> 20} MB. Split it, or raise --max-record"


STRICT = Reading()


def parse_reading(
    on_error: str = "fail",
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    encoding: str | None = None,
    max_record: int | str | None = None,
    header: str | Sequence[str] | None = None,
    quotes: str | None = None,
    rows_key: str | None = None,
    split: str | None = None,
    lines: bool = False,
    extract: bool = True,
) -> Reading:
    for option, value in (("lines", lines), ("extract", extract)):
        if not isinstance(value, bool):
            raise RefusedError(f"`{option}` must be true or false, not {value!r}.")
    if quotes is not None:
        require_choice("--quotes", quotes, ("text", "csv"))
    require_choice("--on-error", on_error, ("fail", "skip"))
    return Reading(
        skip=on_error == "skip",
        include=_patterns(include),
        exclude=_patterns(exclude),
        encoding=None if encoding is None else _code_page(encoding),
        max_record=MAX_RECORD_BYTES if max_record is None else parse_size("--max-record", max_record, 1 << 20),
        header=header if isinstance(header, str | None) else ",".join(header),
        quotes=quotes,
        rows_key=rows_key,
        split=split,
        lines=lines,
        extract=extract,
    )


def _patterns(given: str | PurePath | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str | PurePath) else given or ()))


def _code_page(name: str) -> str:
    """The reader passes ASCII on as it is, so an encoding that spells other letters with it cannot serve."""
    with contextlib.suppress(LookupError, UnicodeError):
        if _ASCII_WITH_SHIFTS.encode("ascii").decode(name) == _ASCII_WITH_SHIFTS:
            return codecs.lookup(name).name
    raise RefusedError(
        f"--encoding must be a code page such as cp1251 or shift_jis, not {name!r}. Save other text as UTF-8."
    )


def parse_size(option: str, size: int | str, smallest: int) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        value = int(float(match["number"]) * 1024 ** " KMGT".index((match["prefix"] or " ").upper()))
        if value >= smallest:
            return value
    least = f"{smallest >> 20}MB" if smallest >> 20 else f"{smallest >> 10}KB"
    raise RefusedError(f"{option} must be a size of at least {least}, such as 512MB or 2GB, not {size!r}.")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """By the file's own name or path, or by those of a folder that holds it."""
    path = PurePosixPath(name)
    names = {*path.parts, name, *map(str, path.parents[:-1])}
    wanted = {form.rstrip("/") for pattern in patterns for form in (pattern, pattern.removeprefix("**/"))}
    return any(one == pattern or fnmatchcase(one, pattern) for one in names for pattern in wanted)

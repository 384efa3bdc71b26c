"""The user's choices about reading input. Each input file carries them to wherever it is read."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

MAX_RECORD_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    skip: bool = False
    """Bad records are passed over, rather than raised."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    encoding: str | None = None
    """The code page of tables that are not Unicode."""
    max_record: int = MAX_RECORD_BYTES

    def wants(self, name: str) -> bool:
        return (not self.include or _matches(name, self.include)) and not _matches(name, self.exclude)

    def asks_for(self, name: str) -> bool:
        """Whether --include names the file's own suffix, which makes it data whatever that is."""
        suffix = PurePosixPath(name).suffix
        return bool(suffix) and _matches(name, tuple(one for one in self.include if one.endswith(suffix)))

    def too_long(self) -> str:
        return f"the record is over the limit of {self.max_record >> 20} MB. Split it, or raise --max-record"


STRICT = Reading()


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """By the file's own name or path, or by those of a folder that holds it."""
    path = PurePosixPath(name)
    names = {*path.parts, name, *map(str, path.parents[:-1])}
    wanted = {form.rstrip("/") for pattern in patterns for form in (pattern, pattern.removeprefix("**/"))}
    return any(one == pattern or fnmatchcase(one, pattern) for one in names for pattern in wanted)

"""Tell what kind of text the samples hold, and put the files that are alike together."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from riffle.formats.files.discovery import InputFile
from riffle.keys import Names
from riffle.recipe.init.sample import FileSample

PAGES, CODE, CHATS, SHORT, LONG, RECORDS = "pages", "code", "chats", "short texts", "long texts", "records"

_CODE_LINE = re.compile(
    r"""[;{}(\[]\s*$ | ^\s*(\#include|\#!|//|/\*|</?\w+[ >]|[)\]}]|@\w+$|\"\"\")
    | ^\s*(import\ [\w.]+|from\ [\w.]+\ import|(def|class|func|fn|function)\ \w+\s*[(:<]|return\b|end$)
    | ^\s*[\w.\[\]]+\ ?[-+:]?=\ ?\S | ^\s*[\w.]+\(.*\),?$ | ^\s+(if|for|while|else|elif|try|except|with)\b.*:$""",
    re.VERBOSE,
)
_LINES_JUDGED, _CODE_LINES = 200, 0.2
# Gopher's rules drop a text of under 50 words, and most of a book's length.
_SHORT_BYTES, _LONG_CHARACTERS = 400, 50_000
# The share of the rows from which the rules for pages would cost too much.
_TELLING_SHARES = {CODE: 0.25, LONG: 0.25, SHORT: 0.6}
ENOUGH_ROWS = 20
_UNLIKE = 0.2


@dataclass(frozen=True)
class Group:
    """Files that become one source."""

    kind: str
    text_field: Names
    samples: list[FileSample] = field(default_factory=list)
    files: list[InputFile] = field(default_factory=list)

    def weights(self) -> list[float]:
        """The bytes that each sample stands for: its file's, and a share of the nearest that were not sampled."""
        sampled = {sample.file.name for sample in self.samples}
        samples_below = Counter(folder for name in sampled for folder in folders_above(name))
        unseen = Counter[str]()
        for file in self.files:
            if file.name not in sampled:
                unseen[next(filter(samples_below.get, folders_above(file.name)), "")] += file.size
        return [
            sample.file.size + sum(unseen[own] / samples_below[own] for own in folders_above(sample.file.name))
            for sample in self.samples
        ]


def groups_of(files: Sequence[InputFile], samples: Sequence[FileSample]) -> list[Group]:
    """The largest first. A file that was not sampled goes with its neighbours, and none holds those without texts."""
    groups: dict[tuple[str, Names], Group] = {}
    homes: dict[str, Group | None] = {sample.file.name: None for sample in samples}
    for kind, sample in _judged([sample for sample in samples if not sample.problem]):
        group = homes[sample.file.name] = groups.setdefault((kind, sample.text_field), Group(kind, sample.text_field))
        group.samples.append(sample)
    votes = defaultdict[tuple[str, str | None], list[Group | None]](list)
    for name, home in homes.items():
        for place in _neighbourhoods(name):
            votes[place].append(home)
    usual = {place: _commonest(own) for place, own in votes.items()}
    for file in files:
        nearest = (usual[place] for place in _neighbourhoods(file.name) if place in usual)
        if home := homes[file.name] if file.name in homes else next(nearest, None):
            home.files.append(file)
    return sorted(groups.values(), key=lambda group: -sum(file.size for file in group.files))


def folders_above(name: str) -> Iterator[str]:
    """The nearest first, and "" last."""
    while name:
        yield (name := name.rpartition("/")[0])


def _neighbourhoods(name: str) -> Iterator[tuple[str, str | None]]:
    return ((folder, suffix) for folder in folders_above(name) for suffix in (posixpath.splitext(name)[1], None))


def _commonest(homes: list[Group | None]) -> Group | None:
    counts = Counter(id(home) for home in homes if home)
    return max(homes, key=lambda home: counts[id(home)])


def _judged(samples: Sequence[FileSample]) -> Iterator[tuple[str, FileSample]]:
    """A few rows say little, so they are judged with their folder, and a folder differs only if it plainly does."""
    pools = defaultdict[Names, dict[str, list[FileSample]]](lambda: defaultdict(list))
    for sample in samples:
        if sample.other_texts or not isinstance(sample.text_field, str):
            yield RECORDS, sample
        elif sample.is_chat:
            yield CHATS, sample
        else:
            name = sample.file.name
            pools[sample.text_field][name if len(sample.texts) >= ENOUGH_ROWS else posixpath.dirname(name)].append(
                sample
            )
    for places in pools.values():
        counts = [Counter(_kind_of_text(text) for one in own for text in one.texts) for own in places.values()]
        usual = _kind_of(sum(counts, Counter[str]()))
        for own, count in zip(places.values(), counts, strict=True):
            is_telling = count.total() >= ENOUGH_ROWS // 4 or count[LONG] or count[CODE] > 1 or usual != PAGES
            is_unlike = is_telling and count[usual] < _UNLIKE * count.total()
            yield from ((_kind_of(count) if is_unlike else usual, sample) for sample in own)


def _kind_of(counts: Counter[str]) -> str:
    return next((kind for kind, share in _TELLING_SHARES.items() if counts[kind] >= share * counts.total()), PAGES)


def _kind_of_text(text: str) -> str:
    lines = [line[-200:] for line in text.split("\n", _LINES_JUDGED)[:_LINES_JUDGED] if line.strip()]
    if sum(bool(_CODE_LINE.search(line)) for line in lines) >= max(2, _CODE_LINES * len(lines)):
        return CODE
    return LONG if len(text) > _LONG_CHARACTERS else SHORT if len(text.encode()) < _SHORT_BYTES else PAGES

"""Tell a dataset's splits from the names of its files, by the conventions of the Hugging Face Hub."""

import re
from collections.abc import Iterable

TRAIN = "train"

# In this order, so that a name such as `train_eval` is held out.
_WORDS = {"test": "test|testing|eval|evaluation", "validation": "validation|valid|dev|val", TRAIN: "train|training"}
_NAMED = {split: re.compile(rf"(^|[-._ 0-9/=])({words})(set)?([-._ 0-9/]|$)", re.I) for split, words in _WORDS.items()}
_ANY_SPLIT = re.compile("|".join([*_WORDS.values(), "-of-"]), re.I)
_ORDER = {TRAIN: 0, "validation": 1, "test": 2}
_SHARD = re.compile(r"data/(?P<split>\w+(\.\w+)*)-\d{5}-of-\d{5}[^/]*")


def find_splits(names: Iterable[str]) -> dict[str, list[str]]:
    """The files of each split. Those whose names tell none are left out."""
    names = [name for name in names if _ANY_SPLIT.search(name)]
    found = []
    for split_of in (_of_shard, _of_folder, _of_file):
        splits: dict[str, list[str]] = {}
        for name in names:
            if split := split_of(name):
                splits.setdefault(split, []).append(name)
        found.append(dict(sorted(splits.items(), key=lambda item: (_ORDER.get(item[0], 3), item[0]))))
    return next(filter(would_leak, found), None) or next(filter(None, found), {})


def would_leak(splits: Iterable[str]) -> bool:
    """Whether reading them as one would train on rows that are held out."""
    kinds = {_of_words(split) for split in splits}
    return TRAIN in kinds and len(kinds - {None}) > 1


def _of_shard(name: str) -> str | None:
    found = _SHARD.fullmatch(name)
    return found["split"] if found else None


def _of_folder(name: str) -> str | None:
    return _of_words(name.rpartition("/")[0])


def _of_file(name: str) -> str | None:
    return _of_words(name.rpartition("/")[2])


def _of_words(name: str) -> str | None:
    return next((split for split, pattern in _NAMED.items() if pattern.search(name)), None)

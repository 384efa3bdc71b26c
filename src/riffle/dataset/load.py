"""Tell what kind of source was given, find its splits, and open those that were asked for."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.dataset.cache.entry import cache_root
from riffle.dataset.dataset import Dataset, Splits
from riffle.dataset.orders import Ordered, Selected, sliced
from riffle.dataset.rows import Joined, Rows
from riffle.dataset.sources.files import Patterns, as_patterns, file_source, named_files, saved_splits, subset_in_card
from riffle.dataset.sources.hub import HubDataset, hub_splits
from riffle.dataset.sources.objects import open_all_splits
from riffle.dataset.sources.source import DatasetsSource, ListSource
from riffle.dataset.sources.tokens import TokenSource, find_token_files, is_of_tokens, without_indexes
from riffle.dataset.unsupported import refuse_options
from riffle.engine.output import require_finished
from riffle.engine.plan import load_plan, stage_of
from riffle.errors import RefusedError, StoreError, explain_os_error
from riffle.formats.bad_input import unreadable
from riffle.formats.files.discovery import Input, InputFile, as_listed, find_input, is_data_name
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import STRICT, FileKeywords, Reading, parse_reading
from riffle.formats.files.splits import TRAIN, find_splits, would_leak
from riffle.formats.tokens.read import is_token_file, token_file_for
from riffle.phrases import some_of
from riffle.storage.fetching import each
from riffle.storage.folders import is_folder, status_of
from riffle.storage.places import Named, Place, absolute, below, is_named, name_of, place
from riffle.storage.remote.stores import at_commits

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_TERM = re.compile(r"(?P<name>[\w.-]+)(\[((?P<start>-?\d[\d_]*)(?P<of>%)?)?:((?P<end>-?\d[\d_]*)(?P<to>%)?)?\])?")

_Open = Callable[[], Rows]


@dataclass(frozen=True)
class _Offer:
    title: str
    splits: Mapping[str, _Open]
    whole: _Open | None = None
    """What it gives without `split`, where that is not its only split."""
    may_give_all: bool = False
    """Whether several splits come as a dict, and are not refused."""
    in_whole: str = "every file"


def load(
    source: Any,
    name: str | None = None,
    *,
    split: str | Sequence[str] | None = None,
    subset: str | None = None,
    revision: str | None = None,
    data_files: Any = None,
    data_dir: Named | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **options: Unpack[FileKeywords],
) -> Any:
    """Open files or objects, a Hub id, a list of rows, a dict of columns or a `datasets.Dataset` for random access.

    It gives a `Dataset`. Without `split`, a Hub id or a dict of `data_files` with several splits gives a dict of them.
    `name` is another word for `subset`. The first load of a file reads it once, and ranks that start together divide
    that work. For files and objects it takes the stages' own `include`, `exclude`, `encoding`, `max_record`, `header`,
    `quotes`, `rows_key`, `lines` and `extract`.
    """
    of_files: dict[str, Any] = {key: value for key, value in options.items() if key in FileKeywords.__annotations__}
    refuse_options("load", {key: value for key, value in options.items() if key not in of_files})
    if name is not None and subset not in (None, name):
        raise RefusedError(f"name and subset mean the same, but are {name!r} and {subset!r}. Give one.")
    reading = parse_reading(**of_files)
    finder = _Finder(cache_root(cache_dir), reading, name or subset, revision, data_files, data_dir, token)
    commits: dict[str, str] = {}
    try:
        with at_commits(lambda: commits):
            offer = finder.offer(source)
            if isinstance(split, list | tuple):
                return [Dataset(_chosen(offer, str(one))) for one in split]
            return Dataset(_chosen(offer, str(split))) if split is not None else _without_choice(offer)
    except StoreError as error:
        raise explain_os_error(error) from error
    except OSError as error:
        raise unreadable(place(os.fsdecode(error.filename or "the input")), error) from error


def _without_choice(offer: _Offer) -> Dataset | Splits:
    if offer.whole:
        return Dataset(offer.whole())
    if len(offer.splits) == 1:
        ((name, open_rows),) = offer.splits.items()
        return Dataset(open_rows(), name)
    if offer.may_give_all:
        return Splits({name: Dataset(open_rows()) for name, open_rows in offer.splits.items()})
    raise RefusedError(
        f"{offer.title} has the splits {', '.join(offer.splits)}. Choose one with split=, or join them on purpose "
        f'with split="{"+".join(offer.splits)}".'
    )


def _chosen(offer: _Offer, split: str) -> Rows:
    """As `datasets` spells it: `train`, `train[:10%]`, `train[:100]+test`, `all`."""
    if split == "all" and split not in offer.splits:
        return offer.whole() if offer.whole else Joined([open_rows() for open_rows in offer.splits.values()])
    parts = []
    for term in "".join(split.split()).split("+"):
        found = _TERM.fullmatch(term)
        if not found or (found["start"] and found["end"] and found["of"] != found["to"]):
            raise RefusedError(f"Cannot read the split {split!r}. Write it as train, train[:100] or train[:10%]+test.")
        if found["name"] not in offer.splits:
            remedy = "Choose one of those" + f", or leave split out to read {offer.in_whole}" * bool(offer.whole)
            raise RefusedError(
                f"{offer.title} has no split {found['name']!r}, only {', '.join(offer.splits)}. {remedy}."
            )
        rows = offer.splits[found["name"]]()
        ends = [int(found[end]) if found[end] else None for end in ("start", "end")]
        if found["of"] or found["to"]:
            if any(abs(end or 0) > 100 for end in ends):
                raise RefusedError(f"The split {split!r} has a percentage beyond 100.")
            ends = [end and round(end * len(rows) / 100) for end in ends]
        is_sliced = found["start"] or found["end"]
        parts.append(
            Ordered(rows, Selected(rows, f"select({term})", partial(sliced, slice(*ends)))) if is_sliced else rows
        )
    return parts[0] if len(parts) == 1 else Joined(parts)


@dataclass(frozen=True)
class _Finder:
    root: Path
    reading: Reading
    subset: str | None
    revision: str | None
    data_files: Any
    data_dir: Named | None
    token: str | bool | None

    def offer(self, source: Any) -> _Offer:
        if is_named(source):
            return self._named(source)
        kind, datasets = f"a {type(source).__name__}", sys.modules.get("datasets")
        self._refuse(kind, "subset", "revision", "data_files", "data_dir")
        if isinstance(source, list | tuple) and source and all(map(is_named, source)):
            return self._by_patterns("The list of paths", Path(), as_patterns(source))
        self._refuse_reading(kind)
        if datasets and isinstance(source, datasets.DatasetDict):
            return _Offer("This", {str(k): partial(DatasetsSource, rows, self.root) for k, rows in source.items()})
        if hasattr(type(source), "_riffle_identity"):  # Or the lazy result of `to_hf`.
            own = getattr(source, "_lazy", source)
            return _Offer("This", {TRAIN: lambda: own._shown})
        if datasets and isinstance(source, datasets.Dataset):
            name = str(source.split) if re.fullmatch(r"[\w.]+", str(source.split or "")) else TRAIN
            return _Offer("This", {name: partial(DatasetsSource, source, self.root)})
        if isinstance(source, list | tuple | Mapping):
            make = ListSource.of_columns if isinstance(source, Mapping) else ListSource
            return _Offer("This", {TRAIN: partial(make, source, self.root)})  # type: ignore[arg-type]
        raise RefusedError(
            f"Cannot load {kind}. Give a path or a list of them, a glob, a Hub id, a list of rows, a dict of columns "
            "or a datasets.Dataset."
        )

    def _refuse(self, source: str, *options: str) -> None:
        if given := [option for option in options if getattr(self, option) is not None]:
            raise RefusedError(f"{given[0]}= does not apply to {source}. Leave it out.")

    def _refuse_reading(self, source: str) -> None:
        if self.reading != STRICT:
            raise RefusedError(f"Options for reading files, such as include, do not apply to {source}. Leave them out.")

    def _named(self, source: Named) -> _Offer:
        name = name_of(source)
        if not name:
            raise RefusedError("The source is an empty name. Give a file, a folder, a glob or a Hub id.")
        path = place(source).expanduser()
        if source in _BUILDERS and (self.data_files is not None or self.data_dir is not None):
            if source == "text":
                raise RefusedError(
                    "riffle reads plain text by its path, as in riffle.load('books/*.txt', lines=True), and leaves "
                    "out blank lines. To keep them, give it the result of `datasets.load_dataset`."
                )
            self._refuse("local files", "revision")
            return self._folder(str(self.data_dir or "data_files"), Path(), {})
        may_be_on_hub = isinstance(source, str) and _HUB_ID.fullmatch(name) and not is_data_name(name)
        if may_be_on_hub and not (status_of(path) or _token_file(path)):
            self._refuse_reading("a dataset on the Hub")
            options = {"data_files": self.data_files and as_patterns(self.data_files), "data_dir": self.data_dir}
            given = {key: value if key == "data_files" else str(value) for key, value in options.items() if value}
            splits = hub_splits(HubDataset(name, self.subset, given, self.token), self.revision, self.root)
            return _Offer(name, splits, may_give_all=True)
        self._refuse(f"the path {name}", "revision")
        is_narrowed = self.data_files is not None or self.data_dir is not None
        if is_narrowed and is_folder(path):  # It may be a whole bucket, which is too much to list.
            return self._folder(name, path, subset_in_card(path, self.subset) if self.subset else {})
        if is_folder(path := as_listed(path)) and not _token_file(path):
            has_chosen = self.reading.include
            if stage_of(path) == "build" and not (has_chosen or self.subset):
                return self._of_build(name, path)
            return self._folder(name, path, {} if has_chosen and not self.subset else subset_in_card(path, self.subset))
        self._refuse(f"the path {name}", "subset", "data_files", "data_dir")
        return self._by_names(name, path, has_chosen=True)

    def _of_build(self, title: str, path: Place) -> _Offer:
        """Without `split`, the rows to train on, whatever its card lists beside them."""
        folders = {TRAIN: path, **({"validation": path / "_holdout"} if is_folder(path / "_holdout") else {})}
        splits = {split: partial(self._source, title, self._files(folder)) for split, folder in folders.items()}
        return _Offer(title, splits, splits[TRAIN], in_whole="the rows to train on")

    def _folder(self, title: str, folder: Place, subset: Mapping[str, Any]) -> _Offer:
        folder = below(folder, self.data_dir or subset.get("data_dir") or "")
        if (patterns := subset.get("data_files") if self.data_files is None else self.data_files) is not None:
            return self._by_patterns(title, folder, as_patterns(patterns))
        if (saved := saved_splits(folder := as_listed(folder))) is None:
            return self._by_names(title, folder, has_chosen=bool(self.reading.include))
        self._refuse_reading("a folder from save_to_disk")
        return _Offer(title, {k: partial(file_source, title, self.root, named_files(own)) for k, own in saved.items()})

    def _by_patterns(self, title: str, folder: Place, patterns: Patterns) -> _Offer:
        def open_rows(own: list[str]) -> Rows:
            paths = [below(folder, pattern) for pattern in own]
            shown = some_of(paths, 1)
            return self._source(shown, _files_of(each(paths[-1], self._listed, paths)))

        splits = {name: partial(open_rows, own) for name, own in patterns.items()}
        return _Offer(title, splits, may_give_all=self.data_files is not None)

    def _by_names(self, title: str, path: Place, *, has_chosen: bool) -> _Offer:
        files = {file.name: file for file in self._files(path)}
        names, whole = find_splits(files), partial(self._source, title, list(files.values()))
        splits = {split: partial(self._source, title, [files[name] for name in own]) for split, own in names.items()}
        if would_leak(splits):
            return _Offer(title, splits, whole if has_chosen else None)
        if has_chosen or not splits:  # Nothing here is held out from what the user trains on.
            return _Offer(title, {**splits, TRAIN: whole}, whole if splits.keys() - {TRAIN} else None)
        return _Offer(title, splits, None if list(map(len, names.values())) == [len(files)] else whole)

    def _listed(self, path: Place) -> Input:
        """Of one path among several, where `split` cannot choose within it."""
        if not is_folder(path := as_listed(path)) or self.reading.include:
            return self._found(path)
        saved = saved_splits(path)
        files = named_files([file for own in saved.values() for file in own]) if saved else []
        found = Input(path, (), files, []) if saved else self._found(path)
        if would_leak(splits := saved or find_splits(file.name for file in without_indexes(found))):
            raise RefusedError(f"{path} has the splits {', '.join(splits)}. Load it alone, with split=.")
        return found

    def _files(self, path: Place) -> list[InputFile]:
        return _files_of([self._found(path)])

    def _found(self, path: Place) -> Input:
        tokens = _token_file(path)
        stage = plan.stage if is_folder(path) and (plan := load_plan(path)) else None
        if tokens or stage == "tokenize":
            return self._token_files(tokens or path)
        if stage in ("run", "build"):
            # Its other folders hold the same rows again.
            require_finished(find_input(path, allow_empty=True))
            if not (path := path / ("shuffled" if stage == "run" else "data")).exists():
                raise RefusedError(f"{path.parent} has no rows to train on: every one was dropped or held out.")
        found = open_all_splits(self.root, path, self.reading)
        if ids := next((other for other in found.ignored if is_token_file(found.root / other)), None):
            # A `.json` beside token files says how they were made.
            if data := [file.name for file in found.files if not file.name.lower().endswith(".json")]:
                raise RefusedError(
                    f"{path} holds token files, such as {ids}, and other data, such as {data[0]}. Choose with a glob."
                )
            return self._token_files(path)
        return found if found.files else open_input(path, self.reading)  # This refuses, and says what riffle reads.

    def _token_files(self, path: Place) -> Input:
        self._refuse_reading("token files")
        return find_token_files(path)

    def _source(self, title: str, files: list[InputFile]) -> Rows:
        tokens = [file.path for file in files if is_of_tokens(file)]
        if tokens and len(tokens) < len(files):
            raise RefusedError(f"{tokens[0]} is a token file, but others in the list are not. Load each kind alone.")
        rows = TokenSource(title, self.root, tokens) if tokens else file_source(title, self.root, files)
        rows.folders = frozenset(absolute(file.path).parent for file in files)
        return rows


def _files_of(inputs: list[Input]) -> list[InputFile]:
    """An unfinished output of riffle's is refused. Each folder is asked once, however many of its files are named."""
    alike: dict[object, Input] = {}
    for found in inputs:
        key = found.root, found.pattern, found.reading
        alike.setdefault(key, replace(found, files=[])).files.extend(found.files)
    for found in alike.values():
        require_finished(found)
    return [file for found in inputs for file in without_indexes(found)]


def _token_file(path: Place) -> Place | None:
    """`path` may be a file of ids, its index, or Megatron's prefix."""
    ids = token_file_for(path)
    return ids if ids and (status_of(path) or status_of(ids)) else None

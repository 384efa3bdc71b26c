"""Read a recipe, find its models, and refuse what is wrong whatever the input holds."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from riffle.annotators.encoder.device import Device
from riffle.annotators.profile import ANNOTATORS, annotator_of
from riffle.engine.source import Source
from riffle.engine.steps import Step, Upstream, described
from riffle.errors import RefusedError
from riffle.formats.columns.schema import is_number
from riffle.keys import from_table, keys_of, plain_keys, read_toml
from riffle.phrases import suggestion
from riffle.recipe.output import Output
from riffle.steps.annotate import Annotate
from riffle.steps.mix import OUTPUT
from riffle.steps.table import STEPS
from riffle.storage.places import Place, on_disk, place
from riffle.storage.remote.stores import Access

_PARTS = "one or more [source.NAME], any number of [[step]], and perhaps an [output]"
_TABLES = ("source", "step", "output", "store")
_SOURCE_NAME = re.compile(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,99}")
_ANY_STEP = ("name", "only")


@dataclass(frozen=True)
class Recipe:
    title: str
    """Names it in an error."""
    folder: Path
    sources: dict[str, Source]
    steps: tuple[Step, ...]
    output: Output
    tables: dict[str, Any]
    """The keys that were given, each in its one spelling."""
    device: Device | None = None

    @property
    def added(self) -> list[str]:
        """The columns that riffle adds, so that an input's own get other names."""
        own = (name for step in self.steps if not step.replaces_all for name in step.adds if name != "text")
        return list(dict.fromkeys(["source", "file", *own]))

    @property
    def has_encoders(self) -> bool:
        return any(isinstance(step, Annotate) and step.encoders for step in self.steps)

    def on(self, device: Device) -> "Recipe":
        return replace(
            self, steps=tuple(s.on(device) if isinstance(s, Annotate) else s for s in self.steps), device=device
        )

    def describe(self) -> dict[str, Any]:
        """For the plan. Paths are left out, so that the input and the models may move."""
        output = {key.name: described(getattr(self.output, key.name)) for key in keys_of(self.output)}
        output["tokenizer"] = [step.describe() for step in self.output.steps if isinstance(step, Annotate)]
        return {
            "the order of the sources": list(self.sources),
            **{f"source {name}": source.describe() for name, source in self.sources.items()},
            "the order of the steps": [step.name for step in self.steps],
            **{f"step {step.name}": step.describe() for step in self.steps},
            "output": output | (self.output.tokenizing.describe() if self.output.tokenizing else {}),
            **({"--dtype": self.device.dtype} if self.device else {}),
        }


@dataclass(frozen=True)
class Document:
    """A recipe as it was written."""

    title: str
    folder: Path
    parts: dict[str, Any]

    @classmethod
    def of(cls, given: str | os.PathLike[str] | Mapping[str, Any]) -> "Document":
        if isinstance(given, Mapping):
            title, folder, document = "The recipe", Path(), given
        else:
            path = on_disk(given, "A recipe")
            title, folder, document = os.fspath(given), path.parent, read_toml(path, "recipe")
        parts = plain_keys(document, title)
        if unknown := [key for key in parts if key not in _TABLES]:
            hint = suggestion(unknown[0], _TABLES)
            raise RefusedError(f"{title}: unknown key {unknown[0]!r}.{hint} A recipe has {_PARTS}.")
        return cls(title, folder, parts)

    @property
    def stores(self) -> dict[str, Access]:
        """No refusal shows a value, as one may be a secret in the wrong place."""
        tables, found = self.parts.get("store", {}), {}
        if not isinstance(tables, Mapping) or not all(isinstance(own, Mapping) for own in tables.values()):
            raise RefusedError(f'{self.title}: name each store, as in [store."s3://bucket"].')
        for name, table in tables.items():
            with blaming(f"{self.title}, [store]"):
                root = place(name)
            if len(root.parts) != 1 or isinstance(root, Path):
                raise RefusedError(f'{self.title}: name a whole bucket, as in [store."s3://bucket"], not {root}.')
            found[str(root)] = own = from_table(Access, table, where := f'{self.title}, [store."{root}"]')
            if own.endpoint and not re.fullmatch(r"https?://[^@?#\s]+", own.endpoint):
                raise RefusedError(f"{where}: `endpoint` must be like https://host:port, with no credentials in it.")
        return found


def read_recipe(document: Document, target: Place | None = None) -> Recipe:
    title, folder, parts = document.title, document.folder, document.parts
    listed, tables = parts.get("source"), parts.get("step", [])
    is_named = isinstance(listed, Mapping) and listed and all(isinstance(own, Mapping) for own in listed.values())
    if not is_named or not isinstance(tables, list | tuple):
        raise RefusedError(f'{title} must have {_PARTS}. A source has a name and a path: [source.web] path = "crawl/"')
    shown: dict[str, Any] = {"source": {}, "step": []}
    sources = {}
    for name, table in dict(listed or {}).items():
        if not _SOURCE_NAME.fullmatch(str(name)):
            raise RefusedError(f"{title}: the source {name!r} needs a name that a folder could have. Rename it.")
        sources[name] = from_table(Source, table, f"{title}, [source.{name}]")
        shown["source"][name] = plain_keys(table, title)
    steps: list[Step] = []
    joined = [name for own in sources.values() if not isinstance(own.text_field, str) for name in own.text_field]
    upstream = Upstream(folder, steps, target, joined)
    for number, (table, name) in enumerate(zip(tables, _names(tables, title), strict=True), 1):
        steps.append(_step(table, name, upstream, f"{title}, step {number} ({name})"))
        shown["step"].append(plain_keys(table, title))
    keys = plain_keys(parts.get("output", {}), f"{title}: [output]")
    # Parquet is of little use without compression.
    defaults = {"compression": "zstd"} if str(keys.get("format")).lower() == "parquet" else {}
    output = from_table(Output, defaults | keys, f"{title}, [output]")
    with blaming(f"{title}, [output]"):
        output = output.prepared(folder, list(sources))
    shown["output"] = {key: described(getattr(output, key)) for key in keys}
    return Recipe(title, folder, sources, tuple(steps), output, shown)


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        # The commands' own settings name their flags.
        message = re.sub(r"--(repeat|holdout|lines-per-shard|eos|tokenizer|threshold|near)\b", _as_key, str(error))
        raise RefusedError(f"{place}: {message.removeprefix('[output]: ')}") from error


def _as_key(flag: re.Match[str]) -> str:
    return f"`{flag[1].replace('-', '_')}`"


def _names(tables: Any, title: str) -> list[str]:
    steps = [plain_keys(table, f"{title}: step {number}") for number, table in enumerate(tables, 1)]
    given = Counter(keys["name"] for keys in steps if isinstance(keys.get("name"), str))
    if twice := [name for name, times in given.items() if times > (name != OUTPUT)]:
        raise RefusedError(f"{title}: the name {twice[0]!r} is taken. Give each step a name of its own.")
    names, taken = [], {*given, OUTPUT}
    for keys in steps:
        column = keys.get("column")
        name = stem = keys.get("name") or (column if isinstance(column, str) else str(keys.get("kind")).lower())
        for number in range(2, len(steps) + 3):
            name = f"{stem}_{number}" if not keys.get("name") and name in taken else name
        names.append(str(name))
        taken.add(str(name))
    return names


def _step(table: Any, name: str, upstream: Upstream, place: str) -> Step:
    keys = plain_keys(table, place) | {"name": name}
    kind, kinds = str(keys.get("kind")).strip().lower(), [*ANNOTATORS, *STEPS]
    if kind not in kinds:
        problem = f"there is no kind {kind!r}.{suggestion(kind, kinds)}" if "kind" in keys else "`kind` is missing."
        raise RefusedError(f"{place}: {problem} The kinds are {', '.join(kinds)}.")
    if kind in ANNOTATORS:
        common = from_table(Step, {key: keys.pop(key) for key in _ANY_STEP if key in keys}, place)
        step: Step = Annotate.of(annotator_of(keys, place), name=name, only=common.only)
    else:
        step = from_table(STEPS[kind], {key: value for key, value in keys.items() if key != "kind"}, place)
    with blaming(place):
        step = step.prepared(upstream)
        _require_own_columns(step, upstream)
    for _, sql in step.expressions():
        sql.step = name
    return step


def _require_own_columns(step: Step, upstream: Upstream) -> None:
    earlier = {name.lower(): one for one in upstream.steps if not one.replaces_all for name in one.adds}
    for name in () if step.replaces_all else step.adds:
        if name.lower() in ("source", "file") or not name or (name == "text" and is_number(step.adds[name])):
            raise RefusedError(f"{name!r} cannot be a step's column. Choose another name.")
        if name != "text" and name.lower() in earlier and not step.only:
            raise RefusedError(
                f"The step {earlier[name.lower()].name!r} gives the column {name!r} already. Choose another name, or "
                "give each its own rows with `only`."
            )

"""Read a profile: a TOML file that lists annotators."""

import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from riffle.annotators.base import Annotator
from riffle.annotators.fasttext.annotator import prepare_fasttext
from riffle.annotators.lite import model as lite_model
from riffle.annotators.lite.annotator import LiteAnnotator
from riffle.annotators.models import find_model
from riffle.annotators.python import PythonAnnotator, describe_function
from riffle.annotators.thresholds import Thresholds, checked_thresholds
from riffle.annotators.tokens.annotator import TokensAnnotator
from riffle.annotators.tokens.reference import load_reference
from riffle.errors import RefusedError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_BUILT_IN = Path(__file__).with_name("profiles")
_KINDS = ("lite", "fasttext", "tokens", "python")

# The toolkit's cuts for the one quality score that no built-in profile computes.
_FINEWEB_EDU_CUTS = (
    *(0.18359375, 0.376953125, 0.50390625, 0.59765625, 0.67578125, 0.7421875, 0.80078125, 0.859375, 0.9140625),
    *(0.97265625, 1.0390625, 1.1015625, 1.1875, 1.28125, 1.3984375, 1.546875, 1.734375, 2.0, 2.4375),
)


class _Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    column: str
    thresholds: Thresholds | None = None

    def prepare(self, folder: Path) -> Annotator:
        """Find and check the model. `folder` holds the profile."""
        raise NotImplementedError


class _Lite(_Entry, tag="lite", kw_only=True):
    model: Literal["lite-v1"] = "lite-v1"
    output: Literal["score", "words"] = "score"

    def prepare(self, folder: Path) -> Annotator:
        own = lite_model.load_thresholds(self.model) if self.output == "score" else None
        return LiteAnnotator(
            column=self.column, thresholds=self.thresholds or own, model=self.model, output=self.output
        )


class _FastText(_Entry, tag="fasttext", kw_only=True):
    model: str
    label: str
    file: str | None = None

    def prepare(self, folder: Path) -> Annotator:
        return prepare_fasttext(self.column, self.thresholds, find_model(self.model, self.file, folder), self.label)


class _Tokens(_Entry, tag="tokens", kw_only=True):
    model: str
    extra: int = 0

    def prepare(self, folder: Path) -> Annotator:
        model = find_model(self.model, "tokenizer.json", folder)
        load_reference(model)
        return TokensAnnotator(column=self.column, thresholds=self.thresholds, model=model, extra=self.extra)


class _Python(_Entry, tag="python", kw_only=True):
    function: str

    def prepare(self, folder: Path) -> Annotator:
        folders = (str(folder.absolute()), os.getcwd())
        source = describe_function(self.function, folders)
        return PythonAnnotator(
            column=self.column, thresholds=self.thresholds, function=self.function, folders=folders, source=source
        )


def load_profile(profile: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None) -> tuple[Annotator, ...]:
    """The annotators of a built-in profile or a file, with every model found and checked."""
    path = _locate(os.fspath(profile))
    entries = [(entry, path.parent) for entry in _read_entries(path)]
    if tokenizer is not None:
        name = os.fspath(tokenizer)
        entries.append((_Tokens(column=f"{_short_name(name)}_token_count", model=name), Path()))
    for column, times in Counter(entry.column for entry, _ in entries).items():
        if times > 1:
            sources = f"{path} and --tokenizer" if tokenizer and column == entries[-1][0].column else path
            raise RefusedError(f"Two annotators in {sources} write the column {column!r}. Give each its own.")
    return tuple(entry.prepare(folder) for entry, folder in entries)


def built_in_thresholds() -> dict[str, Thresholds]:
    """The cuts of the quality scores that riffle knows by name."""
    return {
        "fineweb_edu_classifier_score": _FINEWEB_EDU_CUTS,
        **{entry.column: entry.thresholds for entry in _read_entries(_locate("fast")) if entry.thresholds},
        "lite_edu_score": lite_model.load_thresholds("lite-v1"),
    }


def _locate(profile: str) -> Path:
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    if profile not in built_in and not os.path.isfile(profile):
        raise RefusedError(f"There is no profile {profile!r}. Give {', '.join(built_in)} or the path of a TOML file.")
    return built_in.get(profile, Path(profile))


def _read_entries(path: Path) -> list[_Entry]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot read the profile {path}: {error}. It must be TOML, in UTF-8.") from error
    tables = document.pop("annotator", None)
    if document or not tables or not isinstance(tables, list):
        found = f", but it has {next(iter(document))!r}" if document else ""
        raise RefusedError(f"The profile {path} must consist of one or more [[annotator]] tables{found}.")
    return [_entry(table, f"{path}, annotator {number}") for number, table in enumerate(tables, 1)]


def _entry(table: Any, where: str) -> _Entry:
    kind = table.get("kind") if isinstance(table, dict) else None
    if kind not in _KINDS:
        raise RefusedError(f"{where}: `kind` must be one of {', '.join(_KINDS)}, not {kind!r}.")
    if "thresholds" in table:
        checked_thresholds(table["thresholds"], f"{where}: the thresholds")
    entry_type = next(entry for entry in _Entry.__subclasses__() if entry.__struct_config__.tag == kind)
    try:
        entry = msgspec.convert(table, entry_type)
    except msgspec.ValidationError as error:
        keys = ", ".join(entry_type.__struct_fields__)
        raise RefusedError(f"{where}: {error}. The kind {kind!r} takes {keys}.") from error
    if not entry.column:
        raise RefusedError(f"{where}: `column` is empty. Give the name of the column to write.")
    return entry


def _short_name(tokenizer: str) -> str:
    """`openai-community/gpt2`, `gpt2/tokenizer.json` and `gpt2.json` all give `gpt2`."""
    path = Path(tokenizer)
    name = (path.parent.name if path.name == "tokenizer.json" else path.name.removesuffix(".json")) or "tokenizer"
    return re.sub(r"\W+", "_", name.lower()).strip("_")

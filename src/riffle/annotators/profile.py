"""Read a profile: a TOML file that lists annotators."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from riffle.annotators.base import Annotator
from riffle.annotators.encoder.annotator import EncoderAnnotator
from riffle.annotators.fasttext.annotator import FastTextAnnotator
from riffle.annotators.language.annotator import LanguageAnnotator
from riffle.annotators.lite.annotator import LiteAnnotator
from riffle.annotators.lite.v1 import built_in_cuts
from riffle.annotators.python import PythonAnnotator
from riffle.annotators.thresholds import Thresholds, checked_thresholds
from riffle.annotators.tokens.annotator import TokensAnnotator
from riffle.errors import RefusedError
from riffle.keys import from_table, plain_keys, read_toml

ANNOTATORS: dict[str, type[Annotator]] = {
    "lite": LiteAnnotator,
    "fasttext": FastTextAnnotator,
    "encoder": EncoderAnnotator,
    "tokens": TokensAnnotator,
    "python": PythonAnnotator,
    "language": LanguageAnnotator,
}

_BUILT_IN = Path(__file__).with_name("profiles")


def load_profile(profile: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None) -> tuple[Annotator, ...]:
    """The annotators of a built-in profile or a file, with every model found and checked."""
    return tuple(annotator.prepared(folder) for annotator, folder in read_profile(profile, tokenizer))


def read_profile(
    profile: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None, folder: Path = Path()
) -> list[tuple[Annotator, Path]]:
    """Each annotator, with the folder that its paths start from."""
    path = _locate(os.fspath(profile), folder)
    listed = [(annotator, path.parent) for annotator in _read_annotators(path)]
    if tokenizer is not None:
        name = os.fspath(tokenizer)
        listed.append((TokensAnnotator(column=f"{_short_name(name)}_token_count", model=name), Path()))
    for column, times in Counter(column for annotator, _ in listed for column in annotator.types).items():
        if times > 1:
            sources = f"{path} and --tokenizer" if tokenizer and column == listed[-1][0].column else path
            raise RefusedError(f"Two annotators in {sources} write the column {column!r}. Give each its own.")
    return listed


def built_in_thresholds() -> dict[str, Thresholds]:
    """The cuts of the quality scores that riffle knows by name."""
    return {
        **{own.column: own.thresholds for own in _read_annotators(_BUILT_IN / "full.toml") if own.thresholds},
        "lite_edu_score": built_in_cuts(),
    }


def _locate(profile: str, folder: Path) -> Path:
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    if profile not in built_in and not os.path.isfile(folder / profile):
        raise RefusedError(f"There is no profile {profile!r}. Give {', '.join(built_in)} or the path of a TOML file.")
    return built_in.get(profile, folder / profile)


def _read_annotators(path: Path) -> list[Annotator]:
    document = read_toml(path, "profile")
    tables = document.pop("annotator", None)
    if document or not tables or not isinstance(tables, list):
        found = f", but it has {next(iter(document))!r}" if document else ""
        raise RefusedError(f"The profile {path} must consist of one or more [[annotator]] tables{found}.")
    return [annotator_of(table, f"{path}, annotator {number}") for number, table in enumerate(tables, 1)]


def annotator_of(table: Any, where: str) -> Annotator:
    keys = plain_keys(table, where)
    if (kind := str(keys.pop("kind", None)).lower()) not in ANNOTATORS:
        raise RefusedError(f"{where}: `kind` must be one of {', '.join(ANNOTATORS)}, not {kind!r}.")
    if "thresholds" in keys:
        checked_thresholds(keys["thresholds"], f"{where}: the thresholds")
    annotator = from_table(ANNOTATORS[kind], keys, where)
    if not annotator.types or not all(annotator.types):
        raise RefusedError(f"{where}: `column` is empty. Give the name of the column to write.")
    if annotator.thresholds and not isinstance(annotator.column, str):
        raise RefusedError(f"{where}: `thresholds` are for one column. Give them in a step of the kind `bucket`.")
    return annotator


def _short_name(tokenizer: str) -> str:
    """`openai-community/gpt2`, `gpt2/tokenizer.json` and `gpt2.json` all give `gpt2`."""
    path = Path(tokenizer)
    name = (path.parent.name if path.name == "tokenizer.json" else path.name.removesuffix(".json")) or "tokenizer"
    return re.sub(r"\W+", "_", name.lower()).strip("_")

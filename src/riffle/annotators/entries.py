"""The keys of each kind of annotator in a profile, and how they become an `Annotator`."""

import os
from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from riffle.annotators.base import Annotator
from riffle.annotators.encoder.annotator import prepare_encoder, require_torch
from riffle.annotators.encoder.checkpoint import fetch_checkpoint
from riffle.annotators.encoder.template import Template
from riffle.annotators.fasttext.annotator import prepare_fasttext
from riffle.annotators.lite import model as lite_model
from riffle.annotators.lite.annotator import LiteAnnotator
from riffle.annotators.models.lock import Kind
from riffle.annotators.models.source import ModelSource, find_model, open_model
from riffle.annotators.python import PythonAnnotator
from riffle.annotators.thresholds import Thresholds
from riffle.annotators.tokens.annotator import TokensAnnotator
from riffle.annotators.tokens.reference import load_reference
from riffle.functions.planned import PlannedFunction


class Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    column: str
    thresholds: Thresholds | None = None

    def prepare(self, folder: Path) -> Annotator:
        """Find and check the model. `folder` holds the profile."""
        raise NotImplementedError


class ModelEntry(Entry, kw_only=True):
    """An entry whose model may be on the Hub."""

    lock_kind: ClassVar[Kind]
    model: str

    def fetch(self, source: ModelSource) -> object:
        """Get the files that `prepare` will need, and no others."""
        raise NotImplementedError


class LiteEntry(Entry, tag="lite", kw_only=True):
    model: Literal["lite-v1"] = "lite-v1"
    output: Literal["score", "words"] = "score"

    def prepare(self, folder: Path) -> Annotator:
        own = lite_model.load_thresholds(self.model) if self.output == "score" else None
        return LiteAnnotator(
            column=self.column, thresholds=self.thresholds or own, model=self.model, output=self.output
        )


class FastTextEntry(ModelEntry, tag="fasttext", kw_only=True):
    lock_kind = "fasttext"
    label: str
    file: str | None = None

    def fetch(self, source: ModelSource) -> object:
        return source.single_file(self.file)

    def prepare(self, folder: Path) -> Annotator:
        return prepare_fasttext(self.column, self.thresholds, find_model(self.model, self.file, folder), self.label)


class EncoderEntry(ModelEntry, tag="encoder", kw_only=True):
    lock_kind = "transformers"
    output: Literal["class", "score"] | None = None
    label: str | None = None
    template: str = "{text}"
    max_tokens: int | None = None

    def fetch(self, source: ModelSource) -> object:
        return fetch_checkpoint(source)

    def prepare(self, folder: Path) -> Annotator:
        template = Template.parse(self.template, self.column)
        require_torch()
        source = open_model(self.model, folder)
        return prepare_encoder(self.column, self.thresholds, source, template, self.output, self.label, self.max_tokens)


class TokensEntry(ModelEntry, tag="tokens", kw_only=True):
    lock_kind = "tokenizer"
    extra: int = 0

    def fetch(self, source: ModelSource) -> object:
        return source.single_file("tokenizer.json")

    def prepare(self, folder: Path) -> Annotator:
        model = find_model(self.model, "tokenizer.json", folder)
        load_reference(model)
        return TokensAnnotator(column=self.column, thresholds=self.thresholds, model=model, extra=self.extra)


class PythonEntry(Entry, tag="python", kw_only=True):
    function: str
    depends: str | tuple[str, ...] = ()

    def prepare(self, folder: Path) -> Annotator:
        depends = [self.depends] if isinstance(self.depends, str) else self.depends
        paths = (str(folder.absolute() / os.path.expanduser(path)) for path in depends)
        function = PlannedFunction.of(self.function, (str(folder.absolute()), os.getcwd()), paths)
        return PythonAnnotator(column=self.column, thresholds=self.thresholds, function=function)


KINDS: dict[str, type[Entry]] = {
    "lite": LiteEntry,
    "fasttext": FastTextEntry,
    "encoder": EncoderEntry,
    "tokens": TokensEntry,
    "python": PythonEntry,
}

"""An encoder's keys, and what is found out about its model before torch is loaded to run it."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from riffle.annotators.base import ModelAnnotator
from riffle.annotators.encoder.architecture import Architecture
from riffle.annotators.encoder.device import Device
from riffle.annotators.models.files import ModelFile
from riffle.errors import RefusedError
from riffle.keys import found

Prediction = Literal["class", "score"]


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(ModelAnnotator):
    output: Prediction | None = None
    label: str | None = None
    template: str = "{text}"
    max_tokens: int | None = None
    config: ModelFile = found()
    weights: tuple[ModelFile, ...] = found()
    tokenizer: ModelFile = found()
    architecture: Architecture | None = found()
    """None for a model that runs through transformers."""
    parameters: int = found()
    classes: tuple[str, ...] = found()
    token_limit: int = found()
    reads_end: bool = found(False)
    """Of a text that is too long, as its tokenizer's `truncation_side` asks."""
    device: Device = found(Device())

    @property
    def files(self) -> list[ModelFile]:
        return [self.config, self.tokenizer, *self.weights]


@dataclass(frozen=True)
class TextTemplate:
    """What a model reads of a row: `{text}`, and other fields in braces."""

    source: str

    @classmethod
    def parse(cls, source: str, column: str) -> "TextTemplate":
        where = f"The template of {column!r}"
        try:
            parts = list(string.Formatter().parse(source))
        except ValueError as error:
            raise RefusedError(f"{where} is not valid ({error}). Write {{{{ and }}}} for plain braces.") from error
        if any(name == "" or form or conversion for _, name, form, conversion in parts):
            raise RefusedError(f"{where} may hold only names of fields in its braces, such as {{url}}.")
        if all(name != "text" for _, name, _, _ in parts):
            raise RefusedError(f"{where} has no {{text}}, so the model would not see the document. Add it.")
        return cls(source)

    @property
    def fields(self) -> list[str]:
        return [name for _, name, _, _ in string.Formatter().parse(self.source) if name and name != "text"]

    def render(self, values: Mapping[str, list[str]]) -> list[str]:
        rows = len(values["text"])
        parts = string.Formatter().parse(self.source)
        columns = [
            c for literal, name, _, _ in parts for c in ([literal] * rows, values[name] if name else [""] * rows)
        ]
        return ["".join(row) for row in zip(*columns, strict=True)]

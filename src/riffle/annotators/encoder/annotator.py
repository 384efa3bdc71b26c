"""The `encoder` kind: the class or the score that a transformer gives a text."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Self

from riffle.annotators.base import Starter
from riffle.annotators.encoder.architecture import Architecture
from riffle.annotators.encoder.checkpoint import fetch_checkpoint, read_json, tensor_shapes, tokenizer_file
from riffle.annotators.encoder.device import Device
from riffle.annotators.encoder.families import own_architecture
from riffle.annotators.encoder.settings import EncoderSettings, Prediction, TextTemplate
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import ModelSource, open_model
from riffle.annotators.thresholds import Thresholds
from riffle.annotators.tokens.reference import special_ids, vocabulary_size
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.formats.columns.fields import strings
from riffle.storage.identity import hash_value

# What a few cores, or a recent GPU, compute in about a minute.
_OPERATIONS_IN_UNIT = {"cpu": 3e13, "cuda": 2e16}
_BYTES_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class EncoderAnnotator(EncoderSettings):
    lock_kind = "transformers"
    needs_new_interpreter = True

    def fetch(self, source: ModelSource) -> object:
        return fetch_checkpoint(source)

    def prepared(self, folder: Path) -> Self:
        TextTemplate.parse(self.template, self.column)
        require_torch()
        source = open_model(self.model, folder)
        paths = fetch_checkpoint(source)
        config, shapes = read_json(paths.config), tensor_shapes(paths.weights)
        named = config.get("architectures")
        if named and not any(str(name).endswith("ForSequenceClassification") for name in named):
            raise RefusedError(f"The model {source.name} is a {named[0]}. Give a model for sequence classification.")
        architecture = own_architecture(config, shapes, paths.config)
        if architecture is None:
            from riffle.annotators.encoder.others import load_checked

            load_checked(paths.config.parent, Device())
        tokenizer = tokenizer_file(paths)
        if vocabulary_size(tokenizer) > config.get("vocab_size", float("inf")):
            raise RefusedError(
                f"{tokenizer.path} has more tokens than the model {source.name}. Give it its own tokenizer."
            )
        classes = _class_names(config, architecture.outputs(shapes) if architecture else None, paths.config)
        return replace(
            self,
            config=source.identified(paths.config),
            weights=tuple(map(source.identified, paths.weights)),
            tokenizer=tokenizer,
            architecture=architecture,
            parameters=max(1, sum(s[0] * s[1] for name, s in shapes.items() if len(s) == 2 and "embed" not in name)),
            token_limit=_checked_limit(self.max_tokens, _positions(config, architecture), tokenizer, self.column),
            reads_end=paths.tokenizer_settings.get("truncation_side") == "left",
            output=_checked_output(self.output, self.label, classes, self.thresholds, self.column),
            classes=classes,
        )

    @property
    def identity(self) -> str:
        return hash_value([self.describe() | {"revision": None}, self.device.dtype])

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64() if self.output == "class" else pa.float32()}

    @property
    def fields(self) -> list[str]:
        return TextTemplate(self.template).fields

    def read(self, batch: Batch) -> dict[str, list[Any]]:
        return {name: strings(batch, name) for name in self.fields}

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes if self.output == "class" else ()

    @property
    def unit_bytes(self) -> float:
        return _OPERATIONS_IN_UNIT[self.device.kind] * _BYTES_PER_TOKEN / (2 * self.parameters)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "encoder",
            "revision": self.config.revision,
            "config": self.config.checksum[:16],
            "weights": hash_value([file.checksum for file in self.weights])[:16],
            "tokenizer": self.tokenizer.checksum[:16],
            "template": self.template,
            "max_tokens": self.token_limit,
            "output": self.output,
            "label": self.label,
            **({"truncation_side": "left"} if self.reads_end else {}),
        }

    @classmethod
    def load_starter(cls, annotators: Sequence["EncoderAnnotator"]) -> Starter:
        from riffle.annotators.encoder.runner import Encoders

        return Encoders(annotators).start


def require_torch() -> None:
    for module in ("torch", "safetensors", "transformers"):
        if importlib.util.find_spec(module) is None:
            raise RefusedError(
                f"Transformer classifiers need `{module}`. Run `pip install torch safetensors transformers`, "
                "or install riffle with the extra [annotate]."
            )


def _class_names(config: dict[str, Any], outputs: int | None, path: Path) -> tuple[str, ...]:
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(outputs or config.get("num_labels", 2))}
    numbers = [str(number) for number in range(outputs or len(names))]
    if not isinstance(names, dict) or names.keys() != set(numbers):
        raise RefusedError(f"{path}: id2label must name the model's outputs, 0 to {len(numbers) - 1}. Mend the config.")
    return tuple(str(names[number]) for number in numbers)


def _positions(config: dict[str, Any], architecture: Architecture | None) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 512
    # RoBERTa and its kin list two positions that no token can have, as in 514.
    if positions % 8 == 2 and config.get("model_type") not in ("bert", "new"):
        positions -= 2
    return min(positions, architecture.most_tokens) if architecture else positions


def _checked_limit(max_tokens: int | None, positions: int, tokenizer: ModelFile, column: str) -> int:
    least = sum(map(len, special_ids(tokenizer))) + 1
    if max_tokens is not None and not least <= max_tokens <= positions:
        raise RefusedError(f"The model of {column!r} reads {least} to {positions:,} tokens. Set max_tokens to that.")
    return max_tokens or positions


def _checked_output(
    output: Prediction | None, label: str | None, classes: tuple[str, ...], thresholds: Thresholds | None, column: str
) -> Prediction:
    output = output or ("score" if len(classes) == 1 or label or thresholds else "class")
    if output == "class" and (len(classes) == 1 or label or thresholds):
        cause = "its model has one output" if len(classes) == 1 else "a class takes no `label` or `thresholds`"
        raise RefusedError(f'{column!r} has output = "class", but {cause}. Set output = "score".')
    if output == "score" and (label or len(classes) > 1) and label not in classes:
        listed = ", ".join(map(repr, classes))
        raise RefusedError(f"The score {column!r} needs a `label` of its model, to give its probability: {listed}.")
    return output

"""What decides an annotation, with the choices that depend on the machine settled."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from riffle.annotators.base import Annotator
from riffle.annotators.encoder.annotator import EncoderAnnotator
from riffle.annotators.encoder.device import Device, check_choices, choose_device, visible_gpus
from riffle.annotators.profile import load_profile
from riffle.engine.call import Step
from riffle.engine.launch import gpus_elsewhere
from riffle.engine.machine import Needs
from riffle.engine.options import Options
from riffle.engine.plan import load_plan
from riffle.formats import fields
from riffle.formats.chats import ChatToText, describe_chats, whole_chat
from riffle.formats.pieces import largest_piece
from riffle.formats.reading import VALUE_OPTIONS
from riffle.storage.identity import hash_value

_UNIT_SIZE = "bytes in a unit"
_SMALLEST_UNIT_BYTES = 64 << 10
# torch itself, and the activations of a batch.
_ENCODER_BYTES = 1 << 30
# More threads share one matrix product less well; fewer make more copies of the weights, and longer units.
_ENCODER_THREADS = 4


@dataclass(frozen=True)
class AnnotateSettings:
    annotators: tuple[Annotator, ...]
    text_field: str
    flatten: bool
    unit_bytes: int | None
    """Set where the annotators are so slow that a piece of input is too much for one unit."""
    of_chat: ChatToText = whole_chat

    @property
    def columns(self) -> list[str]:
        return [annotator.column for annotator in self.annotators]

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for annotator in self.annotators for name in annotator.fields))

    @property
    def encoders(self) -> list[EncoderAnnotator]:
        return [annotator for annotator in self.annotators if isinstance(annotator, EncoderAnnotator)]

    @property
    def device(self) -> Device | None:
        return self.encoders[0].device if self.encoders else None

    def describe(self) -> dict[str, Any]:
        return {
            "--text-field": self.text_field,
            **(describe_chats(self.text_field) if self.of_chat is whole_chat else {}),
            "--flatten": self.flatten,
            **({"--dtype": self.device.dtype} if self.device else {}),
            **({_UNIT_SIZE: self.unit_bytes} if self.unit_bytes else {}),
            "columns": self.columns,
            **self.describe_annotators(),
        }

    def describe_annotators(self) -> dict[str, Any]:
        return {f"annotator {a.column}": {**a.describe(), "thresholds": a.thresholds} for a in self.annotators}

    def notes(self) -> dict[str, Any]:
        """Stored in each part, so that the cuts and the names of classes go wherever the columns do."""
        thresholds = {a.column: a.thresholds for a in self.annotators if a.thresholds}
        labels = {a.column: a.labels for a in self.annotators if a.labels}
        return {"annotated": self.columns, "thresholds": thresholds, **({"labels": labels} if labels else {})}

    def needs(self) -> Needs:
        if not self.device:
            return Needs(new_interpreter=any(annotator.needs_new_interpreter for annotator in self.annotators))
        weights = sum(file.path.stat().st_size for encoder in self.encoders for file in encoder.weights)
        gpus = visible_gpus if self.device.kind == "cuda" else None
        return Needs(new_interpreter=True, memory=_ENCODER_BYTES + weights, threads=_ENCODER_THREADS, gpus=gpus)

    def steps(self) -> list[Step]:
        needs = self.needs()
        scoring = Step("annotate", "annotate", needs.gpus is not None, needs.threads, needs.memory)
        return [*[Step("annotate", "count")] * bool(self.unit_bytes), scoring]

    def source_columns(self, schema: pa.Schema) -> list[str]:
        return [part.name for field in schema for part in (fields.flattened(field) if self.flatten else [field])]


def settle(
    output: Path,
    profile: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None,
    text_field: str,
    flatten: bool,
    device: str,
    dtype: str,
    options: Options,
    of_chat: ChatToText = whole_chat,
) -> AnnotateSettings:
    """What an earlier run chose for `output` is chosen again, so that the job can move to other hardware."""
    check_choices(device, dtype)
    annotators = load_profile(profile, tokenizer)
    earlier = plan.settings if output.is_dir() and (plan := load_plan(output)) else {}
    if any(isinstance(annotator, EncoderAnnotator) for annotator in annotators):
        chosen = choose_device(
            device, earlier.get("--dtype", dtype) if dtype == "auto" else dtype, gpus_elsewhere(options)
        )
        annotators = tuple(
            dataclasses.replace(a, device=chosen) if isinstance(a, EncoderAnnotator) else a for a in annotators
        )
    settings = AnnotateSettings(annotators, text_field, flatten, _unit_bytes(annotators), of_chat)
    earlier = {name: value for name, value in earlier.items() if name not in VALUE_OPTIONS}
    resumed = dataclasses.replace(settings, unit_bytes=earlier.get(_UNIT_SIZE))
    return resumed if hash_value(resumed.describe()) == hash_value(earlier) else settings


def _unit_bytes(annotators: tuple[Annotator, ...]) -> int | None:
    cost = sum(1 / annotator.unit_bytes for annotator in annotators if annotator.unit_bytes)
    return min(max(2 ** round(-math.log2(cost)), _SMALLEST_UNIT_BYTES), largest_piece()) if cost else None

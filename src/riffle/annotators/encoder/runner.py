"""Run a profile's encoders: tokenize in the caller's thread, and compute in another."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from riffle.annotators.encoder.checkpoint import read_json
from riffle.annotators.encoder.device import Device
from riffle.annotators.encoder.network import Network
from riffle.annotators.encoder.others import TransformersNetwork
from riffle.annotators.encoder.prefixes import Ids, PrefixTokenizer
from riffle.annotators.encoder.settings import EncoderSettings, TextTemplate
from riffle.annotators.encoder.threads import HAS_THREADS, SideBySide
from riffle.annotators.models.files import as_planned
from riffle.errors import RiffleError
from riffle.storage.identity import hash_value

# A CPU is fastest while a batch stays near its cache. A GPU needs enough work to hide each launch.
_TOKEN_BUDGET = {"cpu": 2048, "cuda": 1 << 17}


class Classifier(Protocol):
    def cost(self, longest: int, tokens: int, documents: int) -> int: ...

    def logits(self, documents: Sequence[Ids]) -> torch.Tensor: ...


class Batcher:
    """Feeds a classifier under a budget of tokens, which it halves when memory runs out."""

    def __init__(self, classifier: Classifier, outputs: int, budget: int) -> None:
        self._classifier, self._outputs = classifier, outputs
        self.budget = budget

    def logits(self, documents: Sequence[Ids]) -> NDArray[np.float32]:
        """NaN for a document without tokens."""
        order = sorted((row for row, ids in enumerate(documents) if len(ids)), key=lambda row: -len(documents[row]))
        lengths = [len(documents[row]) for row in order]
        results, start = [], 0
        while start < len(order):
            end, cost = self._batch_from(start, lengths)
            try:
                results.append(self._classifier.logits([documents[row] for row in order[start:end]]))
                start = end
            except torch.OutOfMemoryError:
                if end - start == 1:
                    raise RiffleError(
                        f"the GPU ran out of memory on one document of {cost:,} tokens. Free the GPU, "
                        "or use fewer --workers, --dtype float16 or a lower max_tokens"
                    ) from None
                self.budget = cost // 2
                warnings.warn(f"The GPU ran out of memory; going on with {self.budget:,} tokens at once.", stacklevel=1)
        logits = np.full((len(documents), self._outputs), np.nan, np.float32)
        if results:  # One copy at the end, so that the GPU need not wait after each batch.
            logits[order] = torch.cat(results).cpu().numpy()
        return logits

    def _batch_from(self, start: int, lengths: list[int]) -> tuple[int, int]:
        """Its end and its cost."""
        end, tokens, cost = start + 1, lengths[start], lengths[start]
        while end < len(lengths):
            larger = self._classifier.cost(lengths[start], tokens + lengths[end], end + 1 - start)
            if larger > self.budget:
                break
            end, tokens, cost = end + 1, tokens + lengths[end], larger
        return end, cost


def load_batcher(annotator: EncoderSettings) -> Batcher:
    classifier: Classifier
    if annotator.architecture:
        classifier = Network([file.path for file in annotator.weights], annotator.architecture, annotator.device)
        if annotator.device == Device("cpu", "float32") and HAS_THREADS:
            classifier = SideBySide(classifier.logits)
    else:
        classifier = TransformersNetwork(annotator.config.path.parent, annotator.device)
    return Batcher(classifier, len(annotator.classes), _TOKEN_BUDGET[annotator.device.kind])


class Encoders:
    def __init__(self, annotators: Sequence[EncoderSettings]) -> None:
        self._annotators = annotators
        self._batchers = {annotator: load_batcher(annotator) for annotator in annotators}
        groups: dict[str, list[EncoderSettings]] = {}
        for annotator in annotators:
            rules = read_json(annotator.tokenizer.path) | {"truncation": None, "padding": None}
            groups.setdefault(hash_value([rules, annotator.template, annotator.reads_end]), []).append(annotator)
        self._groups = [
            (PrefixTokenizer(group[0].tokenizer, reads_end=group[0].reads_end), group) for group in groups.values()
        ]
        self._thread = ThreadPoolExecutor(1)

    def start(self, texts: pa.Array, fields: Mapping[str, list[str]]) -> Callable[[], list[pa.Array]]:
        values, futures = {**fields, "text": texts.to_pylist()}, {}
        for tokenizer, group in self._groups:
            starts = tokenizer.starts(
                TextTemplate(group[0].template).render(values), max(member.token_limit for member in group)
            )
            for annotator in group:
                documents = [tokenizer.framed(ids, annotator.token_limit) for ids in starts]
                futures[annotator] = self._thread.submit(self._logits, annotator, documents)
        return lambda: [_values(annotator, futures[annotator].result()) for annotator in self._annotators]

    def _logits(self, annotator: EncoderSettings, documents: list[Ids]) -> NDArray[np.float32]:
        logits = self._batchers[annotator].logits(documents)
        overflowed = [row for row in np.flatnonzero(~np.isfinite(logits).all(axis=1)) if len(documents[row])]
        if overflowed and annotator.device.dtype == "float16":
            wide = replace(annotator, device=replace(annotator.device, dtype="float32"))
            if wide not in self._batchers:
                with as_planned(*wide.files):
                    self._batchers[wide] = load_batcher(wide)
            logits[overflowed] = self._batchers[wide].logits([documents[row] for row in overflowed])
        return logits


def _values(annotator: EncoderSettings, logits: NDArray[np.float32]) -> pa.Array:
    if annotator.output == "class":
        values = logits.argmax(axis=1).astype(np.int64)
    elif len(annotator.classes) == 1:
        values = logits[:, 0]
    else:
        scores = torch.from_numpy(logits)
        is_multi_label = read_json(annotator.config.path).get("problem_type") == "multi_label_classification"
        probabilities = scores.sigmoid() if is_multi_label else scores.softmax(1)
        values = probabilities.numpy()[:, annotator.classes.index(annotator.label)]
    return pa.array(np.ascontiguousarray(values), mask=~np.isfinite(logits).all(axis=1))

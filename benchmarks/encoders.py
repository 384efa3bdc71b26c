"""The encoders beside transformers: full-size models on real pages, from text to logits."""

import dataclasses
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import Corpus
from benchmarks.measure import Row, ratio
from riffle.annotators.encoder.annotator import EncoderAnnotator
from riffle.annotators.encoder.device import Device, choose_device
from riffle.annotators.encoder.prefixes import PrefixTokenizer
from riffle.annotators.models.source import find_model

LIMITS = {"BERT": 512, "GTE": 8192}
# A CPU scores about one page a second.
PAGES = {"cpu": 32, "cuda": 2048}
BATCH_SIZES = {"cpu": (1, 2, 4, 8), "cuda": (8, 16, 32, 64, 128, 256)}


def checkpoint(corpus: Corpus, name: str) -> Path:
    from tests.checkpoints import FULL, write_bert, write_gte

    wordpiece = find_model("google-bert/bert-base-uncased", "tokenizer.json", Path()).path
    return corpus.once(name.lower(), lambda path: (write_bert if name == "BERT" else write_gte)(path, wordpiece, FULL))


def _pages(corpus: Corpus, count: int) -> list[str]:
    return [row["text"] for row in random.Random(0).sample(corpus.rows, count)]


class _Ours:
    def __init__(self, folder: Path, device: Device) -> None:
        from riffle.annotators.encoder.runner import load_batcher

        annotator = EncoderAnnotator(column="value", model=str(folder)).prepared(Path())
        self._batcher = load_batcher(dataclasses.replace(annotator, device=device))
        self._tokenizer, self._limit = PrefixTokenizer(annotator.tokenizer), annotator.token_limit

    def documents(self, texts: list[str]) -> list[np.ndarray]:
        return [self._tokenizer.framed(ids, self._limit) for ids in self._tokenizer.starts(texts, self._limit)]

    def __call__(self, texts: list[str]) -> np.ndarray:
        return self._batcher.logits(self.documents(texts))


def _transformers(folder: Path, limit: int, device: Device) -> Callable[..., np.ndarray]:
    import torch
    import transformers

    from tests.checkpoints import load_oracle

    transformers.utils.logging.disable_progress_bar()
    model = load_oracle(folder, dtype=getattr(torch, device.dtype), attn_implementation="sdpa").to(device.kind)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")

    @torch.inference_mode()
    def score(texts: list[str], size: int, padding: str = "longest") -> np.ndarray:
        ids = tokenizer(texts, truncation=True, max_length=limit).input_ids
        order, results = sorted(range(len(ids)), key=lambda row: -len(ids[row])), []
        for start in range(0, len(order), size):
            rows = {"input_ids": [ids[row] for row in order[start : start + size]]}
            length = limit if padding == "max_length" else None
            batch = tokenizer.pad(rows, padding=padding, max_length=length, return_tensors="pt")
            results.append(model(**batch.to(device.kind)).logits)
        return torch.cat(results).float().cpu().numpy()[np.argsort(order)]

    return score


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def _peak_operations(device: Device) -> float:
    """The best rate of any large product, by torch's own routine or by the one that riffle uses."""
    import torch

    from riffle.annotators.encoder.linear import Linear

    rates = []
    for size in (1024, 2048) if device.kind == "cpu" else (4096, 8192):
        a, b = torch.randn(2, size, size, device=device.kind, dtype=getattr(torch, device.dtype))
        for multiply in (b.matmul, Linear(b, None)):
            seconds = min(_timed(lambda a=a, multiply=multiply: multiply(a)[0, 0].item())[0] for _ in range(12))
            rates.append(2 * size**3 / seconds)
    return max(rates)


def _operations(config: dict[str, Any], lengths: list[int]) -> float:
    """Those that riffle performs for BERT: in the last layer, only keys and values are computed for every token."""
    width, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    layer = sum(2 * n * (4 * width**2 + 2 * width * inner) + 4 * n * n * width for n in lengths)
    return (layers - 1) * layer + 4 * sum(lengths) * width**2


def encoders(corpus: Corpus, rounds: int) -> Iterator[Row]:
    device = choose_device(corpus.device, corpus.dtype)
    texts, where = _pages(corpus, PAGES[device.kind]), f"{device.kind}, {device.dtype}"
    for name, limit in LIMITS.items():
        folder = checkpoint(corpus, name)
        ours, theirs = _Ours(folder, device), _transformers(folder, limit, device)
        ours(texts[:2]), theirs(texts[:2], 2)
        trials = {size: _timed(theirs, texts, size)[0] for size in BATCH_SIZES[device.kind]}
        size = min(trials, key=trials.__getitem__)
        print(f"  {name}, by batch size:", ", ".join(f"{n}: {seconds:.1f} s" for n, seconds in trials.items()))
        turns = [(_timed(ours, texts), _timed(theirs, texts, size)) for _ in range(rounds)]
        mine, peer = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        difference = np.abs(turns[0][0][1] - turns[0][1][1]).max()
        print(f"  largest difference of a logit: {difference:.1e}")
        if difference > (1e-4 if device.dtype == "float32" else 0.2):
            raise SystemExit("The logits differ, so their speed means nothing.")
        yield ratio(
            f"{name}, {len(texts):,} pages ({where})", mine, f"transformers, sorted batches of {size}", peer, 1.25
        )
        if name == "GTE":
            # Padded, every page costs the same, so a few stand for all.
            few = max(1, len(texts) // 32)
            padded = _timed(theirs, texts[:few], min(few, 8), "max_length")[0] * len(texts) / few
            yield ratio("The same", mine, f"transformers, padded to 8,192 (from {few} timed)", padded, 25)
        else:
            config = json.loads((folder / "config.json").read_text())
            rate, peak = _operations(config, list(map(len, ours.documents(texts)))) / mine, _peak_operations(device)
            figures = f"{rate / 1e9:,.0f} GFLOP/s", f"matrix products alone: {peak / 1e9:,.0f} GFLOP/s"
            yield "The same, against the peak", *figures, f"{rate / peak:.0%} (target 65%)", rate >= 0.65 * peak


def bfloat16_changes(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """On real BERT weights, under heads that are fitted here to the topics and lite scores of the pages."""
    import torch
    from safetensors.torch import load_file, save_file

    kind = choose_device(corpus.device, "auto").kind

    def build(folder: Path) -> None:
        """Its classifier is the identity, so it gives the pooled vector."""
        folder.mkdir()
        repository = "google-bert/bert-base-uncased"
        files = {
            n: find_model(repository, n, Path()).path for n in ("model.safetensors", "config.json", "tokenizer.json")
        }
        body = {name: t for name, t in load_file(files["model.safetensors"]).items() if name.startswith("bert.")}
        head = {"classifier.weight": torch.eye(768), "classifier.bias": torch.zeros(768)}
        save_file(body | head, folder / "model.safetensors")
        config = json.loads(files["config.json"].read_text()) | {"architectures": None, "max_position_embeddings": 512}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").symlink_to(files["tokenizer.json"])

    folder = corpus.once("bert-pooled", build)
    # Short pages, since a CPU without instructions for bfloat16 is very slow in it.
    rows = random.Random(0).sample(corpus.rows, 10 * PAGES[kind] if kind == "cpu" else 8000)
    texts = [row["text"][: 300 if kind == "cpu" else None] for row in rows]
    exact, rounded = (_Ours(folder, Device(kind, dtype))(texts) for dtype in ("float32", "bfloat16"))
    centre = exact.mean(axis=0)
    exact, rounded = exact - centre, rounded - centre
    targets = np.column_stack([np.eye(24)[[row["meta"]["topic_id"] for row in rows]], _lite_scores(texts)])
    head = np.linalg.solve(exact.T @ exact + 10 * np.eye(768), exact.T @ (targets - targets.mean(axis=0)))
    exact, rounded = exact @ head, rounded @ head
    cuts = np.quantile(exact[:, -1], np.arange(1, 20) / 20)
    classes = np.mean(exact[:, :-1].argmax(axis=1) != rounded[:, :-1].argmax(axis=1))
    buckets = np.mean(np.searchsorted(cuts, exact[:, -1]) != np.searchsorted(cuts, rounded[:, -1]))
    result = f"{classes:.1%} of classes, {buckets:.1%} of buckets"
    yield f"What bfloat16 changes, {len(texts):,} pages ({kind})", result, "float32", "no target", True


def _lite_scores(texts: list[str]) -> np.ndarray:
    import pyarrow as pa

    from riffle.annotators.base import load_starter
    from riffle.annotators.profile import load_profile

    return load_starter(load_profile("lite", None))(pa.array(texts, pa.large_string()), {})()[0].to_numpy()

"""Try whether a model keeps the documents of a row apart.

The test is the gradient of one document's logits by the other tokens' embeddings. It is exactly zero in a model that
keeps them apart, at any precision. A comparison of logits alone would miss the faint leak of an untrained convolution,
which is smaller than bfloat16's rounding.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from riffle.dataset.sft.documents import Documents, lay_out
from riffle.errors import RefusedError

FIRST, SECOND = 7, 9
"""The lengths of the two documents."""

TOLERANCE = 0.2
"""How far a token's logits may be from those that it gets alone, as a share of their spread. Rounding stays below."""


def objection_to(model: Any, flatten: bool) -> str | None:
    """Why `model` must not train on joined documents, with the remedy. Refuses a model that cannot be tried."""
    model = _unwrapped(model)
    with _undisturbed(model):
        probe = _Probe(model)
        fault = probe.fault(flatten)
        if fault is None:
            return None
        if not flatten and probe.fault(flatten=True) is None:
            remedy = "Pass flatten=True to collate: with that it keeps them apart."
        else:
            remedy = (
                "Train it on rows that are not packed, without flatten=True. A model with recurrent or convolutional "
                "layers may pass with flatten=True once it is on a GPU and has its kernels."
            )
    return f"{type(model).__name__} cannot train on documents that share a row: {fault}. {remedy}"


def _unwrapped(model: Any) -> Any:
    """Without the wrappers that would wait for other ranks, or compile for the probe's shapes."""
    import torch

    if not isinstance(model, torch.nn.Module):
        raise RefusedError(f"model must be a PyTorch module, not a {type(model).__name__}. Load it first.")
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    is_compiled = type(model).__name__ == "OptimizedModule"
    return _unwrapped(next(model.children())) if is_compiled else model


def _cannot_try(model: Any, reason: str, remedy: str) -> RefusedError:
    return RefusedError(
        f"collate cannot try whether {type(model).__name__} keeps documents apart: {reason}. {remedy}, "
        "or pass a small model of the same architecture, or leave model= out to go without the check."
    )


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """Dropout is off and gradients are on; afterwards, modes and random state are as they were."""
    import torch

    modes = {module: module.training for module in model.modules()}
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.inference_mode(False), torch.enable_grad():
        try:
            # Not by eval(), which some adapters take as the sign to merge their weights.
            for module in modes:
                module.training = False
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _embedding_of(model: Any) -> Any:
    """The layer that reads the ids, in a model that can run where it is."""
    import torch

    sharders = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}
    if any(kind.__name__ in sharders for module in model.modules() for kind in type(module).__mro__):
        raise _cannot_try(model, "it is sharded", "Call collate before the model is wrapped")
    if any(weight.is_meta for weight in model.parameters()):
        raise _cannot_try(model, "it has weights on the meta device", "Call collate once they are loaded")
    attention = str(getattr(getattr(model, "config", None), "_attn_implementation", ""))
    if "flash" in attention and all(weight.is_cpu for weight in model.parameters()):
        raise _cannot_try(model, f"{attention} does not run on the CPU", "Move the model to its GPU first")
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            return module
    raise _cannot_try(model, "it has no embedding layer", "Pass a causal language model")


class _Probe:
    def __init__(self, model: Any) -> None:
        self.model, self.embedding = model, _embedding_of(model)
        try:
            # Special tokens lie at the ends of a vocabulary.
            vocabulary = len(self.embedding.weight)
            self.ids = (vocabulary // 3 + np.arange(FIRST + SECOND)) % vocabulary
            # A cache that is updated in place has no gradient.
            no_cache = {"use_cache": False} if hasattr(model, "config") else {}
            self.alone, heeded = self._run({"input_ids": self.ids[None, FIRST:], **no_cache}, last=1)
        except Exception as error:
            reason = f"it fails on a single document ({type(error).__name__}: {error})"
            raise _cannot_try(model, reason, "Pass a causal language model, on the device where it trains") from error
        if not heeded[0, :-1].any() or not self.alone.isfinite().all():
            reason = "its logits are not finite, or do not depend on earlier tokens yet"
            raise _cannot_try(model, reason, "Give it weights that are neither zero nor undefined")

    def fault(self, flatten: bool) -> str | None:
        # The short row brings padding, and shows up kernels that take only one row.
        short = Documents(self.ids[:3], None, np.array([3]))
        rows = [short, Documents(self.ids, None, np.array([FIRST, SECOND]))]
        batch = lay_out(rows, [row.ids for row in rows], int(self.ids[0]), flatten)
        del batch["labels"]
        try:
            logits, heeded = self._run(batch, last=SECOND)
        except Exception as error:
            return f"it fails on such a batch ({type(error).__name__}: {error})"
        if heeded.flatten()[:-SECOND].any():
            return "in a trial, one document saw another"
        logits, alone = (each - each.mean(-1, keepdim=True) for each in (logits, self.alone))
        if not ((logits - alone).norm(dim=-1) <= TOLERANCE * alone.norm(dim=-1)).all():
            return "in a trial, a document got other logits than it gets alone"
        return None

    def _run(self, batch: dict[str, Any], last: int) -> tuple[Any, Any]:
        """The second document's logits, and for each token whether the batch's `last` logits depend on it."""
        import torch

        embedded = []

        def watch(_layer: Any, _ids: Any, output: Any) -> Any:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # Some models scale it in place.

        device = self.embedding.weight.device
        inputs = {k: v if isinstance(v, int) else torch.as_tensor(v, device=device) for k, v in batch.items()}
        with self.embedding.register_forward_hook(watch):
            output = self.model(**inputs)
        if not torch.is_tensor(output):
            output = output["logits" if isinstance(output, Mapping) else 0]
        logits = output[-1, -SECOND:].float()
        # Unlike backward(), this adds nothing to the weights' gradients.
        (gradient,) = torch.autograd.grad(logits[-last:].log_softmax(-1)[:, self.ids[0]].sum(), embedded[0])
        return logits.detach(), gradient.ne(0).any(-1)

"""The forward pass of BERT and GTE classifiers, over documents packed into one stream without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from riffle.annotators.encoder.architecture import Architecture, modern_name
from riffle.annotators.encoder.attention import Packing, choose_attention
from riffle.annotators.encoder.device import Device
from riffle.annotators.encoder.linear import Linear
from riffle.annotators.encoder.prefixes import Ids

_Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Norm:
    weight: Tensor
    bias: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class _Layer:
    query: Linear
    key: Linear
    value: Linear
    attention_out: Linear
    attention_norm: _Norm
    gate: Linear
    up: Linear | None
    down: Linear
    out_norm: _Norm


class _Weights:
    def __init__(self, files: Sequence[Path], architecture: Architecture, device: torch.device, dtype: torch.dtype):
        self._architecture, self._device, self._dtype = architecture, device, dtype
        self._tensors = {
            modern_name(name).removeprefix(f"{architecture.prefix}."): tensor
            for file in files
            for name, tensor in load_file(file).items()
        }

    def get(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        tensor = self._tensors.get(name)
        return None if tensor is None else tensor.to(self._device, dtype or self._dtype)

    def linear(self, name: str, dtype: torch.dtype | None = None) -> Linear:
        return Linear(self.get(f"{name}.weight", dtype), self.get(f"{name}.bias", dtype))

    def linears(self, name: str, count: int) -> list[Linear]:
        """Of weights that are stacked in one tensor."""
        weight, bias = self.get(f"{name}.weight"), self.get(f"{name}.bias")
        assert weight is not None
        return list(map(Linear, weight.chunk(count), [None] * count if bias is None else bias.chunk(count)))

    def norm(self, name: str) -> _Norm:
        return _Norm(self.get(f"{name}.weight"), self.get(f"{name}.bias"), self._architecture.norm_epsilon)

    def layer(self, number: int) -> _Layer:
        at = f"encoder.layer.{number}"
        up: Linear | None
        if self._architecture.prefix == "bert":
            query, key, value = (self.linear(f"{at}.attention.self.{name}") for name in ("query", "key", "value"))
            up, gate = None, self.linear(f"{at}.intermediate.dense")
            names = "attention.output.dense", "attention.output.LayerNorm", "output.dense", "output.LayerNorm"
        else:
            query, key, value = self.linears(f"{at}.attention.qkv_proj", 3)
            up, gate = self.linears(f"{at}.mlp.up_gate_proj", 2)
            names = "attention.o_proj", "attn_ln", "mlp.down_proj", "mlp_ln"
        return _Layer(
            query=query,
            key=key,
            value=value,
            attention_out=self.linear(f"{at}.{names[0]}"),
            attention_norm=self.norm(f"{at}.{names[1]}"),
            gate=gate,
            up=up,
            down=self.linear(f"{at}.{names[2]}"),
            out_norm=self.norm(f"{at}.{names[3]}"),
        )


class Network:
    def __init__(self, files: Sequence[Path], architecture: Architecture, device: Device) -> None:
        self._device, dtype = torch.device(device.kind), getattr(torch, device.dtype)
        weights = _Weights(files, architecture, self._device, dtype)
        self._words, self._positions, self._types = (
            weights.get(f"embeddings.{name}_embeddings.weight") for name in ("word", "position", "token_type")
        )
        self._embedding_norm = weights.norm("embeddings.LayerNorm")
        self._layers = [weights.layer(number) for number in range(architecture.layers)]
        # In bfloat16 a score would have only 256 values between two powers of two, and classes would tie.
        self._pooler, self._classifier = (weights.linear(n, torch.float32) for n in ("pooler.dense", "classifier"))
        self._heads = architecture.heads
        head_width = len(self._embedding_norm.weight) // self._heads
        self._attend = choose_attention(self._device, dtype, self._heads, head_width)
        self._rotary = None
        if architecture.rope:
            angles = _rotary_angles(*architecture.rope, head_width, architecture.positions)
            self._rotary = tuple(table[:, None].to(self._device, dtype) for table in (angles.cos(), angles.sin()))

    def cost(self, longest: int, tokens: int, documents: int) -> int:
        """The tokens that a batch takes in memory."""
        return tokens

    @torch.inference_mode()
    def logits(self, documents: Sequence[Ids]) -> Tensor:
        packing = Packing.of([len(ids) for ids in documents], self._device)
        ids = torch.from_numpy(np.concatenate(documents)).to(self._device)
        positions = torch.from_numpy(np.concatenate([np.arange(len(ids)) for ids in documents])).to(self._device)
        x = functional.embedding(ids, self._words)
        if self._types is not None:
            x += self._types[0]
        if self._positions is not None:
            x += functional.embedding(positions, self._positions)
        x = self._embedding_norm(x)
        rotation = self._rotary and (self._rotary[0][positions], self._rotary[1][positions])
        for layer in self._layers:
            x = self._run_layer(layer, x, packing, rotation, only_first=layer is self._layers[-1])
        return self._classifier(self._pooler(x.float()).tanh_())

    def _run_layer(
        self, layer: _Layer, x: Tensor, packing: Packing, rotation: _Rotation | None, *, only_first: bool
    ) -> Tensor:
        """The classifier reads each document's first token, so the last layer computes no other."""
        keys, values = _rotated(self._by_head(layer.key(x)), rotation), self._by_head(layer.value(x))
        asking = packing
        if only_first:
            # At position 0 the rotation does nothing.
            x, rotation = x[packing.offsets[:-1]], None
            asking = Packing.of([1] * len(x), self._device)
        queries = _rotated(self._by_head(layer.query(x)), rotation)
        mixed = self._attend(queries, keys, values, asking, packing).flatten(1)
        x = layer.attention_norm(layer.attention_out(mixed).add_(x))
        inner = torch.ops.aten.gelu_(layer.gate(x))
        return layer.out_norm(layer.down(inner if layer.up is None else inner.mul_(layer.up(x))).add_(x))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self._heads, -1))


def _rotary_angles(base: float, factor: float, width: int, positions: int) -> Tensor:
    """NTK scaling, which GTE applies at every length."""
    frequencies = 1.0 / (base * factor) ** (torch.arange(0, width, 2).float() / width) / factor ** (2 / width)
    return torch.outer(torch.arange(positions).float(), frequencies)


def _rotated(x: Tensor, rotation: _Rotation | None) -> Tensor:
    """In place. Each dimension pairs with the one half a head further."""
    if rotation:
        (first, second), (cos, sin) = x.chunk(2, -1), rotation
        crossed = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(crossed)
    return x

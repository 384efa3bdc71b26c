"""Attention within each document of a packed stream. This is the only code that differs by device."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor
from torch.nn import functional

from riffle.annotators.encoder.device import cpu_flags

_SCORES_IN_BLOCK = 1 << 19
_FEWEST_ROWS = 64


@dataclass(frozen=True)
class Packing:
    """Where each document lies in a stream of tokens."""

    bounds: list[int]
    offsets: Tensor
    """The bounds again, on the device."""
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        bounds = [0, *accumulate(lengths)]
        return cls(bounds, torch.tensor(bounds, dtype=torch.int32, device=device), max(lengths))


Attention = Callable[[Tensor, Tensor, Tensor, Packing, Packing], Tensor]
"""Queries, keys and values as (tokens, heads, width), and the packings of the queries and of the keys."""


def attend_one_by_one(queries: Tensor, keys: Tensor, values: Tensor, asking: Packing, asked: Packing) -> Tensor:
    out = queries.new_empty(queries.shape)
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    for (first, last), (start, end) in zip(pairwise(asking.bounds), pairwise(asked.bounds), strict=True):
        mixed = functional.scaled_dot_product_attention(q[:, :, first:last], k[:, :, start:end], v[:, :, start:end])
        out[first:last] = mixed[0].transpose(0, 1)
    return out


def attend_in_blocks(queries: Tensor, keys: Tensor, values: Tensor, asking: Packing, asked: Packing) -> Tensor:
    """By plain products, in blocks whose scores stay in the processor's cache."""
    out, (_, heads, width) = queries.new_empty(queries.shape), queries.shape
    for (first, last), (start, end) in zip(pairwise(asking.bounds), pairwise(asked.bounds), strict=True):
        q = queries[first:last].transpose(0, 1).contiguous() * width**-0.5
        k, v = (part[start:end].transpose(0, 1).contiguous() for part in (keys, values))
        own, scores = out[first:last].transpose(0, 1), _SCORES_IN_BLOCK * torch.get_num_threads()
        rows = max(_FEWEST_ROWS, scores // (end - start))
        step = max(1, rows // (last - first))
        for head, row in product(range(0, heads, step), range(0, last - first, rows)):
            some, block = slice(head, head + step), slice(row, row + rows)
            own[some, block] = torch.bmm(torch.bmm(q[some, block], k[some].mT).softmax(-1), v[some])
    return out


def attend_with_flash(queries: Tensor, keys: Tensor, values: Tensor, asking: Packing, asked: Packing) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(queries, keys, values, asking.offsets, asked.offsets, asking.longest, asked.longest)


def choose_attention(device: torch.device, dtype: torch.dtype, heads: int, width: int) -> Attention:
    """Flash attention needs a recent GPU and torch, and half precision. It is tried before it is trusted."""
    # torch's fused attention uses AMX. With only AVX-512 BF16, it is no faster than in float32.
    if (
        device.type == "cpu"
        and dtype == torch.bfloat16
        and cpu_flags() & {"avx512_bf16", "amx_bf16"} == {"avx512_bf16"}
    ):
        return attend_in_blocks
    if device.type != "cuda" or dtype == torch.float32:
        return attend_one_by_one
    packing = Packing.of([5, 130, 1], device)
    probe = *torch.randn(packing.bounds[-1], 3, heads, width, device=device, dtype=dtype).unbind(1), packing, packing
    try:
        torch.testing.assert_close(attend_with_flash(*probe), attend_one_by_one(*probe), atol=0.05, rtol=0.05)
    except (ImportError, RuntimeError, AssertionError) as error:
        warnings.warn(f"Flash attention cannot be used, so this GPU runs slower: {error}", stacklevel=1)
        return attend_one_by_one
    return attend_with_flash

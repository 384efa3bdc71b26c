"""Attention within each document of a packed stream. This is the only code that differs by device."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor
from torch.nn import functional

from riffle.annotators.encoder.device import cpu_flags
from riffle.annotators.encoder.threads import HAS_THREADS, in_parallel

_SCORES_IN_BLOCK = 1 << 19
_FEWEST_ROWS = 64
_NEARBY_ROWS = 32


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


def attend_with_kernel(queries: Tensor, keys: Tensor, values: Tensor, asking: Packing, asked: Packing) -> Tensor:
    from riffle.annotators.encoder.attention_kernel import attend_with_head

    if asking is not asked:  # One query would fill a 64th of a vector.
        return attend_one_by_one(queries, keys, values, asking, asked)
    out = queries.new_empty(queries.shape)
    q, k, v, bounds, target = (part.contiguous().numpy() for part in (queries, keys, values, asked.offsets, out))
    in_parallel(lambda head: attend_with_head(q, k, v, bounds, head, target), queries.shape[1])
    return out


def attend_nearby(queries: Tensor, keys: Tensor, values: Tensor, packing: Packing, reach: int) -> Tensor:
    """Each token sees `reach` others on each side. A block of the stream is scored only against the keys around it."""
    tokens, rows = len(queries), _NEARBY_ROWS
    spare = -tokens % rows

    def in_blocks(x: Tensor, margin: int) -> Tensor:
        return functional.pad(x, (0, 0, 0, 0, margin, spare + margin)).unfold(0, rows + 2 * margin, rows).mT

    places = torch.arange(-reach, tokens + spare + reach, dtype=torch.int32, device=queries.device)
    owners = torch.bucketize(places, packing.offsets, right=True).unfold(0, rows + 2 * reach, rows)
    is_near = (places[: rows + 2 * reach] - places[reach : reach + rows, None]).abs() <= reach
    is_seen = (owners[:, reach : reach + rows, None] == owners[:, None]) & is_near
    blocks = in_blocks(queries, 0), in_blocks(keys, reach), in_blocks(values, reach)
    return functional.scaled_dot_product_attention(*blocks, is_seen[:, None]).transpose(1, 2).flatten(0, 1)[:tokens]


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
    if device.type == "cpu" and dtype == torch.float32 and HAS_THREADS and "avx512f" in cpu_flags() and width % 4 == 0:
        return attend_with_kernel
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

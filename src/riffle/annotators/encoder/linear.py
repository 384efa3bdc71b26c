"""A linear layer, which is nearly all of an encoder's time."""

import contextlib

import torch
from torch import Tensor
from torch.nn import functional

_USUAL_ROWS = 2048


class Linear:
    """On a CPU, the weight is laid out for oneDNN once, rather than again in each product."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        if weight.is_cpu and torch.backends.mkldnn.is_available():
            # These operators serve torch's compiler and may change, and not every CPU has them in bfloat16.
            with contextlib.suppress(AttributeError, RuntimeError):
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
                torch.ops.mkldnn._linear_pointwise(weight[:1], packed, bias, "none", [], "")
                self._weight = packed

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return functional.linear(x, self._weight, self._bias)

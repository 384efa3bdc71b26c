"""The machine operations on bytes that numba does not expose.

No operation here checks bounds. A kernel that reads ahead says how much slack its buffers need.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
"""How many bytes the vector operations handle at once. LLVM splits them on narrower machines."""

WIDTH = 16
"""How many numbers of 32 bits the operations on those handle. LLVM's own loops take half as many."""
FACTORS = 8

as_int = cast(Callable[[Any], int], np.int64)
"""In a kernel, `int` is a signed 64-bit integer. Mixing one with an unsigned one would give a float."""

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_I8, LANES)


def operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Declare a machine operation from a function that emits its LLVM instructions. It gets arrays as pointers."""

    def declare(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            plain = (
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(arguments, values, strict=True)
            )
            return emit(builder, *plain)

        typed = result(*arguments), lower
        # numba takes the number of arguments from the signature of the typing function.
        by_arity = [lambda context, a: typed, lambda context, a, b: typed, lambda context, a, b, c: typed]
        return intrinsic(by_arity[len(arguments) - 1])

    return declare


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _repeated(builder: Any, value: Any, times: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, times), None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, times), None))


def _compare_lanes(builder: Any, operator: str, address: Any, byte: Any) -> Any:
    repeated = _repeated(builder, builder.trunc(byte, _I8), LANES)
    matches = builder.icmp_unsigned(operator, _load(builder, address, _VECTOR), repeated)
    return builder.zext(builder.bitcast(matches, ir.IntType(LANES)), _I64)


@operation(types.int64, types.int64)
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(_load(builder, address, _I8), _I64)


@operation(types.uint64, types.int64)
def load_word(builder: Any, address: Any) -> Any:
    """Eight bytes, the first in the lowest bits."""
    return _load(builder, address, _I64)


@operation(types.void, types.int64, types.int64)
def store_byte(builder: Any, address: Any, value: Any) -> None:
    _store(builder, address, builder.trunc(value, _I8))


@operation(types.void, types.int64, types.uint64)
def store_word(builder: Any, address: Any, value: Any) -> None:
    _store(builder, address, value)


@operation(types.void, types.int64, types.int64, types.int64)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    target, source = (builder.inttoptr(address, _I8.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, target, source, size, 1)


@operation(types.void, types.int64, types.int64)
def copy_lanes(builder: Any, target: Any, source: Any) -> None:
    _store(builder, target, _load(builder, source, _VECTOR))


@operation(types.void, types.int64, types.int64)
def copy_lowered(builder: Any, target: Any, source: Any) -> None:
    """LANES bytes, of which ASCII's letters and digits come out in lower case, and the rest as anything."""
    _store(builder, target, builder.or_(_load(builder, source, _VECTOR), _repeated(builder, _I8(0x20), LANES)))


@operation(types.void, types.int64, types.int64, types.float32)
def add_scaled(builder: Any, totals: Any, terms: Any, factor: Any) -> None:
    """To WIDTH float32, as many uint16 times the factor."""
    floats = ir.VectorType(ir.FloatType(), WIDTH)
    own = builder.uitofp(_load(builder, terms, ir.VectorType(ir.IntType(16), WIDTH)), floats)
    scaled = builder.fmul(own, _repeated(builder, factor, WIDTH))
    _store(builder, totals, builder.fadd(_load(builder, totals, floats), scaled))


@operation(types.void, types.int64, types.int64, types.int64)
def keep_least(builder: Any, least: Any, terms: Any, factors: Any) -> None:
    """Of WIDTH uint32, and as many others times each of FACTORS more."""
    old, own = (_load(builder, address, ir.VectorType(_I32, WIDTH)) for address in (least, terms))
    for at in range(0, 4 * FACTORS, 4):
        new = builder.mul(own, _repeated(builder, _load(builder, builder.add(factors, _I64(at)), _I32), WIDTH))
        old = builder.select(builder.icmp_unsigned("<", new, old), new, old)
    _store(builder, least, old)


@operation(types.int64, types.int64, types.int64)
def lanes_equal(builder: Any, address: Any, byte: Any) -> Any:
    """One bit for each of the LANES bytes at `address` that equals `byte`."""
    return _compare_lanes(builder, "==", address, byte)


@operation(types.int64, types.int64, types.int64)
def lanes_below(builder: Any, address: Any, byte: Any) -> Any:
    """One bit for each of the LANES bytes at `address` that is less than `byte`."""
    return _compare_lanes(builder, "<", address, byte)


@operation(types.int64, types.int64, types.int64, types.int64)
def lanes_between(builder: Any, address: Any, first: Any, last: Any) -> Any:
    """One bit for each of the LANES bytes at `address` that is from `first` to `last`."""
    return builder.and_(_compare_lanes(builder, ">=", address, first), _compare_lanes(builder, "<=", address, last))


@operation(types.int64, types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    """The index of the lowest bit that is set."""
    return builder.cttz(bits, ir.IntType(1)(0))


@operation(types.int64, types.int64)
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@operation(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, _I8.as_pointer()), _I32(0), _I32(3), _I32(1)])

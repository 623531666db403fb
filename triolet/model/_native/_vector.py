"""Arithmetic on vectors of `LANES` floats, for Numba kernels.

No operation reorders arithmetic, so a sum comes out as the kernel wrote it. Nothing checks an
index.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import overload

from triolet.model._native._jit import inline
from triolet.model._native._llvm import FLOATS, I8, I16, VECTOR, WORDS, operation, words_of
from triolet.model._native._llvm import LANES as LANES


@operation(VECTOR)
def splat(b: Any, number: Any) -> Any:
    """The number in every lane."""
    return b.spread(b.context.cast(b.builder, number, b.kinds[0], types.float32))


@operation(VECTOR)
def load(b: Any, array: Any, index: Any) -> Any:
    """Sixteen floats from ``array[index]`` on."""
    return b.load(b.pointer(0, FLOATS), align=4)


@operation(types.none)
def store(b: Any, array: Any, index: Any, vector: Any) -> None:
    """Write sixteen floats from ``array[index]`` on: as they are, as bfloat16 or as integers."""
    if b.kinds[0].dtype == types.uint16:  # Halves round away from zero.
        bits = b.add(b.bitcast(vector, WORDS), words_of(0x8000))
        vector = b.trunc(b.lshr(bits, words_of(16)), ir.VectorType(I16, LANES))
    elif b.kinds[0].dtype in (types.int8, types.int16):
        integer = ir.IntType(b.kinds[0].dtype.bitwidth)
        vector = b.trunc(b.fptosi(vector, WORDS), ir.VectorType(integer, LANES))
    b.store(vector, b.pointer(0, vector.type), align=1)


@operation(types.none)
def prefetch(b: Any, array: Any, index: Any) -> None:
    """Start to fetch ``array[index]`` into the L2 cache. A wrong address does no harm."""
    b.prefetch(b.pointer(0, I8), cache=2)


@operation(VECTOR)
def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    """``x * y + z``."""
    return b.fma(x, y, z)


@operation(VECTOR)
def maximum(b: Any, x: Any, y: Any) -> Any:
    """The larger in each lane, or *y* if either is NaN."""
    return b.larger(x, y)


@operation(VECTOR)
def where_above(b: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """``then if x > limit else otherwise``, in each lane."""
    return b.select(b.fcmp_ordered(">", x, limit), then, otherwise)


@operation(VECTOR)
def magnitude(b: Any, x: Any) -> Any:
    return b.invoke("llvm.fabs.v16f32", FLOATS, x)


@operation(VECTOR)
def rounded(b: Any, x: Any) -> Any:
    return b.invoke("llvm.rint.v16f32", FLOATS, x)


@operation(VECTOR)
def hadamard(b: Any, x: Any) -> Any:
    """Multiply by the Hadamard matrix of order 16."""
    for bit in 1, 2, 4, 8:
        signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
        x = b.fma(x, signs, b.swap(x, bit))
    return x


@operation(types.float32)
def lane_sum(b: Any, x: Any) -> Any:
    return b.fold(x, b.fadd)


@operation(types.float32)
def lane_max(b: Any, x: Any) -> Any:
    return b.fold(x, b.larger)


@operation(VECTOR)
def _as_exponent(b: Any, x: Any) -> Any:
    """Move each lane's lowest bits to where a float has its exponent."""
    return b.bitcast(b.shl(b.bitcast(x, WORDS), words_of(23)), FLOATS)


def _overload_arithmetic(function: Any, instruction: str) -> None:
    emitted = operation(VECTOR)(lambda b, x, y: getattr(b, instruction)(x, y))
    overload(function)(lambda x, y: (lambda x, y: emitted(x, y)) if x == y == VECTOR else None)


for _name in "add", "sub", "mul":
    _overload_arithmetic(getattr(operator, _name), f"f{_name}")
    _overload_arithmetic(getattr(operator, f"i{_name}"), f"f{_name}")
_overload_arithmetic(operator.truediv, "fdiv")

LOG2_E = float(np.log2(np.e))


@inline
def exp2(x: Any) -> Any:
    """``2 ** x`` for x up to 127, within 2e-7. It is exactly 1 at 0, and 0 from -127 down."""
    x = maximum(splat(-127), x)
    rounder = splat(1.5 * 2**23 + 127)  # Leaves round(x) + 127 in the sum's lowest bits.
    whole = x + rounder
    fraction = x - (whole - rounder)
    power = fma(splat(1.3264727e-3), fraction, splat(9.6715129e-3))
    power = fma(power, fraction, splat(5.5507337e-2))
    power = fma(power, fraction, splat(2.4022242e-1))
    power = fma(power, fraction, splat(6.9314698e-1))
    return fma(power, fraction, splat(1)) * _as_exponent(whole)


@inline
def sigmoid(x: Any) -> Any:
    return splat(1) / (splat(1) + exp2(splat(0) - maximum(splat(-126), x * splat(LOG2_E))))

"""Vectors for Numba kernels. All of the project's LLVM is here.

A vector has 16 lanes of 32 bits on every CPU: LLVM makes it one AVX-512 register, two of AVX2 or
four of NEON. No operation reorders arithmetic, so a sum comes out as the kernel wrote it.
Nothing checks an index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from triolet.model._jit import inline

LANES = 16

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__(name)


_floats, _words = _Vector("floats"), _Vector("words")
register_model(_Vector)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, _FLOATS if kind == _floats else _WORDS
    )
)


class _Emitter:
    """An IR builder that also knows the Numba types of an operation's arguments."""

    def __init__(self, context: Any, builder: Any, kinds: tuple[Any, ...]) -> None:
        self.context, self.builder, self.kinds = context, builder, kinds

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def invoke(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    def pointer(self, array: Any, index: Any, element: Any) -> Any:
        """Where ``array[index]`` is, given that those are the first two arguments."""
        kind, index_kind = self.kinds[:2]
        several = isinstance(index_kind, types.BaseTuple)
        index = cgutils.unpack_tuple(self.builder, index) if several else [index]
        index = [i if i.type == _I64 else self.sext(i, _I64) for i in index]
        array = self.context.make_array(kind)(self.context, self.builder, array)
        found = cgutils.get_item_pointer(self.context, self.builder, kind, array, index)
        return self.bitcast(found, element.as_pointer())

    def spread(self, scalar: Any) -> Any:
        vector = self.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
        return self.shuffle_vector(vector, vector, _WORDS(None))

    def pick(self, a: Any, b: Any, lanes: range) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while (n := vector.type.count) > 1:
            low, high = range(n // 2), range(n // 2, n)
            vector = combine(self.pick(vector, vector, low), self.pick(vector, vector, high))
        return self.extract_element(vector, _I32(0))

    def larger(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(emitter, *values)`` callable from kernels, with a result of the given type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                value = emit(_Emitter(context, builder, kinds), *values)
                return context.get_dummy_value() if result is types.none else value

            return result(types.StarArgTuple.from_types(kinds)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(resolve)

    return decorate


def _words_of(number: int) -> Any:
    return _WORDS([number] * LANES)


@_operation(_floats)
def splat(b: Any, number: Any) -> Any:
    """The number in every lane."""
    return b.spread(b.context.cast(b.builder, number, b.kinds[0], types.float32))


@_operation(_floats)
def load(b: Any, array: Any, index: Any) -> Any:
    """Sixteen floats from ``array[index]`` on."""
    return b.load(b.pointer(array, index, _FLOATS), align=4)


@_operation(types.none)
def store(b: Any, array: Any, index: Any, vector: Any) -> None:
    """Write sixteen floats from ``array[index]`` on."""
    b.store(vector, b.pointer(array, index, vector.type), align=1)


@_operation(_floats)
def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    """``x * y + z``."""
    return b.invoke("llvm.fmuladd.v16f32", _FLOATS, x, y, z)


@_operation(_floats)
def maximum(b: Any, x: Any, y: Any) -> Any:
    """The larger in each lane, or *y* if either is NaN."""
    return b.larger(x, y)


@_operation(_floats)
def where_above(b: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """``then if x > limit else otherwise``, in each lane."""
    return b.select(b.fcmp_ordered(">", x, limit), then, otherwise)


@_operation(types.float32)
def lane_sum(b: Any, x: Any) -> Any:
    return b.fold(x, b.fadd)


@_operation(types.float32)
def lane_max(b: Any, x: Any) -> Any:
    return b.fold(x, b.larger)


@_operation(_floats)
def _as_exponent(b: Any, x: Any) -> Any:
    """Move each lane's lowest bits to where a float has its exponent."""
    return b.bitcast(b.shl(b.bitcast(x, _WORDS), _words_of(23)), _FLOATS)


def _overload_arithmetic(function: Any, instruction: str) -> None:
    operation = _operation(_floats)(lambda b, x, y: getattr(b, instruction)(x, y))
    overload(function)(lambda x, y: (lambda x, y: operation(x, y)) if x == y == _floats else None)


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

"""Vectors for Numba kernels. All of the project's LLVM is here.

A vector has 16 lanes of 32 bits on every CPU: LLVM makes it one AVX-512 register, two of AVX2 or
four of NEON. No operation reorders arithmetic, so a sum comes out as the kernel wrote it.
Nothing checks an index.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from triolet.model._native._jit import CPU_FEATURES, inline

LANES = 16

GROUP = 64
"""A tile's inputs are laid out as ``[groups, rows, GROUP]``, so rows are a constant apart."""

# The most rows of a tile. It must fit the registers, beside a line of weights and an input.
_WIDE = "avx512f" in CPU_FEATURES
TALLEST, TALLEST_INT8 = (8, 6) if _WIDE else (6, 4)

ZERO_POINT = 0 if "neon" in CPU_FEATURES else 128
"""Added to int8 weights, since x86 multiplies unsigned bytes by signed ones."""

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class _Registers(types.Type):  # type: ignore[misc]
    """A vector, or a tile of them: one for each of its rows and panels."""

    def __init__(self, rows: int = 0, panels: int = 0) -> None:
        super().__init__(f"tile{rows}x{panels}" if rows else "vector")
        self.llvm = ir.ArrayType(_FLOATS, rows * panels) if rows else _FLOATS
        self.panels = panels
        self.cells = [(row, panel) for row in range(rows) for panel in range(panels)]


register_model(_Registers)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
_floats = _Registers()


class _Emitter:
    """An IR builder that also knows an operation's arguments, and their Numba types."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, kinds, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def invoke(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, name), args)

    def call_kernel(self, function: Any, kinds: Any, values: Any) -> None:
        callee = numba.typeof(function)
        signature = callee.get_call_type(self.context.typing_context, kinds, {})
        self.context.get_function(callee, signature)(self.builder, values)

    def pointer(self, argument: int, element: Any, *, rows: int = 0, index: Any = None) -> Any:
        """Where ``array[index]`` is, or *rows* below it, for an argument and the one after it."""
        kind, array = self.kinds[argument], self.values[argument]
        index = self.values[argument + 1] if index is None else index
        index = [index] if index.type == _I64 else cgutils.unpack_tuple(self.builder, index)
        index[0] = self.add(index[0], _I64(rows))
        array = self.context.make_array(kind)(self.context, self.builder, array)
        found = cgutils.get_item_pointer(self.context, self.builder, kind, array, index)
        return self.bitcast(found, element.as_pointer())

    def spread(self, scalar: Any) -> Any:
        vector = self.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
        return self.shuffle_vector(vector, vector, _WORDS(None))

    def pick(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def swap(self, vector: Any, bit: int) -> Any:
        """Exchange the lanes whose numbers differ in just that bit."""
        return self.pick(vector, vector, [lane ^ bit for lane in range(LANES)])

    def all_as(self, kind: Any, values: Any) -> list[Any]:
        return [self.bitcast(value, kind) for value in values]

    def fold(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while (n := vector.type.count) > 1:
            low, high = range(n // 2), range(n // 2, n)
            vector = combine(self.pick(vector, vector, low), self.pick(vector, vector, high))
        return self.extract_element(vector, _I32(0))

    def fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.invoke("llvm.fmuladd.v16f32", _FLOATS, x, y, z)

    def larger(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make ``emit(emitter, *values)`` callable from kernels, with a result of the given type.

    A number in place of the type stands for that of an argument.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                value = emit(_Emitter(context, builder, kinds, values), *values)
                return context.get_dummy_value() if result is types.none else value

            kind = kinds[result] if isinstance(result, int) else result
            return kind(types.StarArgTuple.from_types(kinds)), generate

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
    return b.load(b.pointer(0, _FLOATS), align=4)


@_operation(types.none)
def store(b: Any, array: Any, index: Any, vector: Any) -> None:
    """Write sixteen floats from ``array[index]`` on: as they are, as bfloat16 or as bytes."""
    if b.kinds[0].dtype == types.uint16:  # Halves round away from zero.
        bits = b.add(b.bitcast(vector, _WORDS), _words_of(0x8000))
        vector = b.trunc(b.lshr(bits, _words_of(16)), ir.VectorType(_I16, LANES))
    elif b.kinds[0].dtype == types.int8:
        vector = b.trunc(b.fptosi(vector, _WORDS), ir.VectorType(_I8, LANES))
    b.store(vector, b.pointer(0, vector.type), align=1)


@_operation(_floats)
def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    """``x * y + z``."""
    return b.fma(x, y, z)


@_operation(_floats)
def maximum(b: Any, x: Any, y: Any) -> Any:
    """The larger in each lane, or *y* if either is NaN."""
    return b.larger(x, y)


@_operation(_floats)
def where_above(b: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """``then if x > limit else otherwise``, in each lane."""
    return b.select(b.fcmp_ordered(">", x, limit), then, otherwise)


@_operation(_floats)
def magnitude(b: Any, x: Any) -> Any:
    return b.invoke("llvm.fabs.v16f32", _FLOATS, x)


@_operation(_floats)
def rounded(b: Any, x: Any) -> Any:
    return b.invoke("llvm.rint.v16f32", _FLOATS, x)


@_operation(_floats)
def hadamard(b: Any, x: Any) -> Any:
    """Multiply by the Hadamard matrix of order 16."""
    for bit in 1, 2, 4, 8:
        signs = _FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
        x = b.fma(x, signs, b.swap(x, bit))
    return x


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


# Tiles. In these operations, `weights[lines[p]]` starts a line of the tile's panel p, and
# `array[place]` belongs to its first row.


def for_any_rows(tallest: int) -> Callable[[Callable[..., None]], Any]:
    """Compile a kernel for each height of tile. Callers give a height; it gets a tile of zeros."""

    def decorate(function: Callable[..., None]) -> Any:
        specialized = inline(function)

        @_operation(types.none)
        def choose(b: Any, height: Any, *args: Any) -> None:
            for rows in range(1, tallest + 1):
                tile = _Registers(rows, 2 if _WIDE or 2 * rows <= tallest else 1)
                with b.if_then(b.icmp_signed("==", height, _I64(rows))):
                    b.call_kernel(specialized, (tile, *b.kinds[1:]), (tile.llvm(None), *args))

        return choose

    return decorate


def by_format(floats: Any, int8: Any) -> Any:
    """A kernel that is one of these two, by the array that starts its first argument."""

    @_operation(types.none)
    def choose(b: Any, *args: Any) -> None:
        b.call_kernel(int8 if b.kinds[0][0].dtype == types.int8 else floats, b.kinds, args)

    return choose


@_operation(types.int64)
def num_panels(b: Any, tile: Any) -> Any:
    return _I64(b.kinds[0].panels)


@_operation(-1)
def load_tile(b: Any, array: Any, place: Any, like: Any) -> Any:
    cells = [b.gep(b.pointer(0, _FLOATS, rows=r), [_I32(p)]) for r, p in b.kinds[-1].cells]
    return cgutils.pack_array(b.builder, [b.load(cell, align=4) for cell in cells])


@_operation(types.none)
def store_tile(b: Any, array: Any, place: Any, tile: Any) -> None:
    for i, (row, panel) in enumerate(b.kinds[-1].cells):
        cell = b.gep(b.pointer(0, _FLOATS, rows=row), [_I32(panel)])
        b.store(b.extract_value(tile, i), cell, align=4)


@_operation(-1)
def fill_rows(b: Any, array: Any, place: Any, like: Any) -> Any:
    """A tile whose every row is one word of the array, repeated."""
    words = [b.load(b.pointer(0, _FLOATS.element, rows=row)) for row, _ in b.kinds[-1].cells]
    return cgutils.pack_array(b.builder, [b.spread(word) for word in words])


@_operation(types.none)
def prefetch(b: Any, weights: Any, lines: Any, tile: Any) -> None:
    """Start to fetch these lines. A wrong address does no harm."""
    level = 3 if b.kinds[-1].cells[-1][0] < TALLEST // 2 else 2  # Short tiles need it in L1, soon.
    for line in cgutils.unpack_tuple(b.builder, lines):
        place = b.pointer(0, _I8, index=line)
        b.invoke("llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(level), _I32(1))


@_operation(-1)
def multiply_add(b: Any, weights: Any, lines: Any, x: Any, place: Any, tile: Any) -> Any:
    """Add a line of bfloat16 weights times the two inputs that it covers."""
    totals, is_packed = cgutils.unpack_tuple(b.builder, tile), b.kinds[2].dtype == types.uint16
    for half in range(1 if is_packed else 2):
        for panel, line in enumerate(_lines(b, _WORDS)):
            if not _WIDE:  # Registers are too few to keep anything that can be loaded again.
                b.fence("seq_cst", "singlethread")
            pairs = b.load(line, align=4)
            for i in range(panel, len(totals), b.kinds[-1].panels):
                word = _input_word(b, b.kinds[-1].cells[i][0], half)
                if is_packed:
                    totals[i] = _dot_bfloat16(b, totals[i], pairs, word)
                else:
                    totals[i] = b.fma(_widen(b, pairs, half), b.bitcast(word, _FLOATS), totals[i])
    return cgutils.pack_array(b.builder, totals)


@_operation(-1)
def multiply_add_int8(b: Any, weights: Any, lines: Any, x: Any, place: Any, tile: Any) -> Any:
    """Add `INT8_LINES` lines of weights times the inputs that they cover, to a tile of integers."""
    totals, run = cgutils.unpack_tuple(b.builder, tile), range(INT8_LINES)
    for panel, first in enumerate(_lines(b, _WORDS)):
        ws = [b.load(b.gep(first, [_I32(line)]), align=4) for line in run]
        for i in range(panel, len(totals), b.kinds[-1].panels):
            xs = [_input_word(b, b.kinds[-1].cells[i][0], line) for line in run]
            totals[i] = b.bitcast(_dot_int8(b, b.bitcast(totals[i], _WORDS), ws, xs), _FLOATS)
    return cgutils.pack_array(b.builder, totals)


@_operation(-1)
def scale_add(b: Any, weights: Any, lines: Any, x: Any, place: Any, exact: Any, tile: Any) -> Any:
    """Add a tile of integers, times a line of scales, times a scale for each row."""
    totals, scales = [], [b.load(line, align=4) for line in _lines(b, _FLOATS)]
    for i, (row, panel) in enumerate(b.kinds[-1].cells):
        scale = b.fmul(scales[panel], b.spread(b.load(b.pointer(2, _FLOATS.element, rows=row))))
        value = b.sitofp(b.bitcast(b.extract_value(exact, i), _WORDS), _FLOATS)
        totals.append(b.fma(value, scale, b.extract_value(tile, i)))
    return cgutils.pack_array(b.builder, totals)


def _lines(b: Any, element: Any) -> list[Any]:
    lines = cgutils.unpack_tuple(b.builder, b.values[1])[: b.kinds[-1].panels]
    return [b.pointer(0, element, index=line) for line in lines]


def _input_word(b: Any, row: int, word: int) -> Any:
    words = row * GROUP * b.kinds[2].dtype.bitwidth // 32 + word
    return b.spread(b.load(b.gep(b.pointer(2, _I32), [_I32(words)]), align=1))


def _widen(b: Any, pairs: Any, half: int) -> Any:
    """The first or second bfloat16 of each word, as a float."""
    bits = b.and_(pairs, _words_of(~0xFFFF)) if half else b.shl(pairs, _words_of(16))
    return b.bitcast(bits, _FLOATS)


# Dot products within each word: the only code that names a CPU's own instructions.


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 2 * LANES)


INT8_LINES = 4
INT8_LIMIT = 124  # Rounding eight inputs may add 4 to their sum.
_INT8_REGISTER_LANES = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8, "dotprod": 4}  # Best first.

DOT_FEATURES = frozenset({"avx512bf16", *_INT8_REGISTER_LANES})
"""Without these in `CPU_FEATURES`, dot products are plain arithmetic."""


def float_input_type() -> type:
    """What a tile of bfloat16 weights best takes: bfloat16, as uint16, or float32."""
    return np.uint16 if "avx512bf16" in CPU_FEATURES else np.float32


def _dot_bfloat16(b: Any, total: Any, w: Any, x: Any) -> Any:
    if "avx512bf16" in CPU_FEATURES:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return b.invoke(name, _FLOATS, total, *b.all_as(_BFLOATS, (w, x)))
    for half in 1, 0:  # What that instruction does, so that its kernels can be tested anywhere.
        total = b.fma(_widen(b, w, half), _widen(b, x, half), total)
    return total


def _int8_instruction() -> str:
    return next((name for name in _INT8_REGISTER_LANES if name in CPU_FEATURES), "")


@_operation(_floats)
def int8_reach(b: Any, x: Any) -> Any:
    """Magnitudes that a scale must bring within `INT8_LIMIT`, for these inputs of a dot product."""
    magnitudes = b.invoke("llvm.fabs.v16f32", _FLOATS, x)
    if _int8_instruction() != "avx2":
        return magnitudes
    # AVX2 sums eight products in 16 bits. With weights of up to 255, that is safe only if the
    # inputs of either sign add up to 128 at most.
    for bit in 1, 4, 8:
        x, magnitudes = (b.fadd(it, b.swap(it, bit)) for it in (x, magnitudes))
    both = b.fadd(magnitudes, b.invoke("llvm.fabs.v16f32", _FLOATS, x))
    return b.fmul(both, _FLOATS([0.5] * LANES))


def _dot_int8(b: Any, total: Any, ws: list[Any], xs: list[Any]) -> Any:
    instruction = _int8_instruction()
    lanes, parts = _INT8_REGISTER_LANES.get(instruction, LANES), []
    words, octets = ir.VectorType(_I32, lanes), ir.VectorType(_I8, 4 * lanes)
    for register in (range(i, i + lanes) for i in range(0, LANES, lanes)):
        part = b.pick(total, total, register)
        lines = [[b.pick(it, it, register) for it in line] for line in zip(ws, xs, strict=True)]
        if instruction == "avx2":
            shorts, name = ir.VectorType(_I16, 16), "llvm.x86.avx2.pmadd"
            pairs = [b.invoke(f"{name}.ub.sw", shorts, *b.all_as(octets, line)) for line in lines]
            pairs = functools.reduce(b.add, pairs)
            part = b.add(part, b.invoke(f"{name}.wd", words, pairs, shorts([1] * 16)))
        elif instruction == "dotprod":
            for line in lines:
                name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
                part = b.invoke(name, words, part, *b.all_as(octets, line))
        elif instruction:
            for line in lines:
                part = b.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, part, *line)
        else:
            for (w, x), byte in itertools.product(lines, range(4)):
                up, down = _words_of(24 - 8 * byte), _words_of(24)
                weight = (b.lshr if ZERO_POINT else b.ashr)(b.shl(w, up), down)
                part = b.add(part, b.mul(weight, b.ashr(b.shl(x, up), down)))
        parts.append(part)
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [b.pick(*parts[i : i + 2], both) for i in range(0, len(parts), 2)]
    return parts[0]


# Threads and the operating system.


@_operation(types.int64)
def atomic_load(b: Any, array: Any, index: Any) -> Any:
    return b.load_atomic(b.pointer(0, _I64), "acquire", 8)


@_operation(types.none)
def atomic_store(b: Any, array: Any, index: Any, value: Any) -> None:
    b.store_atomic(value, b.pointer(0, _I64), "release", 8)


@_operation(types.int64)
def atomic_add(b: Any, array: Any, index: Any, amount: Any) -> Any:
    """Returns the value from before."""
    return b.atomic_rmw("add", b.pointer(0, _I64), amount, "acq_rel")


@_operation(types.none)
def pause(b: Any) -> None:
    """Tell the CPU that this loop is only waiting."""
    if "sse2" in CPU_FEATURES:
        b.invoke("llvm.x86.sse2.pause", ir.VoidType())
    elif "neon" in CPU_FEATURES:
        b.invoke("llvm.aarch64.isb", ir.VoidType(), _I32(15))


@_operation(types.int64)
def address(b: Any, buffer: Any) -> Any:
    return b.ptrtoint(b.context.make_array(b.kinds[0])(b.context, b.builder, buffer).data, _I64)


def _array_at(dtype: Any) -> Any:
    @_operation(dtype[::1])
    def array_at(b: Any, address: Any, length: Any) -> Any:
        array = b.context.make_array(dtype[::1])(b.context, b.builder)
        data, size = b.inttoptr(address, array.data.type), _I64(dtype.bitwidth // 8)
        b.context.populate_array(
            array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return array_at


bytes_at, words_at = _array_at(types.uint8), _array_at(types.int32)
"""An array of a given length at an address. Someone else must keep the memory alive."""

"""Dot products within each 32-bit word of a vector, in the best instructions that a CPU has."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from llvmlite import ir

from triolet.model._native._jit import CPU_FEATURES
from triolet.model._native._llvm import (
    FLOATS,
    I8,
    I16,
    I32,
    LANES,
    VECTOR,
    operation,
    words_of,
)

ZERO_POINT = 0 if "neon" in CPU_FEATURES else 128
"""Added to int8 weights, since x86 multiplies unsigned bytes by signed ones."""

INT8_LINES = 4  # One call of `dot_int8` takes this many lines of weights.
INT8_LIMIT = 124  # Rounding eight inputs may add 4 to their sum.
_INT8_REGISTER_LANES = {"avx512vnni": 16, "avxvnni": 8, "avx2": 8, "dotprod": 4}  # Best first.

DOT_FEATURES = frozenset({"avx512bf16", *_INT8_REGISTER_LANES})
"""Without these in `CPU_FEATURES`, dot products are plain arithmetic."""


class _Bfloat(ir.Type):  # type: ignore[misc]
    """LLVM's type for bfloat16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 2 * LANES)


def float_input_type() -> type:
    """What a tile of bfloat16 weights best takes: bfloat16, as uint16, or float32."""
    return np.uint16 if "avx512bf16" in CPU_FEATURES else np.float32


def widen(b: Any, pairs: Any, half: int) -> Any:
    """The first or second bfloat16 of each word, as a float."""
    bits = b.and_(pairs, words_of(~0xFFFF)) if half else b.shl(pairs, words_of(16))
    return b.bitcast(bits, FLOATS)


def dot_bfloat16(b: Any, total: Any, w: Any, x: Any) -> Any:
    """Add to each lane the two products of the bfloat16 values in its words."""
    if "avx512bf16" in CPU_FEATURES:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return b.invoke(name, FLOATS, total, *b.all_as(_BFLOATS, (w, x)))
    for half in 1, 0:  # What that instruction does, so that its kernels can be tested anywhere.
        total = b.fma(widen(b, w, half), widen(b, x, half), total)
    return total


def _int8_instruction() -> str:
    return next((name for name in _INT8_REGISTER_LANES if name in CPU_FEATURES), "")


@operation(VECTOR)
def int8_reach(b: Any, x: Any) -> Any:
    """Magnitudes that a scale must bring within `INT8_LIMIT`, for these inputs of a dot product."""
    magnitudes = b.invoke("llvm.fabs.v16f32", FLOATS, x)
    if _int8_instruction() != "avx2":
        return magnitudes
    # AVX2 sums eight products in 16 bits. With weights of up to 255, that is safe only if the
    # inputs of either sign add up to 128 at most.
    for bit in 1, 4, 8:
        x, magnitudes = (b.fadd(it, b.swap(it, bit)) for it in (x, magnitudes))
    both = b.fadd(magnitudes, b.invoke("llvm.fabs.v16f32", FLOATS, x))
    return b.fmul(both, FLOATS([0.5] * LANES))


def dot_int8(b: Any, total: Any, ws: list[Any], xs: list[Any]) -> Any:
    """Add to each lane, for every line, the four products of the bytes in its words."""
    instruction = _int8_instruction()
    lanes, parts = _INT8_REGISTER_LANES.get(instruction, LANES), []
    words, octets = ir.VectorType(I32, lanes), ir.VectorType(I8, 4 * lanes)
    for register in (range(i, i + lanes) for i in range(0, LANES, lanes)):
        part = b.pick(total, total, register)
        lines = [[b.pick(it, it, register) for it in line] for line in zip(ws, xs, strict=True)]
        if instruction == "avx2":
            shorts, name = ir.VectorType(I16, 16), "llvm.x86.avx2.pmadd"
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
                up, down = words_of(24 - 8 * byte), words_of(24)
                weight = (b.lshr if ZERO_POINT else b.ashr)(b.shl(w, up), down)
                part = b.add(part, b.mul(weight, b.ashr(b.shl(x, up), down)))
        parts.append(part)
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [b.pick(*parts[i : i + 2], both) for i in range(0, len(parts), 2)]
    return parts[0]

"""Dot products within each 32-bit word of a vector, in the best instructions that a CPU has."""

from __future__ import annotations

from collections.abc import Sequence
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


def dot_int16(b: Any, total: Any, w: Any, x: Any) -> Any:
    """Add to each lane the two products of the 16-bit integers in its words."""
    if "avx2" in CPU_FEATURES:
        shorts, words = ir.VectorType(I16, 16), ir.VectorType(I32, 8)
        pairs = zip(b.split(w, 8), b.split(x, 8), strict=True)
        sums = [b.invoke("llvm.x86.avx2.pmadd.wd", words, *b.all_as(shorts, it)) for it in pairs]
        return b.add(total, b.join(sums))
    for up in words_of(16), words_of(0):
        total = b.add(total, b.mul(*(b.ashr(b.shl(it, up), words_of(16)) for it in (w, x))))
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
    sums = ByteSums(b, total, run=len(ws))
    for w, x in zip(ws, xs, strict=True):
        sums.add(w, x)
    return sums.result()


class ByteSums:
    """Emits a sum of products, to which each lane adds those of the four bytes in its words.

    Weights are unsigned where there is a `ZERO_POINT`, and inputs are signed. *run* is the number
    of lines whose sums are sure to fit 16 bits, which is all that AVX2 keeps them in.
    """

    def __init__(self, b: Any, start: Any, run: int) -> None:
        self._b, self._instruction, self._run = b, _int8_instruction(), run
        self._lanes = _INT8_REGISTER_LANES.get(self._instruction, LANES)
        self._words = ir.VectorType(I32, self._lanes)
        self._totals = b.split(start, self._lanes)
        self._shorts: list[Any] = []
        self._num_lines = 0

    def add(self, w: Any, x: Any) -> None:
        b, pairs = self._b, zip(*(self._b.split(it, self._lanes) for it in (w, x)), strict=True)
        if self._instruction != "avx2":
            self._totals = [self._add(self._totals[i], *pair) for i, pair in enumerate(pairs)]
            return
        shorts, octets = ir.VectorType(I16, 16), ir.VectorType(I8, 32)
        new = [b.invoke("llvm.x86.avx2.pmadd.ub.sw", shorts, *b.all_as(octets, it)) for it in pairs]
        self._shorts = list(map(b.add, self._shorts, new)) if self._shorts else new
        self._num_lines += 1
        if self._num_lines % self._run == 0:
            self._widen()

    def result(self) -> Any:
        self._widen()
        return self._b.join(self._totals)

    def _widen(self) -> None:
        for i, shorts in enumerate(self._shorts):
            ones = shorts.type([1] * 16)
            words = self._b.invoke("llvm.x86.avx2.pmadd.wd", self._words, shorts, ones)
            self._totals[i] = self._b.add(self._totals[i], words)
        self._shorts = []

    def _add(self, total: Any, w: Any, x: Any) -> Any:
        b, words = self._b, self._words
        if self._instruction == "dotprod":
            # LLVM would refuse its own intrinsic, on a CPU for which it does not list the feature.
            text = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
            kind = ir.FunctionType(words, [words] * 3)
            call = b.asm(kind, text, "=w,0,w,w", [total, w, x], side_effect=False)
            call.attributes.add("readnone")
            return call
        if self._instruction:
            return b.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * self._lanes}", words, total, w, x)
        for byte in range(4):
            up, down = words_of(24 - 8 * byte), words_of(24)
            weight = (b.lshr if ZERO_POINT else b.ashr)(b.shl(w, up), down)
            total = b.add(total, b.mul(weight, b.ashr(b.shl(x, up), down)))
        return total


def largest_weight() -> int:
    """Return the largest weight that `ByteSums` takes along with any input from -127 to 127."""
    return 255 if ZERO_POINT and _int8_instruction() != "avx2" else 127


def look_up(b: Any, table: Sequence[int], indices: Any) -> Any:
    """Replace each byte, which must be below 16, by that entry of a table of 16 bytes."""
    shuffles = {
        "avx512bw": ("llvm.x86.avx512.pshuf.b.512", 16),
        "avx2": ("llvm.x86.avx2.pshuf.b", 8),
        "ssse3": ("llvm.x86.ssse3.pshuf.b.128", 4),
        "dotprod": ("llvm.aarch64.neon.tbl1.v16i8", 4),
    }
    name, lanes = next((it for key, it in shuffles.items() if key in CPU_FEATURES), ("", LANES))
    octets, found = ir.VectorType(I8, 4 * lanes), []
    for part in b.all_as(octets, b.split(indices, lanes)):
        if name:
            entries = b.invoke(name, octets, octets([*table] * (lanes // 4)), part)
        else:
            entries = octets(None)
            for index, entry in enumerate(table):
                is_it = b.icmp_unsigned("==", part, octets([index] * octets.count))
                entries = b.select(is_it, octets([entry] * octets.count), entries)
        found.append(b.bitcast(entries, ir.VectorType(I32, lanes)))
    return b.join(found)

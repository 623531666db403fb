"""Vectors with Python's operators, for code that takes bit fields apart in 16 outputs at once.

That code runs while a kernel is being compiled, and each operator emits one instruction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
from llvmlite import ir

from triolet.model._native._dot_products import look_up
from triolet.model._native._jit import CPU_FEATURES
from triolet.model._native._llvm import FLOATS, I16, LANES, WORDS, words_of


class _Half(ir.Type):  # type: ignore[misc]
    """LLVM's type for float16."""

    def _to_string(self) -> str:
        return "half"


@attrs.frozen
class FloatLanes:
    """A float in each lane."""

    b: Any
    value: Any

    def __mul__(self, other: FloatLanes) -> FloatLanes:
        return FloatLanes(self.b, self.b.fmul(self.value, other.value))

    def __neg__(self) -> FloatLanes:
        return FloatLanes(self.b, self.b.fneg(self.value))


@attrs.frozen
class WordLanes:
    """A word of 32 bits in each lane. A number as an operand stands for itself in every lane."""

    b: Any
    value: Any

    def __rshift__(self, count: int) -> WordLanes:
        return self._apply("lshr", count) if count >= 0 else self << -count

    def __lshift__(self, count: int | WordLanes) -> WordLanes:
        return self._apply("shl", count)

    def __and__(self, other: int) -> WordLanes:
        return self._apply("and_", other)

    def __or__(self, other: WordLanes) -> WordLanes:
        return self._apply("or_", other)

    def __xor__(self, other: int | WordLanes) -> WordLanes:
        return self._apply("xor", other)

    def __add__(self, other: int) -> WordLanes:
        return self._apply("add", other)

    def __sub__(self, other: int) -> WordLanes:
        return self._apply("sub", other)

    def where_below(self, limit: int, then: WordLanes, otherwise: WordLanes) -> WordLanes:
        is_below = self.b.icmp_signed("<", self.value, words_of(limit))
        return WordLanes(self.b, self.b.select(is_below, then.value, otherwise.value))

    def look_up(self, table: Sequence[int]) -> WordLanes:
        """Replace each of a word's bytes by that entry of a table of 16."""
        return WordLanes(self.b, look_up(self.b, table, self.value))

    def to_floats(self) -> FloatLanes:
        """Convert each word, as a signed number."""
        return FloatLanes(self.b, self.b.sitofp(self.value, FLOATS))

    def as_float32(self) -> FloatLanes:
        return FloatLanes(self.b, self.b.bitcast(self.value, FLOATS))

    def as_float16(self) -> FloatLanes:
        """Read the lower half of each word as a float16."""
        b = self.b
        if CPU_FEATURES & {"f16c", "fp-armv8"}:
            halves = b.trunc(self.value, ir.VectorType(I16, LANES))
            return FloatLanes(b, b.fpext(b.bitcast(halves, ir.VectorType(_Half(), LANES)), FLOATS))
        # In a float32's places, the bits lack only the difference between the exponents' biases.
        bits = (self & 0x7FFF) << 13
        scaled = b.fmul(bits.as_float32().value, FLOATS([2.0**112] * LANES))
        finite = WordLanes(b, b.bitcast(scaled, WORDS))
        size = bits.where_below(0x7C00 << 13, finite, bits + (0x70 << 24))
        return (size | (self & 0x8000) << 16).as_float32()

    def _apply(self, instruction: str, other: int | WordLanes) -> WordLanes:
        operand = words_of(other) if isinstance(other, int) else other.value
        return WordLanes(self.b, getattr(self.b, instruction)(self.value, operand))

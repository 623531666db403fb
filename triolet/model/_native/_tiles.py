"""Tiles: the sums of a matrix product that a kernel keeps in registers while it reads weights.

A tile has a vector for each of a few rows of inputs, times one or two *panels* of 16 outputs. A
*line* is one vector's worth of a panel's weights. In these operations, ``weights[lines[p]]``
starts a line of the tile's panel p, and ``array[place]`` belongs to the tile's first row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from triolet.model._native._dot_products import INT8_LINES, dot_bfloat16, dot_int8, dot_int16, widen
from triolet.model._native._jit import CPU_FEATURES, inline
from triolet.model._native._llvm import FLOATS, I8, I32, I64, WORDS, Registers, operation

GROUP = 64
"""A tile's inputs are laid out as ``[groups, rows, GROUP]``, so rows are a constant apart."""

# The most rows of a tile. It must fit the registers, beside a line of weights and an input.
_WIDE = "avx512f" in CPU_FEATURES
TALLEST, TALLEST_INT8 = (8, 6) if _WIDE else (6, 4)


def for_any_rows(tallest: int) -> Callable[[Callable[..., None]], Any]:
    """Compile a kernel for each height of tile. Callers give a height; it gets a tile of zeros."""

    def decorate(function: Callable[..., None]) -> Any:
        specialized = inline(function)

        @operation(types.none)
        def choose(b: Any, height: Any, *args: Any) -> None:
            for rows in range(1, tallest + 1):
                tile = Registers(rows, 2 if _WIDE or 2 * rows <= tallest else 1)
                with b.if_then(b.icmp_signed("==", height, I64(rows))):
                    b.call_kernel(specialized, (tile, *b.kinds[1:]), (tile.llvm(None), *args))

        return choose

    return decorate


@operation(types.int64)
def num_panels(b: Any, tile: Any) -> Any:
    return I64(b.kinds[0].panels)


@operation(-1)
def load_tile(b: Any, array: Any, place: Any, like: Any) -> Any:
    cells = [b.gep(b.pointer(0, FLOATS, rows=r), [I32(p)]) for r, p in b.kinds[-1].cells]
    return cgutils.pack_array(b.builder, [b.load(cell, align=4) for cell in cells])


@operation(types.none)
def store_tile(b: Any, array: Any, place: Any, tile: Any) -> None:
    for i, (row, panel) in enumerate(b.kinds[-1].cells):
        cell = b.gep(b.pointer(0, FLOATS, rows=row), [I32(panel)])
        b.store(b.extract_value(tile, i), cell, align=4)


@operation(-1)
def fill_rows(b: Any, array: Any, place: Any, like: Any) -> Any:
    """A tile whose every row is one word of the array, repeated."""
    words = [b.load(b.pointer(0, FLOATS.element, rows=row)) for row, _ in b.kinds[-1].cells]
    return cgutils.pack_array(b.builder, [b.spread(word) for word in words])


@operation(types.none)
def prefetch(b: Any, weights: Any, lines: Any, tile: Any) -> None:
    """Start to fetch these lines. A wrong address does no harm."""
    # Short tiles need them soon. But Zen 4 reads memory a fifth faster into L2 than into L1.
    is_urgent = b.kinds[-1].cells[-1][0] < TALLEST // 2 and not _WIDE
    for line in cgutils.unpack_tuple(b.builder, lines):
        b.prefetch(b.pointer(0, I8, index=line), cache=1 if is_urgent else 2)


@operation(-1)
def multiply_add(b: Any, weights: Any, lines: Any, x: Any, place: Any, tile: Any) -> Any:
    """Add a line of bfloat16 weights times the two inputs that it covers."""
    totals, is_packed = cgutils.unpack_tuple(b.builder, tile), b.kinds[2].dtype == types.uint16
    for half in range(1 if is_packed else 2):
        for panel, line in enumerate(_lines(b, WORDS)):
            if not _WIDE:  # Registers are too few to keep anything that can be loaded again.
                b.fence("seq_cst", "singlethread")
            pairs = b.load(line, align=4)
            for i in range(panel, len(totals), b.kinds[-1].panels):
                word = _input_word(b, b.kinds[-1].cells[i][0], half)
                if is_packed:
                    totals[i] = dot_bfloat16(b, totals[i], pairs, word)
                else:
                    totals[i] = b.fma(widen(b, pairs, half), b.bitcast(word, FLOATS), totals[i])
    return cgutils.pack_array(b.builder, totals)


@operation(-1)
def multiply_add_int8(b: Any, weights: Any, lines: Any, x: Any, place: Any, tile: Any) -> Any:
    """Add `INT8_LINES` lines of weights times the inputs that they cover, to a tile of integers."""
    totals, run = cgutils.unpack_tuple(b.builder, tile), range(INT8_LINES)
    for panel, first in enumerate(_lines(b, WORDS)):
        ws = [b.load(b.gep(first, [I32(line)]), align=4) for line in run]
        for i in range(panel, len(totals), b.kinds[-1].panels):
            xs = [_input_word(b, b.kinds[-1].cells[i][0], line) for line in run]
            totals[i] = b.bitcast(dot_int8(b, b.bitcast(totals[i], WORDS), ws, xs), FLOATS)
    return cgutils.pack_array(b.builder, totals)


@operation(-1)
def multiply_add_int16(b: Any, weights: Any, lines: Any, x: Any, place: Any, tile: Any) -> Any:
    """Add a line of weights times the two inputs that it covers, to a tile of integers."""
    totals = cgutils.unpack_tuple(b.builder, tile)
    for panel, line in enumerate(_lines(b, WORDS)):
        pairs = b.load(line, align=4)
        for i in range(panel, len(totals), b.kinds[-1].panels):
            word = _input_word(b, b.kinds[-1].cells[i][0], 0)
            totals[i] = b.bitcast(dot_int16(b, b.bitcast(totals[i], WORDS), pairs, word), FLOATS)
    return cgutils.pack_array(b.builder, totals)


@operation(-1)
def scale_add(b: Any, weights: Any, lines: Any, x: Any, place: Any, exact: Any, tile: Any) -> Any:
    """Add a tile of integers, times a line of scales, times a scale for each row."""
    totals, scales = [], [b.load(line, align=4) for line in _lines(b, FLOATS)]
    for i, (row, panel) in enumerate(b.kinds[-1].cells):
        scale = b.fmul(scales[panel], b.spread(b.load(b.pointer(2, FLOATS.element, rows=row))))
        value = b.sitofp(b.bitcast(b.extract_value(exact, i), WORDS), FLOATS)
        totals.append(b.fma(value, scale, b.extract_value(tile, i)))
    return cgutils.pack_array(b.builder, totals)


def _lines(b: Any, element: Any) -> list[Any]:
    """Return a pointer into each of the tile's panels, from an operation's first two arguments."""
    lines = cgutils.unpack_tuple(b.builder, b.values[1])[: b.kinds[-1].panels]
    return [b.pointer(0, element, index=line) for line in lines]


def _input_word(b: Any, row: int, word: int) -> Any:
    words = row * GROUP * b.kinds[2].dtype.bitwidth // 32 + word
    return b.spread(b.load(b.gep(b.pointer(2, I32), [I32(words)]), align=1))

"""Products with weights that are *levels*: whole numbers of a few bits, with scales beside them.

A *group* is 32 consecutive inputs, and a *chunk* is the fewest groups that fill whole lines.
Taking a group's bits apart costs as much as multiplying by it twice. So it is the group that stays
in registers here, while all the rows pass by it, and their totals wait in memory. The sum within a
group is exact.

A row of inputs has a *record* for each group: its 32 inputs as bytes, and then the words below.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from triolet.model._native._dot_products import ZERO_POINT, ByteSums, largest_weight
from triolet.model._native._jit import CPU_FEATURES
from triolet.model._native._lanes import FloatLanes, WordLanes
from triolet.model._native._llvm import FLOATS, I8, I16, I32, I64, LANES, WORDS, operation, words_of

GROUP_INPUTS = 32
LEVEL_LINES = GROUP_INPUTS // 4
SCALE, FLOAT_SUM, WHOLE_START, HALF_START, _, RECORD_WORDS = range(LEVEL_LINES, LEVEL_LINES + 6)
"""A record's other words are its scale, its bytes' sum as a float, and three *starts*.

A start cancels the level of zero. It is minus the sum of all the bytes times `WHOLE_ZERO`, or that
of each half of them times `HALF_ZERO`. These suit the commonest types, and the others shift them.
"""
WHOLE_ZERO, HALF_ZERO = 8, 32


PANELS = 2 if "avx512f" in CPU_FEATURES else 1  # A group of so many panels is held at once.
_ROWS = 2  # So many rows pass it side by side, since each one's sum is a long chain.
# Lines are fetched from memory into L2, which can wait for more of them at once than L1 can.
_FAR, _NEAR = 128, 24  # That is done so many lines ahead, and then from there into L1.


class Group(NamedTuple):
    """One group of a panel. A weight is ``scale * (level - zero) + offset``."""

    levels: Sequence[WordLanes]  # Each has a byte for each of four consecutive inputs.
    scales: Sequence[FloatLanes]  # There is one for the group, or one for each half of it.
    offsets: Sequence[FloatLanes] = ()  # If there are any, there is one beside each scale.


class LevelType(Protocol):
    """Says how a chunk holds its groups. Kernels are compiled for each one that they are given."""

    @property
    def name(self) -> str: ...

    @property
    def chunk_groups(self) -> int: ...

    @property
    def chunk_lines(self) -> int: ...

    @property
    def chunk_bytes(self) -> int:
        """The size of one output's share of a chunk, as a file stores it."""

    @property
    def top(self) -> int:
        """No level is higher than this."""

    @property
    def zero(self) -> int:
        """The level of a weight of zero, which is 0 or a power of two."""

    @property
    def num_scales(self) -> int: ...

    def list_halves(self) -> Iterator[tuple[int, int]]:
        """Yield for each line of a chunk the two offsets in those bytes that its halves are at."""

    def decode(self, line: Callable[[int], WordLanes]) -> Iterator[Group]:
        """Take a chunk apart group by group, given a function that loads its lines."""


class _Variant(types.Opaque):  # type: ignore[misc]
    """The Numba type of one `LevelType`. Its value is nothing, since the type says it all."""

    def __init__(self, levels: LevelType) -> None:
        super().__init__(levels.name)
        self.levels = levels


register_model(_Variant)(models.OpaqueModel)
unbox(_Variant)(lambda _kind, _instance, call: NativeValue(call.context.get_dummy_value()))


def compile_for_each(kind: type[LevelType]) -> None:
    """Let instances of a class be arguments of kernels."""
    typeof_impl.register(kind)(lambda levels, _: _Variant(levels))


@operation(types.UniTuple(types.int64, 2))
def sizes(b: Any, levels: Any) -> Any:
    """A chunk's number of groups, and its number of words in a panel."""
    levels = b.kinds[0].levels
    return cgutils.pack_array(
        b.builder, [I64(levels.chunk_groups), I64(levels.chunk_lines * LANES)]
    )


@operation(types.int64)
def pack(b: Any, weights: Any, word: Any, stored: Any, place: Any, _: Any) -> Any:
    """Copy one output's share of a chunk into its lane, and return how many bytes that was."""
    levels, target, source = b.kinds[-1].levels, b.pointer(0, I32), b.pointer(2, I8)
    for line, offsets in enumerate(levels.list_halves()):
        places = b.all_as(I16.as_pointer(), [b.gep(source, [I32(each)]) for each in offsets])
        low, high = (b.zext(b.load(each, align=1), I32) for each in places)
        b.store(b.or_(low, b.shl(high, I32(16))), b.gep(target, [I32(line * LANES)]))
    return I64(levels.chunk_bytes)


@operation(types.none)
def unpack(b: Any, weights: Any, line: Any, row: Any, start: Any, lane: Any, _: Any) -> None:
    """Write the weights that one lane of a chunk has, as floats from ``row[start]`` on."""
    levels, floats = b.kinds[-1].levels, ir.VectorType(FLOATS.element, 4)
    target = b.pointer(2, floats)

    def repeated(values: Sequence[FloatLanes], index: int) -> Any:
        value = b.spread(b.extract_element(values[index * len(values) // LEVEL_LINES].value, lane))
        return b.pick(value, value, range(4))

    for number, group in enumerate(_decode(b, levels, b.pointer(0, WORDS))):
        for i, words in enumerate(group.levels):
            four = b.bitcast(b.extract_element(words.value, lane), ir.VectorType(I8, 4))
            steps = b.fsub(b.uitofp(four, floats), floats([float(levels.zero)] * 4))
            values = b.fmul(steps, repeated(group.scales, i))
            if group.offsets:
                values = b.fadd(values, repeated(group.offsets, i))
            b.store(values, b.gep(target, [I32(number * LEVEL_LINES + i)]), align=4)


@operation(types.none)
def multiply_add(
    b: Any,
    weights: Any,
    lines: Any,
    records: Any,
    place: Any,
    totals: Any,
    corner: Any,
    num_rows: Any,
    _: Any,
) -> None:
    """Add to some rows of *totals* a chunk of `PANELS` panels times the inputs that it covers.

    ``weights[lines[p]]`` starts the chunk of panel p. ``records[place]`` and ``totals[corner]``
    belong to the first row.
    """
    levels = b.kinds[-1].levels
    lines = cgutils.unpack_tuple(b.builder, lines)[:PANELS]
    firsts = [b.pointer(0, WORDS, index=line) for line in lines]
    num_paired = b.sub(num_rows, b.urem(num_rows, I64(_ROWS)))
    chunks = zip(*(_decode(b, levels, first) for first in firsts), strict=True)
    for number, groups in enumerate(chunks):
        _fetch_ahead(b, levels, firsts, number)
        for start, end, count in (I64(0), num_paired, _ROWS), (num_paired, num_rows, 1):
            with b.count(start, end, count) as row:
                rows = [b.add(row, I64(i)) for i in range(count)]
                offset = [I32(number * RECORD_WORDS)]
                inputs = [b.gep(b.pointer(2, I32, rows=each), offset) for each in rows]
                _add_group(
                    b, levels, groups, inputs, [b.pointer(4, FLOATS, rows=it) for it in rows]
                )


def _decode(b: Any, levels: LevelType, first: Any) -> Iterator[Group]:
    return levels.decode(lambda line: WordLanes(b, b.load(b.gep(first, [I32(line)]), align=4)))


def _fetch_ahead(b: Any, levels: LevelType, firsts: list[Any], group: int) -> None:
    """Fetch one group's share of later lines, so that memory is kept busy at an even pace."""
    count = levels.chunk_lines
    for line in range(*(count * each // levels.chunk_groups for each in (group, group + 1))):
        for first in firsts:
            b.prefetch(b.gep(first, [I32(line + _FAR)]), cache=2)
            b.prefetch(b.gep(first, [I32(line + _NEAR)]), cache=1)


def _add_group(
    b: Any, levels: LevelType, groups: Sequence[Group], records: list[Any], totals: list[Any]
) -> None:
    """Add one group of each panel, times a record of each row, to the totals of that row."""
    rows = range(len(records))
    cells = [(row, panel) for row in rows for panel in range(len(groups))]
    is_halved = levels.num_scales == 2

    @functools.cache
    def word(row: int, index: int) -> Any:
        return b.spread(b.load(b.gep(records[row], [I32(index)])))

    def start(row: int, part: int, zero: int) -> Any:
        """Return minus the sum of a part's inputs, times *zero*."""
        index, held = (HALF_START + part, HALF_ZERO) if is_halved else (WHOLE_START, WHOLE_ZERO)
        if 0 < zero < held:
            return b.ashr(word(row, index), words_of((held // zero).bit_length() - 1))
        return b.mul(word(row, index), words_of(zero // held))

    def float_sum(row: int, part: int) -> Any:
        if is_halved:
            return b.fneg(b.sitofp(start(row, part, 1), FLOATS))
        return b.bitcast(word(row, FLOAT_SUM), FLOATS)

    terms: list[Any] = [None] * len(cells)
    length = LEVEL_LINES // levels.num_scales
    for part in range(levels.num_scales):
        sums = [_LevelSums(b, levels, functools.partial(start, row, part)) for row, _ in cells]
        for line in range(part * length, (part + 1) * length):
            for each, (row, panel) in zip(sums, cells, strict=True):
                each.add(groups[panel].levels[line], word(row, line))
        for i, (row, panel) in enumerate(cells):
            exact, scale = b.sitofp(sums[i].result(), FLOATS), groups[panel].scales[part].value
            terms[i] = b.fma(exact, scale, terms[i]) if part else b.fmul(exact, scale)
            if groups[panel].offsets:
                terms[i] = b.fma(groups[panel].offsets[part].value, float_sum(row, part), terms[i])
    for term, (row, panel) in zip(terms, cells, strict=True):
        total, scale = b.gep(totals[row], [I32(panel)]), b.bitcast(word(row, SCALE), FLOATS)
        b.store(b.fma(term, scale, b.load(total, align=4)), total, align=4)


class _LevelSums:
    """Emits the sum of ``(level - zero) * input``, whatever weights this CPU can multiply."""

    def __init__(self, b: Any, levels: LevelType, start_for: Callable[[int], Any]) -> None:
        is_large = levels.top > largest_weight()
        self._b, self._is_signed = b, is_large and not ZERO_POINT  # Then `zero` is 128.
        start = start_for(0 if self._is_signed else levels.zero)
        # Where a level is too large to take whole, its two halves are summed apart.
        is_halved = is_large and not self._is_signed
        run = 128 // (15 if is_halved else min(levels.top, 127))
        self._sums = ByteSums(b, start, run)
        self._upper = ByteSums(b, words_of(0), run) if is_halved else None

    def add(self, w: WordLanes, x: Any) -> None:
        if self._upper:
            self._upper.add((w >> 4 & 0x0F0F0F0F).value, x)
            w &= 0x0F0F0F0F
        self._sums.add((w ^ 0x80808080 if self._is_signed else w).value, x)

    def result(self) -> Any:
        if self._upper:
            return self._b.add(self._sums.result(), self._b.shl(self._upper.result(), words_of(4)))
        return self._sums.result()

"""Where each of GGUF's quantized types keeps its levels and scales.

A file stores a row of weights as *bundles* of 32 or 256, which GGUF itself calls blocks. Packing
moves a bundle's words as they are, so a function here can read a bundle by the file's own byte
offsets. It does so for 16 outputs at once, while a kernel is being compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from triolet.model._native._lanes import FloatLanes, WordLanes
from triolet.model._native._level_tiles import GROUP_INPUTS, LEVEL_LINES, Group, compile_for_each

_EACH_BYTE = 0x01010101
_FOURS = range(0, GROUP_INPUTS, 4)  # A word of levels starts at each of these inputs.


@attrs.frozen
class GgufType:
    """One quantized type, as a `LevelType`.

    A chunk is one bundle of 256 or two of 32. Its lines are the bundles' whole words, and then one
    for what is left over: a scale of one or two bytes, which starts a small bundle and ends a
    large one.
    """

    name: str
    _read: Callable[[Bundle, int], Group]
    top: int
    zero: int = 0
    num_scales: int = 1

    @property
    def chunk_groups(self) -> int:
        return max(2, self._bundle_groups)

    @property
    def chunk_bytes(self) -> int:
        return self._num_bundles * self._bundle_bytes

    @property
    def chunk_lines(self) -> int:
        return -(-self.chunk_bytes // 4)

    def list_halves(self) -> Iterator[tuple[int, int]]:
        starts = range(0, self.chunk_bytes, self._bundle_bytes)
        for start in starts:
            yield from ((start + offset, start + offset + 2) for offset in self._whole_words)
        if self._bundle_bytes % 4:
            spare = 0 if self._whole_words.start else self._whole_words.stop
            yield starts[0] + spare, starts[-1] + spare

    def decode(self, line: Callable[[int], WordLanes]) -> Iterator[Group]:
        words = self._whole_words

        def locate(bundle: int, offset: int) -> tuple[int, int]:
            if not words.start <= offset < words.stop:
                return self.chunk_lines - 1, 16 * bundle
            number, byte = divmod(offset - words.start, 4)
            return bundle * len(words) + number, 8 * byte

        for number in range(self._num_bundles):
            bundle = Bundle(line, functools.partial(locate, number))
            yield from (self._read(bundle, group) for group in range(self._bundle_groups))

    @property
    def _bundle_groups(self) -> int:
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0] // GROUP_INPUTS

    @property
    def _bundle_bytes(self) -> int:
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][1]

    @property
    def _num_bundles(self) -> int:
        return self.chunk_groups // self._bundle_groups

    @property
    def _whole_words(self) -> range:
        first = self._bundle_bytes % 4 if self._bundle_groups == 1 else 0
        return range(first, first + self._bundle_bytes // 4 * 4, 4)


compile_for_each(GgufType)


@attrs.frozen
class Bundle:
    """Reads the fields of a bundle by their offsets in bytes."""

    _load: Callable[[int], WordLanes]
    _locate: Callable[[int], tuple[int, int]]  # Gives a byte's line, and its first bit there.

    def word(self, offset: int) -> WordLanes:
        return self._load(self._locate(offset)[0])

    def half(self, offset: int) -> FloatLanes:
        return (self.word(offset) >> self._locate(offset)[1]).as_float16()

    def field(self, offset: int, shift: int, width: int, to: int = 0) -> WordLanes:
        """Take *width* bits of one byte from bit *shift* on, and move them to bit *to*."""
        _, first = self._locate(offset)
        return self.word(offset) >> first + shift - to & (1 << width) - 1 << to

    def fields(self, offset: int, shift: int, width: int, to: int = 0) -> WordLanes:
        """Do as `field` does in each of four bytes."""
        return self.word(offset) >> shift - to & ((1 << width) - 1 << to) * _EACH_BYTE

    def nibbles(self, offset: int) -> list[WordLanes]:
        """Take 32 levels from 16 bytes, which have the first 16 levels in their lower halves."""
        return [self.fields(offset + i % 16, i // 16 * 4, 4) for i in _FOURS]


def _q4_0(bundle: Bundle, _: int) -> Group:
    return Group(bundle.nibbles(2), [bundle.half(0)])


def _q4_1(bundle: Bundle, _: int) -> Group:
    return Group(bundle.nibbles(4), [bundle.half(0)], [bundle.half(2)])


def _q5_0(bundle: Bundle, _: int) -> Group:
    return Group(_five_bits(bundle, 2), [bundle.half(0)])


def _q5_1(bundle: Bundle, _: int) -> Group:
    return Group(_five_bits(bundle, 4), [bundle.half(0)], [bundle.half(2)])


def _five_bits(bundle: Bundle, offset: int) -> list[WordLanes]:
    """Join a word that has each level's highest bit to the nibbles that follow it."""
    bits = bundle.word(offset)
    # Exchanging these bits puts those of four consecutive levels in four different bytes.
    for distance, mask in (14, 0x0000CCCC), (7, 0x00AA00AA):
        differences = (bits ^ bits >> distance) & mask
        bits ^= differences | differences << distance
    highest = (bits >> i % 2 * 4 + i // 2 - 4 & 16 * _EACH_BYTE for i in range(LEVEL_LINES))
    return [low | high for low, high in zip(bundle.nibbles(offset + 4), highest, strict=True)]


def _q8_0(bundle: Bundle, _: int) -> Group:
    return Group([bundle.word(2 + i) ^ 128 * _EACH_BYTE for i in _FOURS], [bundle.half(0)])


def _q2_k(bundle: Bundle, group: int) -> Group:
    levels = [bundle.fields(16 + group // 4 * 32 + i, group % 4 * 2, 2) for i in _FOURS]
    halves = 2 * group, 2 * group + 1
    scales = [bundle.half(80) * bundle.field(i, 0, 4).to_floats() for i in halves]
    offsets = [-bundle.half(82) * bundle.field(i, 4, 4).to_floats() for i in halves]
    return Group(levels, scales, offsets)


def _q3_k(bundle: Bundle, group: int) -> Group:
    levels = [
        bundle.fields(32 + group // 4 * 32 + i, group % 4 * 2, 2) | bundle.fields(i, group, 1, to=2)
        for i in _FOURS
    ]
    steps = (
        bundle.field(96 + i % 8, i // 8 * 4, 4) | bundle.field(104 + i % 4, i // 4 * 2, 2, to=4)
        for i in (2 * group, 2 * group + 1)
    )
    return Group(levels, [bundle.half(108) * (each - 32).to_floats() for each in steps])


def _q4_k(bundle: Bundle, group: int) -> Group:
    levels = [bundle.fields(16 + group // 2 * 32 + i, group % 2 * 4, 4) for i in _FOURS]
    return _with_six_bit_scales(bundle, group, levels)


def _q5_k(bundle: Bundle, group: int) -> Group:
    levels = [
        bundle.fields(48 + group // 2 * 32 + i, group % 2 * 4, 4)
        | bundle.fields(16 + i, group, 1, to=4)
        for i in _FOURS
    ]
    return _with_six_bit_scales(bundle, group, levels)


def _with_six_bit_scales(bundle: Bundle, group: int, levels: list[WordLanes]) -> Group:
    """Twelve bytes hold each group's scale and its offset, as multiples of the bundle's own."""

    def multiple(which: int) -> FloatLanes:
        if group < 4:
            return bundle.field(4 + 4 * which + group, 0, 6).to_floats()
        four = bundle.fields(12, 4 * which, 4) | bundle.fields(4 + 4 * which, 6, 2, to=4)
        return (four >> 8 * (group - 4) & 0xFF).to_floats()

    return Group(levels, [bundle.half(0) * multiple(0)], [-bundle.half(2) * multiple(1)])


def _q6_k(bundle: Bundle, group: int) -> Group:
    half, quarter = divmod(group, 4)
    levels = [
        bundle.fields(64 * half + quarter % 2 * 32 + i, quarter // 2 * 4, 4)
        | bundle.fields(128 + 32 * half + i, 2 * quarter, 2, to=4)
        for i in _FOURS
    ]
    steps = ((bundle.field(192 + 2 * group + i, 0, 8) ^ 128) - 128 for i in (0, 1))  # Signed.
    return Group(levels, [bundle.half(208) * each.to_floats() for each in steps])


_IQ4_LEVELS = [value + 128 for value in quants.IQ4_NL.kvalues]
_MXFP4_LEVELS = [value + 16 for value in quants.MXFP4.kvalues]


def _iq4_nl(bundle: Bundle, _: int) -> Group:
    return Group([each.look_up(_IQ4_LEVELS) for each in bundle.nibbles(2)], [bundle.half(0)])


def _iq4_xs(bundle: Bundle, group: int) -> Group:
    levels = [each.look_up(_IQ4_LEVELS) for each in bundle.nibbles(8 + 16 * group)]
    low = bundle.field(4 + group // 2, group % 2 * 4, 4)
    high = bundle.field(2 + group // 4, group % 4 * 2, 2, to=4)
    return Group(levels, [bundle.half(0) * ((low | high) - 32).to_floats()])


def _mxfp4(bundle: Bundle, _: int) -> Group:
    # The scale is 2 ** (exponent - 128), and float32 has the two smallest only as subnormals.
    exponent = bundle.field(0, 0, 8)
    scale = exponent.where_below(2, exponent + 1 << 21, exponent - 1 << 23).as_float32()
    return Group([each.look_up(_MXFP4_LEVELS) for each in bundle.nibbles(1)], [scale])


GGUF_TYPES = (
    GgufType("Q4_0", _q4_0, top=15, zero=8),
    GgufType("Q4_1", _q4_1, top=15),
    GgufType("Q5_0", _q5_0, top=31, zero=16),
    GgufType("Q5_1", _q5_1, top=31),
    GgufType("Q8_0", _q8_0, top=255, zero=128),
    GgufType("Q2_K", _q2_k, top=3, num_scales=2),
    GgufType("Q3_K", _q3_k, top=7, zero=4, num_scales=2),
    GgufType("Q4_K", _q4_k, top=15),
    GgufType("Q5_K", _q5_k, top=31),
    GgufType("Q6_K", _q6_k, top=63, zero=32, num_scales=2),
    GgufType("IQ4_NL", _iq4_nl, top=max(_IQ4_LEVELS), zero=128),
    GgufType("IQ4_XS", _iq4_xs, top=max(_IQ4_LEVELS), zero=128),
    GgufType("MXFP4", _mxfp4, top=max(_MXFP4_LEVELS), zero=16),
)

"""Paged attention, on the same tiles as the matrix products.

A block holds, for each layer and KV head, its keys and then its values, in bfloat16. Both are laid
out as panels (see `_panels`). The keys are one panel, whose outputs are the block's 16 positions.
The values are a panel for every 16 dimensions, whose inputs are the positions.

A query meets its context in chunks that start at fixed positions, always as read back from the
pool. So its result is the same in prefill and in decode, and whatever shares its tile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu.formats._panels import STRIP, Floats, Words, share
from triolet.model._native import _tiles as tiles
from triolet.model._native import _vector as v
from triolet.model._native._dot_products import float_input_type
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES

assert BLOCK_TOKENS == LANES

Bfloats = NDArray[np.uint16]

CHUNK = 256  # Positions between two updates of the running softmax.
ITEM_QUERIES = 48  # How many queries share a chunk while it is in the cache.
_PAIRS = BLOCK_TOKENS // 2  # Lines in a panel of values.
_EXPONENT, _NAN = 0x7F80, 0x7FC0  # In bfloat16, all these bits of exponent mean NaN or infinity.


class AttentionScratch(NamedTuple):
    """The working memory of attention. Each array's first axis is the member of the team."""

    queries: NDArray[Any]  # Encoded as a tile's inputs.
    scores: Floats  # [tile rows, CHUNK]
    weights: NDArray[Any]  # The scores' exponentials, encoded likewise.
    sums: Floats  # [queries, padded head_dim]: of values times weights.
    totals: Floats  # [queries, LANES]: of weights.
    tops: Floats  # [queries]: the highest score so far.
    starts: NDArray[np.int64]  # Where the chunk's blocks, and a few after it, are in the pool.

    @classmethod
    def allocate(cls, members: int, queries: int, head_dim: int) -> AttentionScratch:
        head_dim, floats = round_up(head_dim, STRIP), float_input_type()
        return cls(
            queries=mapped_zeros(members, -(-head_dim // GROUP), queries, GROUP, dtype=floats),
            scores=mapped_zeros(members, tiles.TALLEST, CHUNK + LANES),
            weights=mapped_zeros(members, CHUNK // GROUP, tiles.TALLEST, GROUP, dtype=floats),
            sums=mapped_zeros(members, queries, head_dim),
            totals=mapped_zeros(members, queries, LANES),
            tops=mapped_zeros(members, round_up(queries, STRIP)),
            starts=mapped_zeros(members, CHUNK // BLOCK_TOKENS + 8, dtype=np.int64),
        )


class AttentionItem(NamedTuple):
    """One work item covers consecutive tokens of a span, and query heads of one KV head."""

    position: int  # Of the first token.
    window: int  # How many positions a token sees.
    scale: float  # Of the scores.
    first_head: int
    num_heads: int
    head_dim: int
    offset: int  # Of the KV head in a block, in words.
    block_words: int
    sinks: Floats  # For each query head, the score of its sink. It is empty if there are none.


def head_words(head_dim: int) -> int:
    """Return the size of one KV head's keys and values, in one layer of a block."""
    return (head_dim + -(-head_dim // STRIP) * STRIP) * _PAIRS


@kernel
def rotate(head: Floats, turns: Floats) -> None:
    """Apply RoPE in place, given a position's cosines followed by its sines."""
    half = len(head) // 2
    first, second, cosines, sines = head[:half], head[half:], turns[:half], turns[half:]
    for i in range(half):
        a, b = first[i], second[i]
        first[i], second[i] = a * cosines[i] - b * sines[i], b * cosines[i] + a * sines[i]


@kernel
def store(head: Words, slot: int, key: Bfloats, value: Bfloats, is_last: bool) -> None:
    """Write one position of one head, in one layer of a block.

    Earlier positions of the same step weigh this value by zero, which would not hide NaN or
    infinity. So such a value is stored as zeros under a key of NaN, which only later ones see.
    """
    is_finite = True
    for i in range(len(value)):
        is_finite &= value[i] & _EXPONENT != _EXPONENT
    if not is_finite:
        for i in range(len(value)):
            key[i], value[i] = _NAN, 0
    for line, pair in enumerate(key.view(np.int32)):
        head[line * LANES + slot] = pair
    for first in range(0, len(value), LANES):
        start = (len(key) + first) * _PAIRS
        lines = head[start + slot // 2 * LANES : start + _PAIRS * LANES]
        halves = lines.view(np.uint16)[slot % 2 :]
        for i, x in enumerate(value[first : first + LANES]):
            halves[2 * i] = x
        if is_last:  # A tile weighs the rest of the block by zero, which would not hide NaN.
            for i in range(0 if slot % 2 else LANES):
                halves[2 * i + 1] = 0
            for i in range(LANES, len(lines), LANES):
                v.store(lines, i, v.splat(0))


@spliced
def attend(
    heads: Floats,
    item: AttentionItem,
    pool: Words,
    blocks: Words,
    own: AttentionScratch,
    member: int,
) -> None:
    """Replace the item's queries, in a row of *heads* for each token, by what they attend to."""
    queries, scores, weights = own.queries[member], own.scores[member], own.weights[member]
    sums, totals, tops = own.sums[member], own.totals[member], own.tops[member]
    starts, size = own.starts[member], item.head_dim
    num_queries, end = len(heads) * item.num_heads, item.position + len(heads)
    scale = v.splat(v.LOG2_E * item.scale)
    for query in range(num_queries):
        token, head = divmod(query, item.num_heads)
        for i in range(0, size, LANES):
            scaled = v.load(heads, (token, (item.first_head + head) * size + i)) * scale
            v.store(queries, (i // GROUP, query, i % GROUP), scaled)
            v.store(sums, (query, i), v.splat(0))
        v.store(totals, (query, 0), v.splat(0))
        tops[query] = -1e30  # Finite, since a query may see nothing of a chunk.
        if len(item.sinks):  # A sink is a first position, whose weight starts as 1.
            tops[query] = item.sinks[item.first_head + head] * v.LOG2_E
            totals[query, 0] = 1

    num_tiles = (num_queries + tiles.TALLEST - 1) // tiles.TALLEST
    for chunk in range(max(0, item.position + 1 - item.window) // CHUNK * CHUNK, end, CHUNK):
        for i in range(len(starts)):
            block = blocks[min(chunk // BLOCK_TOKENS + i, (end - 1) // BLOCK_TOKENS)]
            starts[i] = block * item.block_words + item.offset
        for tile in range(num_tiles):
            first, rows = share(0, num_queries, tile, num_tiles)
            last = item.position + (first + rows - 1) // item.num_heads - chunk
            num_blocks = min(last, CHUNK - 1) // BLOCK_TOKENS + 1
            _score(rows, queries, pool, starts, scores, (first, num_blocks, size))
            for row in range(rows):
                query, seen = first + row, scores[row, : max(0, num_blocks) * BLOCK_TOKENS]
                reach = item.position + query // item.num_heads + 1 - chunk
                for i in range(min(reach - item.window, len(seen))):
                    seen[i] = -np.inf
                for i in range(max(0, reach), len(seen)):
                    seen[i] = -np.inf
                summed = sums[query, :size]
                tops[query] = _weigh(seen, weights, row, tops[query], totals[query], summed)
            _gather(rows, weights, pool, starts, sums, (first, num_blocks, size))

    for query in range(num_queries):
        token, head = divmod(query, item.num_heads)
        result, source = heads[token][(item.first_head + head) * size :], sums[query]
        inverse = np.float32(1) / v.lane_sum(v.load(totals, (query, 0)))
        for i in range(size):
            result[i] = source[i] * inverse


@inline
def _weigh(scores: Floats, weights: Any, row: int, top: float, total: Floats, sums: Floats) -> Any:
    """Take a chunk into one query's running softmax, and return its new highest score."""
    tops = v.splat(top)
    for i in range(0, len(scores), LANES):
        tops = v.maximum(tops, v.load(scores, i))
    new_top = v.lane_max(tops)
    decay = v.exp2(v.splat(top - new_top))
    lanes = v.load(total, 0) * decay
    for i in range(0, len(scores), LANES):
        weight = v.exp2(v.load(scores, i) - v.splat(new_top))
        v.store(weights, (i // GROUP, row, i % GROUP), weight)
        lanes += weight
    v.store(total, 0, lanes)
    for i in range(0, len(sums), LANES):
        v.store(sums, i, v.load(sums, i) * decay)
    return new_top


@tiles.for_any_rows(tiles.TALLEST)
def _score(zeros: Any, queries: Any, pool: Words, starts: Any, scores: Floats, shape: Any) -> None:
    first, num_blocks, head_dim = shape
    for block in range(0, num_blocks, tiles.num_panels(zeros)):
        total, a, b = zeros, starts[block], starts[block + 1]
        next_a, next_b = starts[block + 2], starts[block + 3]
        for group in range((head_dim + GROUP - 1) // GROUP):
            for i in range(0, min(GROUP, head_dim - group * GROUP), 2):
                line, place = (group * GROUP + i) * _PAIRS, (group, first, i)
                tiles.prefetch(pool, (next_a + line, next_b + line), total)
                total = tiles.multiply_add(pool, (a + line, b + line), queries, place, total)
        tiles.store_tile(scores, (0, block * BLOCK_TOKENS), total)


@tiles.for_any_rows(tiles.TALLEST)
def _gather(zeros: Any, weights: Any, pool: Words, starts: Any, sums: Floats, shape: Any) -> None:
    first, num_blocks, head_dim = shape
    for dimension in range(0, head_dim, tiles.num_panels(zeros) * LANES):
        total, offset = tiles.load_tile(sums, (first, dimension), zeros), head_dim + dimension
        for block in range(num_blocks):
            here, coming = starts[block], starts[block + 2]
            group, position = divmod(block * BLOCK_TOKENS, GROUP)
            for pair in range(_PAIRS):
                a = offset * _PAIRS + pair * LANES
                b, place = a + _PAIRS * LANES, (group, 0, position + 2 * pair)
                tiles.prefetch(pool, (coming + a, coming + b), total)
                total = tiles.multiply_add(pool, (here + a, here + b), weights, place, total)
        tiles.store_tile(sums, (first, dimension), total)

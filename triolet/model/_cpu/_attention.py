"""Paged attention, on the same tiles as the matrix products.

A block holds, for each layer and KV head, its keys and then its values, in bfloat16. Both are laid
out as panels (see `_products`). The keys are one panel, whose outputs are the block's 16 positions.
The values are a panel for every 16 dimensions, whose inputs are the positions.

A query meets its context in chunks that start at fixed positions, always as read back from the
pool. So its result is the same in prefill and in decode, and whatever shares its tile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model import _vector as v
from triolet.model._cpu._products import STRIP, Floats, Words, share
from triolet.model._jit import kernel
from triolet.model._vector import GROUP, LANES

assert BLOCK_TOKENS == LANES

CHUNK = 256  # Positions between two updates of the running softmax.
ITEM_QUERIES = 48  # How many queries share a chunk while it is in the cache.
_PAIRS = BLOCK_TOKENS // 2  # Lines in a panel of values.


class Scratch(NamedTuple):
    """What attention needs for itself. Each array's first axis is the member of the team."""

    queries: NDArray[Any]  # Encoded as a tile's inputs.
    scores: Floats  # [tile rows, CHUNK]
    weights: NDArray[Any]  # The scores' exponentials, encoded likewise.
    sums: Floats  # [queries, padded head_dim]: of values times weights.
    totals: Floats  # [queries, LANES]: of weights.
    tops: Floats  # [queries]: the highest score so far.
    starts: NDArray[np.int64]  # Where the keys of the chunk's blocks are in the pool.


def head_words(head_dim: int) -> int:
    """The size of one KV head's keys and values, in one layer of a block."""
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
def store(head: NDArray[np.uint16], slot: int, key: Floats, value: Floats, is_last: bool) -> None:
    """Write one position of one head, in one layer of a block."""
    keys, values = head[2 * slot :], head[len(key) * BLOCK_TOKENS :]
    for pair in range(len(key) // 2):
        keys[pair * 2 * LANES] = v.to_bfloat16(key[2 * pair])
        keys[pair * 2 * LANES + 1] = v.to_bfloat16(key[2 * pair + 1])
    # A tile gives the rest of the block a weight of zero, which would not hide NaN.
    for position in range(slot, BLOCK_TOKENS if is_last else slot + 1):
        for first in range(0, len(value), LANES):
            line = values[first * BLOCK_TOKENS + position // 2 * 2 * LANES + position % 2 :]
            for i, x in enumerate(value[first : first + LANES]):
                line[2 * i] = v.to_bfloat16(x) if position == slot else 0


@kernel
def attend(
    heads: Floats,
    shape: tuple[int, int, int],
    position: int,
    pool: Words,
    blocks: Words,
    place: tuple[int, int],
    scratch: Scratch,
    member: int,
) -> None:
    """Replace the queries of consecutive tokens by what they attend to.

    Args:
        heads: A row of heads for each token.
        shape: Where the heads that share one KV head start in a row, their number and their size.
        position: That of the first token.
        place: Where that KV head is in a block, and the size of a block, in words.
    """
    num_tokens, (column, group, head_dim) = len(heads), shape
    queries, scores = scratch.queries[member], scratch.scores[member]
    weights, sums = scratch.weights[member], scratch.sums[member]
    totals, tops, starts = scratch.totals[member], scratch.tops[member], scratch.starts[member]
    num_queries, end = num_tokens * group, position + num_tokens
    for query in range(num_queries):
        source = heads[query // group][column + query % group * head_dim :]
        for i in range(0, head_dim, LANES):
            v.store(
                queries,
                (i // GROUP, query, i % GROUP),
                v.load(source, i) * v.splat(v.LOG2_E / head_dim**0.5),
            )
            v.store(sums, (query, i), v.splat(0))
        v.store(totals, (query, 0), v.splat(0))
        tops[query] = -np.inf

    num_tiles = (num_queries + v.TALLEST - 1) // v.TALLEST
    for chunk in range(0, end, CHUNK):
        for i in range(len(starts)):
            block = blocks[min(chunk // BLOCK_TOKENS + i, (end - 1) // BLOCK_TOKENS)]
            starts[i] = place[0] + block * place[1]
        for tile in range(num_tiles):
            first, rows = share(0, num_queries, tile, num_tiles)
            reach = min(position + (first + rows - 1) // group + 1 - chunk, CHUNK)
            num_blocks = (reach + BLOCK_TOKENS - 1) // BLOCK_TOKENS
            job = first, num_blocks, head_dim
            _score(rows, queries, pool, starts, scores, job)
            for row in range(rows):
                query = first + row
                for i in range(max(0, position + query // group + 1 - chunk), num_blocks * LANES):
                    scores[row, i] = -np.inf
                top = v.splat(tops[query])
                for i in range(0, num_blocks * LANES, LANES):
                    top = v.maximum(top, v.load(scores, (row, i)))
                before, tops[query] = tops[query], v.lane_max(top)
                decay = v.exp2(v.splat(before - tops[query]))
                top, total = v.splat(tops[query]), v.load(totals, (query, 0)) * decay
                for i in range(0, num_blocks * LANES, LANES):
                    weight = v.exp2(v.load(scores, (row, i)) - top)
                    v.store(weights, (i // GROUP, row, i % GROUP), weight)
                    total += weight
                v.store(totals, (query, 0), total)
                for i in range(0, head_dim, LANES):
                    v.store(sums, (query, i), v.load(sums, (query, i)) * decay)
            _gather(rows, weights, pool, starts, sums, job)

    for query in range(num_queries):
        scale = np.float32(1) / v.lane_sum(v.load(totals, (query, 0)))
        result, source = heads[query // group][column + query % group * head_dim :], sums[query]
        for i in range(head_dim):
            result[i] = source[i] * scale


@v.for_any_rows(v.TALLEST)
def _score(zeros: Any, queries: Any, pool: Words, starts: Any, scores: Floats, job: Any) -> None:
    first, num_blocks, head_dim = job
    step = v.num_panels(zeros)
    for block in range(0, num_blocks, step):
        total = zeros
        a, b, next_a, next_b = (
            starts[block],
            starts[block + 1],
            starts[block + 2],
            starts[block + 3],
        )
        for group in range((head_dim + GROUP - 1) // GROUP):
            for i in range(0, min(GROUP, head_dim - group * GROUP), 2):
                line = (group * GROUP + i) * _PAIRS
                v.prefetch(pool, (next_a + line, next_b + line), total)
                total = v.multiply_add(
                    pool, (a + line, b + line), queries, (group, first, i), total
                )
        v.store_tile(scores, (0, block * BLOCK_TOKENS), total)


@v.for_any_rows(v.TALLEST)
def _gather(zeros: Any, weights: Any, pool: Words, starts: Any, sums: Floats, job: Any) -> None:
    first, num_blocks, head_dim = job
    for dimension in range(0, head_dim, v.num_panels(zeros) * LANES):
        total = v.load_tile(sums, (first, dimension), zeros)
        for block in range(num_blocks):
            panel = starts[block] + (head_dim + dimension) * _PAIRS
            coming = starts[block + 2] + (head_dim + dimension) * _PAIRS
            group, position = divmod(block * BLOCK_TOKENS, GROUP)
            for pair in range(_PAIRS):
                line, other = pair * LANES, (_PAIRS + pair) * LANES
                v.prefetch(pool, (coming + line, coming + other), total)
                place = group, 0, position + 2 * pair
                total = v.multiply_add(pool, (panel + line, panel + other), weights, place, total)
        v.store_tile(sums, (first, dimension), total)

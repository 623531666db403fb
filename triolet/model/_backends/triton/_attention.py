"""Attention over scattered blocks, for prefill chunks and decode rows alike.

A program takes one tile and one KV head. The tile's tokens, times the query heads that share that
KV head, are the rows of its products, so keys and values are read once for them all. Where that
makes too few programs to fill the device, each context is split among several, and merged after.
A layer whose groups or heads are larger than those of the others takes each tile in several pieces.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.triton._batch import TILE_FIELDS, Batch
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Attention

_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30
_KEY_TILE_BYTES = 16 << 10  # A few of these are in shared memory at a time.
_MAX_SUMS = 64 * 256  # A program's results stay in registers, and more than this would not fit.
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    """Says how one kind of step is cut into programs."""

    rows: int  # How many a program's matrix products have, if its registers allow.
    tokens: int  # The most that a tile of the batch has.
    programs: int  # About how many keep the device busy.


def make_tiling(model: Architecture, rows: int, programs: int) -> Tiling:
    """Make tiles as large as the layer that takes the most tokens at once can use."""
    counts = (_count_rows(each, rows) // each.group_size for each in model.sublayers_of(Attention))
    return Tiling(rows, max(counts), programs)


def attend(
    attention: Attention,
    batch: Batch[Tensor],
    queries: Tensor,  # [tokens, heads, head_dim]
    kv: Tensor,  # One layer's: [blocks, keys or values, positions, KV heads, head_dim]
    sinks: Tensor | None,
    tiling: Tiling,
) -> Tensor:
    """Return ``[tokens, heads * head_dim]``. A token that is in no tile gets anything."""
    num_tokens, num_heads, head_dim = queries.shape
    num_tiles, group = len(batch.tiles) // TILE_FIELDS, attention.group_size
    num_splits = max(1, min(_MAX_SPLITS, tiling.programs // (num_tiles * attention.num_kv_heads)))
    rows, dims = _count_rows(attention, tiling.rows), _count_dims(attention)
    num_pieces = triton.cdiv(tiling.tokens, rows // group)
    parts = queries.new_empty(num_tokens, num_heads, num_splits, head_dim)
    log_totals = queries.new_empty(num_tokens, num_heads, num_splits, dtype=torch.float32)
    _attend[(num_tiles * num_pieces, attention.num_kv_heads, num_splits)](
        *(queries, kv, sinks, batch.tiles, batch.tables, parts, log_totals),
        *(attention.scale * math.log2(math.e), attention.window or _NO_WINDOW),
        KV_HEADS=attention.num_kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        BLOCK_TOKENS=BLOCK_TOKENS,
        BLOCK_STRIDE=kv.stride(0),
        TILE_FIELDS=TILE_FIELDS,
        PIECES=num_pieces,
        ROWS=rows,
        KEYS=max(16, min(64, _KEY_TILE_BYTES // (dims * kv.element_size()))),
        DIMS=dims,
        num_warps=4 if dims <= 128 else 8,
        num_stages=2,
    )
    if num_splits == 1:
        return parts.view(num_tokens, -1)
    merged = queries.new_empty(num_tokens, num_heads * head_dim)
    _merge[(num_tokens * num_heads,)](
        *(parts, log_totals, merged, num_splits),
        HEAD_DIM=head_dim,
        SPLITS=_MAX_SPLITS,
        DIMS=dims,
        num_warps=4 if dims <= 256 else 8,
    )
    return merged


def _count_dims(attention: Attention) -> int:
    return max(16, int(triton.next_power_of_2(attention.head_dim)))


def _count_rows(attention: Attention, wanted: int) -> int:
    """A program has at least one token's group of heads, and tensor cores need 16 rows."""
    least = max(16, int(triton.next_power_of_2(attention.group_size)))
    return max(least, min(wanted, _MAX_SUMS // _count_dims(attention)))


@triton.jit
def _attend(
    queries,
    kv,
    sinks,
    tiles,
    tables,
    parts,
    log_totals,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
):
    tile, kv_head = tiles + tl.program_id(0) // PIECES * TILE_FIELDS, tl.program_id(1)
    split, num_splits = tl.program_id(2), tl.num_programs(2)
    skipped = tl.program_id(0) % PIECES * (ROWS // GROUP)  # The tokens of the earlier pieces.
    num_tokens = tl.minimum(tl.load(tile + 1) - skipped, ROWS // GROUP)
    if num_tokens <= 0:
        return
    first_row, start = tl.load(tile) + skipped, tl.load(tile + 2) + skipped
    table = tables + tl.load(tile + 3)

    tokens, members = tl.arange(0, ROWS) // GROUP, tl.arange(0, ROWS) % GROUP
    heads = ((first_row + tokens) * KV_HEADS + kv_head) * GROUP + members
    dims = tl.arange(0, DIMS)[None, :]
    is_query = (tokens < num_tokens)[:, None] & (dims < HEAD_DIM)
    q = tl.load(queries + heads[:, None] * HEAD_DIM + dims, is_query, other=0.0)

    oldest, end = tl.maximum(start - window + 1, 0), start + num_tokens
    share = tl.cdiv(end - oldest, num_splits * KEYS) * KEYS
    first = oldest + split * share
    last = tl.minimum(first + share, end)

    top = tl.full([ROWS], -1e30, tl.float32)  # Finite, since a row may see none of these keys.
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # The first split starts out as if it had seen the sink.
        top = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + members) * _LOG2_E, top)
        total = tl.where(split == 0, 1.0, total)
    attended = tl.zeros([ROWS, DIMS], tl.float32)
    for base in range(first, last, KEYS):
        positions = base + tl.arange(0, KEYS)
        blocks = tl.load(table + positions // BLOCK_TOKENS, positions < last, other=0)
        places = (positions % BLOCK_TOKENS * KV_HEADS + kv_head) * HEAD_DIM
        keys = kv + (blocks.to(tl.int64) * BLOCK_STRIDE + places)[:, None] + dims
        # Later slots are not read at all, because a weight of 0 would not hide their NaN.
        is_key = (positions < last)[:, None] & (dims < HEAD_DIM)
        k = tl.load(keys, is_key, other=0.0)
        v = tl.load(keys + BLOCK_TOKENS * KV_HEADS * HEAD_DIM, is_key, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        ages = (start + tokens)[:, None] - positions[None, :]
        scores = tl.where((ages >= 0) & (ages < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        attended = tl.dot(weights.to(v.dtype), v, attended * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    places = heads * num_splits + split
    tl.store(parts + places[:, None] * HEAD_DIM + dims, attended / total[:, None], is_query)
    tl.store(log_totals + places, top + tl.log2(total), tokens < num_tokens)


@triton.jit(do_not_specialize=["num_splits"])  # So that no step has to wait for the compiler.
def _merge(
    parts,
    log_totals,
    merged,
    num_splits,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
):
    head, splits, dims = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    places = head * num_splits + splits
    logs = tl.load(log_totals + places, splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    x = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], inside, other=0.0)
    x = tl.sum(x.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    tl.store(merged + head * HEAD_DIM + dims, x, dims < HEAD_DIM)

"""The kernels that work a row at a time: norms, the activation, and RoPE with the KV write."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.triton._batch import Batch
from triolet.model._spec._layers import Attention

_GATE_TILE = 1024


class LoadedNorm(NamedTuple):
    """A norm as the kernels take it. One with no weight leaves its input alone."""

    weight: Tensor | None = None
    epsilon: float = 0.0


def add_and_norm(
    x: Tensor, update: Tensor | None, update_norm: LoadedNorm, norm: LoadedNorm
) -> tuple[Tensor, Tensor]:
    """Add *update*, through its own norm. Return the sum, and the sum normed."""
    sums, normed = torch.empty_like(x), torch.empty_like(x)
    tile = triton.next_power_of_2(x.shape[1])
    _add_and_norm[(len(x),)](
        *(x, update, *update_norm, *norm, sums, normed),
        SIZE=x.shape[1],
        TILE=tile,
        num_warps=min(16, max(4, tile // 256)),
    )
    return sums, normed


def activate(gate_up: Tensor, activation: str) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty(rows, size)
    _activate[(rows, triton.cdiv(size, _GATE_TILE))](
        gate_up, gated, IS_GELU=activation == "gelu", SIZE=size, TILE=_GATE_TILE
    )
    return gated


def rotate_and_store(
    attention: Attention,
    batch: Batch[Tensor],
    qkv: Tensor,
    kv: Tensor,  # One layer's: [blocks, keys or values, positions, KV heads, head_dim]
    frequencies: Tensor | None,
    query_norm: LoadedNorm,
    key_norm: LoadedNorm,
) -> Tensor:
    """Norm and turn queries and keys, put keys and values in *kv*, and return the queries."""
    queries = qkv.new_empty(len(qkv), attention.num_heads, attention.head_dim)
    group = attention.group_size
    _rotate_and_store[(len(qkv), attention.num_kv_heads)](
        *(qkv, queries, kv, batch.positions, batch.slots),
        *(frequencies, attention.rope.scale, *query_norm, *key_norm),
        PAIRS=0 if frequencies is None else len(frequencies),
        KV_HEADS=attention.num_kv_heads,
        GROUP=group,
        HEAD_DIM=attention.head_dim,
        BLOCK_TOKENS=BLOCK_TOKENS,
        BLOCK_STRIDE=kv.stride(0),
        HEADS=triton.next_power_of_2(group + 1),
        DIMS=triton.next_power_of_2(attention.head_dim),
    )
    return queries


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _add_and_norm(
    x,
    update,
    update_weight,
    update_epsilon,
    weight,
    epsilon,
    sums,
    normed,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    columns = tl.arange(0, TILE)
    places, inside = tl.program_id(0) * SIZE + columns, columns < SIZE
    total = _load(x + places, inside)
    if update is not None:
        change = _load(update + places, inside)
        if update_weight is not None:
            change *= tl.rsqrt(tl.sum(change * change) / SIZE + update_epsilon)
            change *= _load(update_weight + columns, inside)
        total += change
    tl.store(sums + places, total, inside)
    total *= tl.rsqrt(tl.sum(total * total) / SIZE + epsilon)
    tl.store(normed + places, total * _load(weight + columns, inside), inside)


@triton.jit
def _activate(gate_up, gated, IS_GELU: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = _load(gate_up + 2 * row * SIZE + columns, columns < SIZE)
    up = _load(gate_up + (2 * row + 1) * SIZE + columns, columns < SIZE)
    z = gate
    if IS_GELU:  # (1 + tanh(z / 2)) / 2 is the sigmoid of z.
        z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(gated + row * SIZE + columns, gate / (1 + tl.exp(-z)) * up, columns < SIZE)


@triton.jit
def _rotate_and_store(
    qkv,
    queries,
    kv,
    positions,
    slots,
    frequencies,
    rope_scale,
    query_weight,
    query_epsilon,
    key_weight,
    key_epsilon,
    PAIRS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
):
    """A program has one row's share of a KV head: GROUP query heads, and after them the key."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    members, dims = tl.broadcast(tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :])
    is_query, is_key = (members < GROUP) & (dims < HEAD_DIM), (members == GROUP) & (dims < HEAD_DIM)
    heads = tl.where(members < GROUP, kv_head * GROUP + members, KV_HEADS * GROUP + kv_head)
    starts = qkv + (row * KV_HEADS * (GROUP + 2) + heads) * HEAD_DIM
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    x = _load(starts + dims, is_query | is_key)
    partner = _load(starts + partners, is_query | is_key)

    if query_weight is not None:
        epsilon = tl.where(tl.arange(0, HEADS) < GROUP, query_epsilon, key_epsilon)
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + epsilon)[:, None]
        x *= scale * (_load(query_weight + dims, is_query) + _load(key_weight + dims, is_key))
        partner *= scale
        partner *= _load(query_weight + partners, is_query) + _load(key_weight + partners, is_key)
    if frequencies is not None:
        angles = tl.load(positions + row) * tl.load(frequencies + dims % PAIRS)
        turned = x * tl.cos(angles) + tl.where(dims < PAIRS, -partner, partner) * tl.sin(angles)
        x = tl.where(dims < 2 * PAIRS, turned * rope_scale, x)

    tl.store(queries + (row * KV_HEADS * GROUP + heads) * HEAD_DIM + dims, x, is_query)
    slot = tl.load(slots + row)
    block = kv + (slot // BLOCK_TOKENS).to(tl.int64) * BLOCK_STRIDE
    key = block + (slot % BLOCK_TOKENS * KV_HEADS + kv_head) * HEAD_DIM + dims
    value = _load(starts + KV_HEADS * HEAD_DIM + dims, is_key)
    # Earlier positions weigh a value by zero, which would not hide NaN or infinity. So such a
    # value is stored as zeros under a key of NaN, which only later positions see.
    is_spoiled = tl.sum(tl.where(tl.abs(value) < float("inf"), 0, 1)) > 0
    tl.store(key, tl.where(is_spoiled, float("nan"), x), is_key)
    tl.store(key + BLOCK_TOKENS * KV_HEADS * HEAD_DIM, tl.where(is_spoiled, 0.0, value), is_key)

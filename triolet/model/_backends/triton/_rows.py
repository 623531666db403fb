"""The kernels that work a row at a time: norms, the activation, and RoPE with the KV write."""

from __future__ import annotations

from typing import NamedTuple, assert_never

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.torch._weights import Weights
from triolet.model._backends.triton._batch import Batch
from triolet.model._spec._layers import NUM_AXES, Activation, Attention, ClampedSwish
from triolet.model._spec._weights import RmsNorm

_GATE_TILE = 1024


class LoadedNorm(NamedTuple):
    """A norm as the kernels take it. One with no weight leaves its input alone."""

    weight: Tensor | None = None
    epsilon: float = 0.0


class Update(NamedTuple):
    """Turns the stream into ``(stream + norm(values) * scale) * stream_scale``."""

    values: Tensor | None = None
    norm: LoadedNorm = LoadedNorm()
    scale: float = 1
    stream_scale: Tensor | None = None


def load_norm(weights: Weights, norm: RmsNorm | None) -> LoadedNorm:
    return LoadedNorm(weights[norm], norm.epsilon) if norm else LoadedNorm()


def whole_row_options(size: int) -> dict[str, int]:
    """Return the options of a kernel in which one program has a whole row of this size."""
    tile = triton.next_power_of_2(size)
    return {"SIZE": size, "TILE": tile, "num_warps": min(16, max(4, tile // 256))}


def activation_options(activation: Activation) -> dict[str, float | None]:
    """Return the options of a kernel that calls `apply_gate`."""
    match activation:
        case "silu" | "gelu":
            return {"IS_GELU": activation == "gelu", "SLOPE": None, "LIMIT": None}
        case ClampedSwish(slope=slope, limit=limit):
            return {"IS_GELU": False, "SLOPE": float(slope), "LIMIT": float(limit)}
        case _:
            assert_never(activation)


def add_and_norm(x: Tensor, update: Update, norm: LoadedNorm) -> tuple[Tensor, Tensor]:
    """Return the stream *x* after the update, and the same normed."""
    sums, normed = torch.empty_like(x), torch.empty_like(x)
    _add_and_norm[(len(x),)](
        *(x, update.values, *update.norm, update.stream_scale, *norm, sums, normed),
        UPDATE_SCALE=update.scale,
        **whole_row_options(x.shape[1]),
    )
    return sums, normed


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Each of the two may be some of the columns of a wider tensor."""
    rows, size = gate.shape
    gated = gate.new_empty(rows, size)
    _activate[(rows, triton.cdiv(size, _GATE_TILE))](
        *(gate, up, gated),
        GATE_STRIDE=gate.stride(0),
        UP_STRIDE=up.stride(0),
        SIZE=size,
        TILE=_GATE_TILE,
        **activation_options(activation),
    )
    return gated


def rotate_and_store(
    weights: Weights,
    attention: Attention,
    batch: Batch[Tensor],
    qkv: Tensor,
    kv: Tensor,  # One layer's: [blocks, keys or values, positions, KV heads, head_dim]
) -> Tensor:
    """Norm and turn the heads, put any keys and values in *kv*, and return the queries."""
    queries = qkv.new_empty(len(qkv), attention.num_heads, attention.head_dim)
    rope, growth, has_keys = attention.rope, attention.query_growth, attention.keys_from is None
    heads = triton.next_power_of_2(attention.group_size + has_keys)
    dims = triton.next_power_of_2(attention.head_dim)
    _rotate_and_store[(len(qkv), attention.num_kv_heads)](
        *(qkv, queries, kv, batch.positions, batch.shifts, batch.slots),
        *(weights[rope] if rope.frequencies else None, weights.axes.get(rope), rope.scale),
        *load_norm(weights, attention.query_norm),
        *load_norm(weights, attention.key_norm),
        *load_norm(weights, attention.value_norm),
        GROWTH_RATE=growth and growth.rate,
        GROWTH_PERIOD=growth and growth.period,
        HAS_KEYS=has_keys,
        QUERY_SPACING=1 + attention.is_gated,
        WIDTH=attention.qkv.outputs,
        AXES=NUM_AXES,
        PAIRS=len(rope.frequencies),
        KV_HEADS=attention.num_kv_heads,
        GROUP=attention.group_size,
        HEAD_DIM=attention.head_dim,
        BLOCK_TOKENS=BLOCK_TOKENS,
        BLOCK_STRIDE=kv.stride(0),
        HEADS=heads,
        DIMS=dims,
        num_warps=min(16, max(4, heads * dims // 512)),
    )
    return queries


@triton.jit
def load_floats(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def apply_norm(row, weight, epsilon, columns, SIZE: tl.constexpr):
    """Take one row, padded with zeros, through a `LoadedNorm`."""
    if weight is not None:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + epsilon)
        row *= load_floats(weight + columns, columns < SIZE)
    return row


@triton.jit
def apply_gate(gate, up, IS_GELU: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    z = gate
    if IS_GELU:  # (1 + tanh(z / 2)) / 2 is the sigmoid of z.
        z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    if LIMIT is not None:  # On a GPU, tl.minimum would turn NaN into the limit.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        z = SLOPE * gate
    return gate / (1 + tl.exp(-z)) * up


@triton.jit
def _add_and_norm(
    x,
    update,
    update_weight,
    update_epsilon,
    stream_scale,
    weight,
    epsilon,
    sums,
    normed,
    UPDATE_SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    columns = tl.arange(0, TILE)
    places, inside = tl.program_id(0) * SIZE + columns, columns < SIZE
    total = load_floats(x + places, inside)
    if update is not None:
        change = load_floats(update + places, inside)
        change = apply_norm(change, update_weight, update_epsilon, columns, SIZE)
        if UPDATE_SCALE != 1:
            change *= UPDATE_SCALE
        total += change
    if stream_scale is not None:
        total *= tl.load(stream_scale)
    tl.store(sums + places, total, inside)
    tl.store(normed + places, apply_norm(total, weight, epsilon, columns, SIZE), inside)


@triton.jit
def _activate(
    gates,
    ups,
    gated,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    IS_GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = load_floats(gates + row * GATE_STRIDE + columns, columns < SIZE)
    up = load_floats(ups + row * UP_STRIDE + columns, columns < SIZE)
    result = apply_gate(gate, up, IS_GELU, SLOPE, LIMIT)
    tl.store(gated + row * SIZE + columns, result, columns < SIZE)


@triton.jit
def _norm_heads(x, partner, weight, epsilon, dims, partners, is_normed, HEAD_DIM: tl.constexpr):
    """Norm some of the heads in *x*, and the same heads in its rearranged copy."""
    scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + epsilon)[:, None]
    normed = x * (scale * load_floats(weight + dims, is_normed))
    normed_partner = partner * scale * load_floats(weight + partners, is_normed)
    return tl.where(is_normed, normed, x), tl.where(is_normed, normed_partner, partner)


@triton.jit
def _rotate_and_store(
    qkv,
    queries,
    kv,
    positions,
    shifts,
    slots,
    frequencies,
    axes,
    rope_scale,
    query_weight,
    query_epsilon,
    key_weight,
    key_epsilon,
    value_weight,
    value_epsilon,
    GROWTH_RATE: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    HAS_KEYS: tl.constexpr,
    QUERY_SPACING: tl.constexpr,  # In heads. It is 2 where a gate follows each query head.
    WIDTH: tl.constexpr,
    AXES: tl.constexpr,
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
    is_query = (members < GROUP) & (dims < HEAD_DIM)
    is_key = (members == GROUP) & (dims < HEAD_DIM) & HAS_KEYS
    query_heads, key_head = kv_head * GROUP + members, KV_HEADS * GROUP * QUERY_SPACING + kv_head
    heads = tl.where(members < GROUP, query_heads * QUERY_SPACING, key_head)
    starts = qkv + row * WIDTH + heads * HEAD_DIM
    partners = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    x = load_floats(starts + dims, is_query | is_key)
    partner = load_floats(starts + partners, is_query | is_key)

    if query_weight is not None:
        x, partner = _norm_heads(
            x, partner, query_weight, query_epsilon, dims, partners, is_query, HEAD_DIM
        )
    if key_weight is not None:
        x, partner = _norm_heads(
            x, partner, key_weight, key_epsilon, dims, partners, is_key, HEAD_DIM
        )
    position = tl.load(positions + row)
    if frequencies is not None:
        places = position
        if axes is not None:
            places = position + tl.load(shifts + row * AXES + tl.load(axes + dims % PAIRS))
        angles = places * tl.load(frequencies + dims % PAIRS)
        turned = x * tl.cos(angles) + tl.where(dims < PAIRS, -partner, partner) * tl.sin(angles)
        x = tl.where(dims < 2 * PAIRS, turned * rope_scale, x)
    if GROWTH_RATE is not None:
        x *= tl.where(is_query, 1 + GROWTH_RATE * tl.log(1.0 + position // GROWTH_PERIOD), 1.0)
    tl.store(queries + (row * KV_HEADS * GROUP + query_heads) * HEAD_DIM + dims, x, is_query)

    if HAS_KEYS:
        slot = tl.load(slots + row)
        block = kv + (slot // BLOCK_TOKENS).to(tl.int64) * BLOCK_STRIDE
        key = block + (slot % BLOCK_TOKENS * KV_HEADS + kv_head) * HEAD_DIM + dims
        value = load_floats(starts + KV_HEADS * HEAD_DIM + dims, is_key)  # Zeros in other rows.
        value = apply_norm(value, value_weight, value_epsilon, dims, HEAD_DIM)
        # Earlier positions weigh a value by zero, which would not hide NaN or infinity. So such a
        # value is stored as zeros under a key of NaN, which only later positions see.
        is_spoiled = tl.sum(tl.where(tl.abs(value) < float("inf"), 0, 1)) > 0
        tl.store(key, tl.where(is_spoiled, float("nan"), x), is_key)
        value = tl.where(is_spoiled, 0.0, value)
        tl.store(key + BLOCK_TOKENS * KV_HEADS * HEAD_DIM, value, is_key)

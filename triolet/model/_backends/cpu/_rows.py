"""The phases that work on one row at a time: norms, RoPE, the activation, and writing the pool."""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.cpu import _attention, _products
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu.formats._panels import Floats
from triolet.model._native import _vector as v
from triolet.model._native._jit import kernel, spliced
from triolet.model._native._memory import words_at
from triolet.model._native._vector import LANES


@kernel
def work_on_row(state: KernelState, phase: Any, slot: int) -> None:
    """Do one row's share of a phase. The last product's outputs for the row are in ``out``."""
    header, index = state.header[0], state.live[slot]
    row, hidden, out = state.rows[index], state.hidden[index], state.out[slot]
    if phase.op == Op.STORE:
        attention = state.attentions[phase.sublayer]
        _rotate(attention, state.norms, state.norm_weights, state.ropes, state.turns[index], out)
        return _store(header, attention, row, out, state.heads[index])
    size = header.hidden_size
    if phase.op == Op.EMBED:
        _embed(state, row, hidden, state.turns[index])
        _norm(state.norms[phase.norm], state.norm_weights, hidden, out)
    elif phase.op == Op.ADD_AND_NORM:
        if phase.update_norm != NOTHING:
            _norm(state.norms[phase.update_norm], state.norm_weights, out, out)
        for i in range(0, size, LANES):
            v.store(hidden, i, v.load(hidden, i) + v.load(out, i))
        _norm(state.norms[phase.norm], state.norm_weights, hidden, out)
        if phase.product == header.head:
            slot = row.draw  # Logits keep their places, whoever has left.
    elif phase.op == Op.ACTIVATE:
        size = state.mlps[phase.sublayer].size
        _activate(state.mlps[phase.sublayer], out)
    else:
        attention = state.attentions[phase.sublayer]
        out, size = state.heads[index], attention.num_heads * attention.head_dim
    return _products.encode(state, state.products[phase.product], slot, out, size)


@spliced
def _embed(state: KernelState, row: Any, hidden: Floats, turns: Floats) -> None:
    """Look up the row's token, and work out the angles of each RoPE at the row's position."""
    header = state.header[0]
    embedding = state.products[header.embedding]
    _products.unpack(state, embedding, row.token, hidden)
    for i in range(0, header.hidden_size, LANES):
        v.store(hidden, i, v.load(hidden, i) * v.splat(header.embedding_scale))
    for which, rope in enumerate(state.ropes):
        for i in range(rope.num_pairs):
            angle = np.float32(row.position) * state.frequencies[which, i]
            turns[which, i] = np.cos(angle) * rope.scale
            turns[which, i + rope.num_pairs] = np.sin(angle) * rope.scale


@kernel
def _norm(norm: Any, weights: Floats, x: Floats, out: Floats) -> None:
    squares = v.splat(0)
    for i in range(0, norm.size, LANES):
        squares = v.fma(v.load(x, i), v.load(x, i), squares)
    scale = v.splat(1 / np.sqrt(v.lane_sum(squares) / norm.size + norm.epsilon))
    for i in range(0, norm.size, LANES):
        v.store(out, i, v.load(x, i) * scale * v.load(weights, norm.start + i))


@spliced
def _activate(mlp: Any, gate_up: Floats) -> None:
    """Replace the gates by their activations times the values that follow them."""
    size = mlp.size
    linear, cubic = v.splat(mlp.gate_linear * v.LOG2_E), v.splat(mlp.gate_cubic * v.LOG2_E)
    for i in range(0, size, LANES):
        gate, up = v.load(gate_up, i), v.load(gate_up, size + i)
        power = v.splat(0) - v.maximum(v.splat(-126), gate * v.fma(gate * cubic, gate, linear))
        v.store(gate_up, i, gate * up / (v.splat(1) + v.exp2(power)))


@kernel
def _rotate(
    attention: Any, norms: Any, norm_weights: Floats, ropes: Any, turns: Floats, qkv: Floats
) -> None:
    """Norm a row's query and key heads, if the layer does that, and apply RoPE to them."""
    size, turned = attention.head_dim, 2 * ropes[attention.rope].num_pairs
    for number in range(attention.num_heads + attention.num_kv_heads):
        head = qkv[number * size : (number + 1) * size]
        which = attention.query_norm if number < attention.num_heads else attention.key_norm
        if which != NOTHING:
            weight, squares = norm_weights[norms[which].start :], 0.0
            for x in head:
                squares += x * x
            scale = np.float32(1 / np.sqrt(squares / size + norms[which].epsilon))
            for i in range(size):
                head[i] *= scale * weight[i]
        _attention.rotate(head[:turned], turns[attention.rope])


@kernel
def _store(header: Any, attention: Any, row: Any, qkv: Floats, heads: Floats) -> None:
    """Keep a row's queries, and put its keys and values in the pool."""
    size, num_kv_heads = attention.head_dim, attention.num_kv_heads
    for i in range(0, attention.num_heads * size, LANES):
        v.store(heads, i, v.load(qkv, i))
    floats = qkv[attention.num_heads * size :]
    halves = floats.view(np.uint16)
    for i in range(0, 2 * num_kv_heads * size, LANES):
        v.store(halves, i, v.load(floats, i))
    number, place = divmod(row.position, BLOCK_TOKENS)
    block = words_at(header.blocks, header.blocks_length)[row.first_block + number]
    pool = words_at(header.pool, header.num_blocks * header.block_words)
    for head in range(num_kv_heads):
        start = block * header.block_words + attention.offset + head * attention.head_words
        key, value = halves[head * size :], halves[(num_kv_heads + head) * size :]
        _attention.store(pool[start:], place, key[:size], value[:size], row.is_last)

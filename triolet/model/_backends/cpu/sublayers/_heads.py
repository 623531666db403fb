"""What attention does to one row's heads before and after they attend."""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.cpu._state import KernelState
from triolet.model._backends.cpu.formats._panels import Floats, copy
from triolet.model._backends.cpu.sublayers import _attention
from triolet.model._backends.cpu.sublayers._elementwise import norm_piece
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._memory import words_at
from triolet.model._native._vector import LANES


@spliced
def prepare(state: KernelState, attention: Any, index: int, qkv: Floats) -> None:
    """Norm and turn a row's heads. Keep its queries, and put its keys and values in the pool."""
    row, heads, size = state.rows[index], state.heads[index], attention.head_dim
    if attention.is_gated:
        _set_gates_aside(attention, qkv, heads[_first_gate(attention) :])
    turned, num_turned = 2 * state.ropes[attention.rope].num_pairs, attention.num_heads
    num_turned += attention.num_stored_heads
    for number in range(num_turned + attention.num_stored_heads):
        which = attention.query_norm if number < attention.num_heads else attention.key_norm
        head = qkv[number * size :]
        norm_piece(
            state.norms, which if number < num_turned else attention.value_norm, state.vectors, head
        )
        if number < num_turned:
            _attention.rotate(head[:turned], state.turns[index, attention.rope])
    growth = 1.0
    if attention.growth_rate:
        growth += attention.growth_rate * np.log(1.0 + row.position // attention.growth_period)
    for i in range(0, attention.num_heads * size, LANES):
        v.store(heads, i, v.load(qkv, i) * v.splat(growth))
    _store(state.header[0], attention, row, qkv[attention.num_heads * size :])


@spliced
def apply_gates(attention: Any, heads: Floats) -> None:
    gates = heads[_first_gate(attention) :]
    for i in range(0, attention.num_heads * attention.head_dim, LANES):
        v.store(heads, i, v.load(heads, i) * v.sigmoid(v.load(gates, i)))


@inline
def _first_gate(attention: Any) -> int:
    return int(attention.num_heads * attention.head_dim + LANES)


@kernel
def _set_gates_aside(attention: Any, qkv: Floats, gates: Floats) -> None:
    """Take out the gate that follows each query head, and close the gaps."""
    size, num_heads = attention.head_dim, attention.num_heads
    for head in range(num_heads + 2 * attention.num_stored_heads):
        if head < num_heads:
            copy(qkv[(2 * head + 1) * size :], gates[head * size :], size)
        copy(qkv[(head + min(head, num_heads)) * size :], qkv[head * size :], size)


@kernel
def _store(header: Any, attention: Any, row: Any, floats: Floats) -> None:
    size, num_heads, halves = attention.head_dim, attention.num_stored_heads, floats.view(np.uint16)
    for i in range(0, 2 * num_heads * size, LANES):
        v.store(halves, i, v.load(floats, i))
    number, place = divmod(row.position, BLOCK_TOKENS)
    block = words_at(header.blocks, header.blocks_length)[row.first_block + number]
    pool = words_at(header.pool, header.num_blocks * header.block_words)
    for head in range(num_heads):
        start = block * header.block_words + attention.offset + head * attention.head_words
        key, value = halves[head * size :], halves[(num_heads + head) * size :]
        _attention.store(pool[start:], place, key[:size], value[:size], row.is_last)

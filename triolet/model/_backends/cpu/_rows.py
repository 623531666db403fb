"""The phases that work on one row at a time, and end by making it an input of the next product."""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet.model._backends.cpu import _products
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu.formats._panels import Floats, copy
from triolet.model._backends.cpu.sublayers import _heads
from triolet.model._backends.cpu.sublayers._elementwise import activate, norm_piece, norm_row
from triolet.model._native import _vector as v
from triolet.model._native._jit import kernel, spliced
from triolet.model._native._memory import floats_at
from triolet.model._native._vector import LANES


@kernel
def work_on_row(state: KernelState, phase: Any, slot: int) -> None:
    """Do one row's share of a phase. The last product's outputs for the row are in ``out``."""
    index = state.live[slot]
    row, hidden, out = state.rows[index], state.hidden[index], state.out[slot]
    if phase.op == Op.STORE:
        _heads.prepare(state, state.attentions[phase.sublayer], index, out)
        return
    if phase.op == Op.ACTIVATE:
        mlp = state.mlps[phase.sublayer]
        if mlp.embedding != NOTHING:
            copy(state.layer_embeddings[index, mlp.embedding :], out[mlp.size :], mlp.size)
        activate(mlp, out)
    elif phase.op == Op.ENCODE:
        out = state.heads[index]
        if phase.sublayer != NOTHING:
            _heads.apply_gates(state.attentions[phase.sublayer], out)
    else:
        if phase.op == Op.EMBED:
            _embed(state, row, hidden, state.turns[index])
        elif phase.op == Op.ADD_AND_NORM:
            _add(state, phase, hidden, out)
        if phase.norm == NOTHING:
            copy(hidden, out, phase.size)
        else:
            norm_row(state.norms[phase.norm], state.vectors, hidden, out)
        if phase.product == state.header[0].head:
            slot = row.draw  # Logits keep their places, whoever has left.
    product = state.products[phase.product]
    _products.encode(state.matrices, product, state.inputs, slot, out, phase.size)


@spliced
def _embed(state: KernelState, row: Any, hidden: Floats, turns: Floats) -> None:
    """Take the row's embedding, and work out the angles of each RoPE at the row's position."""
    header = state.header[0]
    embedding = state.products[header.embedding]
    _products.unpack(state, embedding, row.token, hidden)
    for i in range(0, header.hidden_size, LANES):
        v.store(hidden, i, v.load(hidden, i) * v.splat(header.embedding_scale))
    if row.embedding:
        copy(floats_at(row.embedding, header.hidden_size), hidden, header.hidden_size)
    shifts = row.time, row.top, row.left
    for which, rope in enumerate(state.ropes):
        for i in range(rope.num_pairs):
            axis = state.axes[which, i]
            position = row.position + (0 if axis == NOTHING else shifts[axis])
            angle = np.float32(position) * state.frequencies[which, i]
            turns[which, i] = np.cos(angle) * rope.scale
            turns[which, i + rope.num_pairs] = np.sin(angle) * rope.scale


@spliced
def _add(state: KernelState, phase: Any, hidden: Floats, update: Floats) -> None:
    if phase.update_norm != NOTHING:
        norm_row(state.norms[phase.update_norm], state.vectors, update, update)
    update_scale, stream_scale = v.splat(state.header[0].update_scale), v.splat(1)
    if phase.stream_scale != NOTHING:
        stream_scale = v.splat(state.vectors[phase.stream_scale])
    for i in range(0, phase.size, LANES):
        v.store(hidden, i, (v.load(hidden, i) + v.load(update, i) * update_scale) * stream_scale)


def embed_layers(state: KernelState, _: int, phase: Any, slot: int) -> None:
    """Add each layer's piece of the projection, normed, to the token's row of the phase's table."""
    index, projected = state.live[slot], state.out[slot]
    embeddings = state.layer_embeddings[index]
    _products.unpack(state, state.products[phase.product], state.rows[index].token, embeddings)
    for start in range(0, phase.size, state.norms[phase.norm].size):
        norm_piece(state.norms, phase.norm, state.vectors, projected[start:])
    for i in range(0, phase.size, LANES):
        v.store(
            embeddings, i, v.fma(v.load(embeddings, i), v.splat(phase.scale), v.load(projected, i))
        )

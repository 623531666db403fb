"""Norms and activations, which several kinds of sublayer apply to one row."""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet.model._backends.cpu._state import NOTHING
from triolet.model._backends.cpu.formats._panels import Floats
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, kernel
from triolet.model._native._vector import LANES


@kernel
def norm_row(norm: Any, vectors: Floats, x: Floats, out: Floats) -> None:
    """Norm values that are followed by zeros up to a whole vector."""
    squares = v.splat(0)
    for i in range(0, norm.size, LANES):
        squares = v.fma(v.load(x, i), v.load(x, i), squares)
    scale = v.splat(1 / np.sqrt(v.lane_sum(squares) / norm.size + norm.epsilon))
    for i in range(0, norm.size, LANES):
        v.store(out, i, v.load(x, i) * scale * v.load(vectors, norm.start + i))


@kernel
def norm_piece(norms: Any, which: int, vectors: Floats, piece: Floats) -> None:
    """Norm the start of *piece* in place, if there is a norm, and touch nothing beyond it."""
    if which != NOTHING:
        size, weight, squares = norms[which].size, vectors[norms[which].start :], 0.0
        for x in piece[:size]:
            squares += x * x
        scale = np.float32(1 / np.sqrt(squares / size + norms[which].epsilon))
        for i in range(size):
            piece[i] *= scale * weight[i]


@kernel
def activate(mlp: Any, gate_up: Floats) -> None:
    """Replace the gates by their activations times the values that follow them."""
    size, limit = mlp.size, v.splat(mlp.limit)
    linear, cubic = v.splat(mlp.gate_linear * v.LOG2_E), v.splat(mlp.gate_cubic * v.LOG2_E)
    for i in range(0, size, LANES):
        gate, up = v.load(gate_up, i), v.load(gate_up, size + i)
        if mlp.limit:
            gate = _at_most(limit, gate)
            up = v.maximum(v.splat(-mlp.limit), _at_most(limit, up)) + v.splat(1)
        power = v.splat(0) - v.maximum(v.splat(-126), gate * v.fma(gate * cubic, gate, linear))
        v.store(gate_up, i, gate * up / (v.splat(1) + v.exp2(power)))


@inline
def _at_most(limit: Any, x: Any) -> Any:
    return v.where_above(x, limit, limit, x)

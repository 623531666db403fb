"""Matrix products. Each goes to the kernels of its matrices' formats, by their addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from triolet.model._backends.cpu._state import NOTHING, Inputs, KernelState, Op
from triolet.model._backends.cpu.formats._panels import (
    BAND,
    STRIP,
    Floats,
    PackedFormat,
    first_word,
    share,
)
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, spliced
from triolet.model._native._llvm import call_at
from triolet.model._native._vector import LANES


def list_kernels(
    state: KernelState, packed: PackedFormat
) -> dict[str, tuple[Callable[..., None], tuple[object, ...]]]:
    """Name each of a format's kernels, with examples of the arguments that it is called with."""
    variant, weights, matrix, row = packed.variant, state.weights, state.matrices[0], state.out[0]
    rows = np.empty((0, 0), np.uint8 if packed.stored_chunk_bytes else np.float32)
    strip = variant, state.inputs, weights, state.out, matrix, (0, 0, 0)
    return {
        "pack": (packed.pack, (variant, weights, matrix, 0, rows)),
        "unpack_row": (packed.unpack_row, (variant, weights, 0, row)),
        "encode": (packed.encode, (state.inputs, 0, row, 0)),
        "copy_row": (packed.copy_row, (state.inputs, 0, 0, 0)),
        "multiply_strip": (packed.multiply_strip, strip),
    }


@inline
def unpack(state: KernelState, product: Any, output: int, row: Floats) -> None:
    """Read back one padded row of a weight that is a single matrix."""
    matrix = state.matrices[product.first_matrix]
    call_at(matrix.unpack_row, None, state.weights, first_word(matrix, output), row)


@inline
def encode(
    matrices: Any, product: Any, inputs: Inputs, row: int, source: Floats, size: int
) -> None:
    """Make ``source[:size]`` a row of the product's inputs. The source is overwritten."""
    for i in range(size, product.inputs):
        source[i] = 0
    done = NOTHING
    for matrix in matrices[product.first_matrix : product.end_matrix]:
        if matrix.encode != done:  # Several formats may take the same inputs.
            call_at(matrix.encode, inputs, row, source, product.inputs)
            done = matrix.encode


@inline
def copy_row(matrices: Any, product: Any, inputs: Inputs, source: int, target: int) -> None:
    done = NOTHING
    for matrix in matrices[product.first_matrix : product.end_matrix]:
        if matrix.copy_row != done:
            call_at(matrix.copy_row, inputs, source, target, product.inputs)
            done = matrix.copy_row


@inline
def count_bands(num_rows: int) -> int:
    return (num_rows + BAND - 1) // BAND


@inline
def count_strips(product: Any) -> int:
    return int(product.outputs // STRIP)


@spliced
def multiply(state: KernelState, phase: Any, item: int) -> None:
    """Compute one work item of ``out = inputs @ weight.T + bias``: a strip, for a band of rows."""
    header, inputs, out = state.header[0], state.inputs, state.out
    band, strip = divmod(item, count_strips(state.products[phase.product]))
    if phase.op == Op.MULTIPLY_EXPERTS:
        jobs, inputs, out = state.routing.jobs, state.routing.inputs, state.routing.out
        expert, first, end = jobs[band, 0], jobs[band, 1], jobs[band, 2]
    else:
        num_rows = header.num_live
        if phase.op == Op.LOGITS:
            out, num_rows = state.logits, header.num_draws
        first, rows = share(0, num_rows, band, count_bands(num_rows))
        expert, end = 0, first + rows
    product = state.products[phase.product + expert]
    column, index = strip * STRIP, product.end_matrix - 1
    while state.matrices[index].column > column:
        index -= 1
    matrix = state.matrices[index]
    job = (column - matrix.column) // STRIP, first, end
    call_at(matrix.multiply_strip, None, inputs, state.weights, out, matrix, job)
    if product.bias != NOTHING:
        for row in range(first, end):
            for i in range(column, column + STRIP, LANES):
                bias = v.load(state.biases, product.bias + i)
                v.store(out, (row, i), v.load(out, (row, i)) + bias)
    if phase.op == Op.LOGITS and header.logit_cap:
        for row in range(first, end):
            _cap(out[row, column : column + STRIP], header.logit_cap)


@inline
def _cap(logits: Floats, cap: float) -> None:
    for i in range(0, len(logits), LANES):  # tanh(x) is 2 * sigmoid(2 * x) - 1.
        rise = v.sigmoid(v.load(logits, i) * v.splat(2 / cap))
        v.store(logits, i, v.fma(rise, v.splat(2 * cap), v.splat(-cap)))

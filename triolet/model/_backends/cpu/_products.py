"""Matrix products. Each goes to the kernels of its matrices' formats, by their addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from triolet.model._backends.cpu._state import NOTHING, KernelState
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
        "multiply_strip": (packed.multiply_strip, strip),
    }


@inline
def unpack(state: KernelState, product: Any, output: int, row: Floats) -> None:
    """Read back one padded row of a weight that is a single matrix."""
    matrix = state.matrices[product.first_matrix]
    call_at(matrix.unpack_row, None, state.weights, first_word(matrix, output), row)


@inline
def encode(state: KernelState, product: Any, row: int, source: Floats, size: int) -> None:
    """Make ``source[:size]`` a row of the product's inputs. The source is overwritten."""
    for i in range(size, product.inputs):
        source[i] = 0
    done = NOTHING
    for matrix in state.matrices[product.first_matrix : product.end_matrix]:
        if matrix.encode != done:  # Several formats may take the same inputs.
            call_at(matrix.encode, state.inputs, row, source, product.inputs)
            done = matrix.encode


@inline
def count_items(product: Any, num_rows: int) -> int:
    return int((num_rows + BAND - 1) // BAND * (product.outputs // STRIP))


@spliced
def multiply(state: KernelState, out: Floats, product: Any, num_rows: int, item: int) -> None:
    """Compute one work item of ``out = inputs @ weight.T + bias``."""
    band, strip = divmod(item, product.outputs // STRIP)
    first, rows = share(0, num_rows, band, (num_rows + BAND - 1) // BAND)
    column, end, index = strip * STRIP, first + rows, product.end_matrix - 1
    while state.matrices[index].column > column:
        index -= 1
    matrix = state.matrices[index]
    job = (column - matrix.column) // STRIP, first, end
    call_at(matrix.multiply_strip, None, state.inputs, state.weights, out, matrix, job)
    if product.bias != NOTHING:
        for row in range(first, end):
            for i in range(column, column + STRIP, LANES):
                bias = v.load(state.biases, product.bias + i)
                v.store(out, (row, i), v.load(out, (row, i)) + bias)

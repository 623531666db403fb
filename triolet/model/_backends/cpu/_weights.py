"""Gives each of a model's weights its place in memory, and packs it there from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends._pool import round_up
from triolet.model._backends.cpu import _products
from triolet.model._backends.cpu._state import MATRIX, NOTHING, PRODUCT, Inputs, KernelState
from triolet.model._backends.cpu.formats._bfloat16 import FloatInputs
from triolet.model._backends.cpu.formats._choice import Formats
from triolet.model._backends.cpu.formats._int8 import Int8Inputs
from triolet.model._backends.cpu.formats._levels import LevelInputs
from triolet.model._backends.cpu.formats._panels import STRIP, PackedFormat
from triolet.model._native import _jit
from triolet.model._native._tiles import GROUP
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._layers import Linear

_PIECE_BYTES = 1 << 19  # So many of a file's own bytes are read at once.


class Weights:
    """The tables of products and matrices, in the order in which the formats list them."""

    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self._matrices = [pair for matrices in formats.values() for pair in matrices.items()]
        self.packed_formats = tuple(dict.fromkeys(packed for _, packed in self._matrices))
        self.num_words = self.num_biases = 0
        products, matrices = [], list[tuple[int, ...]]()
        for linear, parts in formats.items():
            inputs, first, column = round_up(linear.inputs, GROUP), len(matrices), 0
            for part, packed in parts.items():
                outputs = round_up(part.outputs, STRIP)
                lines = inputs // packed.chunk_inputs * packed.chunk_lines
                matrices.append((column, outputs, self.num_words, lines, *[NOTHING] * 3))
                column += outputs
                self.num_words += outputs * lines
            bias = self.num_biases if linear.bias else NOTHING
            products.append((first, len(matrices), column, inputs, bias))
            self.num_biases += column * linear.bias
        self.products, self.matrices = np.array(products, PRODUCT), np.array(matrices, MATRIX)

    def allocate_inputs(self, num_rows: int) -> Inputs:
        def allocate(kind: Any) -> Any:
            sizes = [part.inputs for part, packed in self._matrices if packed.inputs is kind]
            return kind.allocate(num_rows * bool(sizes), -(-max(sizes, default=0) // GROUP))

        return Inputs(*map(allocate, (FloatInputs, Int8Inputs, LevelInputs)))

    def are_compiled(self, state: KernelState) -> bool:
        return all(
            _jit.is_cached(kernel, *examples)
            for packed in self.packed_formats
            for kernel, examples in _products.list_kernels(state, packed).values()
        )

    def load(
        self, checkpoint: Checkpoint, state: KernelState, check_cancelled: Callable[[], None]
    ) -> None:
        """Compile the formats' kernels, and pack the weights, a small piece at a time."""
        packers, addresses = {}, {}
        for packed in self.packed_formats:
            check_cancelled()
            kernels = _products.list_kernels(state, packed)
            pack, examples = kernels.pop("pack")
            packers[packed] = _jit.compiled(pack, *examples)
            addresses[packed] = {
                name: _jit.address_of(kernel, *examples)
                for name, (kernel, examples) in kernels.items()
            }
        for (part, packed), matrix in zip(self._matrices, state.matrices, strict=True):
            for name, address in addresses[packed].items():
                matrix[name] = address
            pack = packers[packed]
            for first, rows in _read_rows(checkpoint, part, packed):
                check_cancelled()
                pack(packed.variant, state.weights, matrix, first, rows)
        for linear, start in zip(self._formats, state.products["bias"], strict=True):
            if linear.bias:
                state.biases[start:][: linear.outputs] = checkpoint.read_bias(linear)


def _read_rows(
    checkpoint: Checkpoint, linear: Linear, packed: PackedFormat
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield pieces of a matrix as its format packs them, each with the index of its first row."""
    num_chunks = -(-linear.inputs // packed.chunk_inputs)
    if packed.stored_chunk_bytes is None:
        width, pieces = num_chunks * packed.chunk_inputs, checkpoint.read_weight(linear)
        yield from ((first, _padded(rows, width)) for first, rows in pieces)
        return
    width, first = num_chunks * packed.stored_chunk_bytes, 0
    height = max(1, _PIECE_BYTES // width)
    for module, outputs in linear.parts:
        for start in range(0, outputs, height):
            rows = checkpoint.source.read_stored(f"{module}.weight", start, start + height)
            yield first + start, _padded(rows, width)
        first += outputs


def _padded(rows: NDArray[Any], width: int) -> NDArray[Any]:
    if padding := width - rows.shape[1]:
        return np.pad(rows, ((0, 0), (0, padding)))
    return np.ascontiguousarray(rows)

"""Gives each of a model's weights its place in memory, and packs it there from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.model._backends._pool import round_up
from triolet.model._backends.cpu import _products
from triolet.model._backends.cpu._state import (
    MATRIX,
    NOTHING,
    PRODUCT,
    Inputs,
    KernelState,
    make_table,
)
from triolet.model._backends.cpu.formats._bfloat16 import FloatInputs
from triolet.model._backends.cpu.formats._choice import Formats
from triolet.model._backends.cpu.formats._int8 import Int8Inputs
from triolet.model._backends.cpu.formats._levels import LevelInputs
from triolet.model._backends.cpu.formats._panels import STRIP, PackedFormat, Words
from triolet.model._native import _jit
from triolet.model._native._tiles import GROUP
from triolet.model._sources._reading import list_pieces, read_bias, read_weight
from triolet.model._sources._source import TensorSource
from triolet.model._spec._weights import Linear

_PIECE_BYTES = 1 << 19  # So many of a file's own bytes are read at once.
_MOST_LOADERS = 8  # More threads would only wait for the disk, and for each other.


class _Matrix(NamedTuple):
    """Those parts of one expert's weight that have one format."""

    parts: Linear
    expert: int
    packed: PackedFormat


class Weights:
    """The tables of products and matrices, in the order in which the formats list them."""

    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self._matrices: list[_Matrix] = []
        self.first_products: dict[Linear, int] = {}
        self.num_words = self.num_biases = 0
        products, matrices = list[tuple[int, ...]](), list[dict[str, int]]()
        for linear, cut in formats.items():
            self.first_products[linear], inputs = len(products), round_up(linear.inputs, GROUP)
            for expert in range(linear.num_experts):
                first, column = len(matrices), 0
                for parts, packed in cut.items():
                    outputs = round_up(parts.outputs, STRIP)
                    lines = inputs // packed.chunk_inputs * packed.chunk_lines
                    matrices.append(
                        {
                            "column": column,
                            "outputs": outputs,
                            "start": self.num_words,
                            "lines": lines,
                        }
                    )
                    self._matrices.append(_Matrix(parts, expert, packed))
                    column += outputs
                    self.num_words += outputs * lines
                bias = self.num_biases if linear.bias else NOTHING
                products.append((first, len(matrices), column, inputs, bias))
                self.num_biases += column * linear.bias
        self.products, self.matrices = np.array(products, PRODUCT), make_table(MATRIX, matrices)
        self.packed_formats = tuple(
            dict.fromkeys(it for cut in formats.values() for it in cut.values())
        )

    def allocate_inputs(self, linears: Collection[Linear], num_rows: int) -> Inputs:
        def allocate(kind: Any) -> Any:
            cuts = (self._formats[linear].items() for linear in linears)
            sizes = [parts.inputs for cut in cuts for parts, packed in cut if packed.inputs is kind]
            return kind.allocate(num_rows * bool(sizes), -(-max(sizes, default=0) // GROUP))

        return Inputs(*map(allocate, (FloatInputs, Int8Inputs, LevelInputs)))

    def are_compiled(self, state: KernelState) -> bool:
        return all(
            _jit.is_cached(kernel, *examples)
            for packed in self.packed_formats
            for kernel, examples in _products.list_kernels(state, packed).values()
        )

    def load(
        self,
        source: TensorSource,
        state: KernelState,
        threads: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        """Compile the formats' kernels, and pack the weights, a small piece at a time."""
        packers = {}
        for packed in self.packed_formats:
            check_cancelled()
            kernels = _products.list_kernels(state, packed)
            pack, examples = kernels.pop("pack")
            packers[packed] = _jit.compiled(pack, *examples)
            is_its = np.array([each.packed == packed for each in self._matrices])
            for name, (kernel, examples) in kernels.items():
                state.matrices[name][is_its] = _jit.address_of(kernel, *examples)

        loaders = ThreadPoolExecutor(min(threads, _MOST_LOADERS), "triolet-load")
        try:
            # Through a closure, or through `map`, an exception would keep all the weights alive.
            jobs = [
                loaders.submit(_load_matrix, source, packers, state.weights, check_cancelled, *each)
                for each in zip(self._matrices, state.matrices, strict=True)
            ]
            for job in jobs:
                job.result()
        finally:
            loaders.shutdown(cancel_futures=True)
        for linear, first in self.first_products.items():
            if linear.bias:
                for expert, bias in enumerate(read_bias(source, linear)):
                    state.biases[state.products["bias"][first + expert] :][: len(bias)] = bias


def _load_matrix(
    source: TensorSource,
    packers: Mapping[PackedFormat, Callable[..., None]],
    weights: Words,
    check_cancelled: Callable[[], None],
    matrix: _Matrix,
    record: Any,
) -> None:
    for first, rows in _read_rows(source, matrix):
        check_cancelled()
        packers[matrix.packed](matrix.packed.variant, weights, record, first, rows)


def _read_rows(source: TensorSource, matrix: _Matrix) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield pieces of a matrix as its format packs them, each with the index of its first row."""
    linear, expert, packed = matrix
    num_chunks = -(-linear.inputs // packed.chunk_inputs)
    if packed.stored_chunk_bytes is None:
        width, pieces = num_chunks * packed.chunk_inputs, read_weight(source, linear, expert)
        yield from ((first, _padded(rows, width)) for first, rows in pieces)
        return
    width = num_chunks * packed.stored_chunk_bytes
    for first, name, start, stop in list_pieces(linear, expert, max(1, _PIECE_BYTES // width)):
        yield first, _padded(source.read_stored(name, start, stop), width)


def _padded(rows: NDArray[Any], width: int) -> NDArray[Any]:
    """Kernels take rows that are in order in memory, which a transposed source's are not."""
    if padding := width - rows.shape[1]:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return np.ascontiguousarray(rows)

"""Reads the weights that an architecture names from a source of tensors, as float32."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from triolet.model._sources._source import TensorSource, pieces
from triolet.model._spec._weights import Linear, Parameter, RmsNorm


def list_pieces(
    linear: Linear, expert: int = 0, height: int | None = None
) -> Iterator[tuple[int, str, int, int]]:
    """Cut one expert's matrix into pieces of at most *height* rows, or of a size that suits.

    Each piece is its first row in the matrix, the tensor that has it, and its range of rows there.
    """
    first = 0
    for module, outputs in linear.parts:
        before = expert * outputs
        for start, stop in pieces((outputs, linear.inputs), height):
            yield first + start, f"{module}.weight", before + start, before + stop
        first += outputs


def read_weight(
    source: TensorSource, linear: Linear, expert: int = 0
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Yield one expert's matrix in small pieces, each with the index of its first row."""
    for first, name, start, stop in list_pieces(linear, expert):
        yield first, source.read(name, start, stop)


def read_bias(source: TensorSource, linear: Linear) -> NDArray[np.float32]:
    """Return ``[experts, outputs]``."""
    parts = (source.read(f"{module}.bias") for module, _ in linear.parts)
    return np.hstack([part.reshape(linear.num_experts, -1) for part in parts])


def read_whole(source: TensorSource, weight: RmsNorm | Parameter) -> NDArray[np.float32]:
    """Return a parameter's values, or all that a norm multiplies by."""
    if isinstance(weight, Parameter):
        return source.read(weight.name)
    stored = source.read(weight.weight) if weight.weight else np.ones(weight.size, np.float32)
    return (stored + np.float32(weight.offset)) * np.float32(weight.scale)

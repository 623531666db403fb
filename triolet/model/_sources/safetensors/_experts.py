"""Arranges experts as a `Linear` has them, whichever way a checkpoint does.

A checkpoint may have a tensor for each expert, or one for all experts with their gate and up
projections joined. In gpt-oss those two take turns by rows, and floats are also transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.model._sources._files import unreadable
from triolet.model._sources.safetensors._tensor import RowReader, Tensor


def stack(experts: Sequence[Tensor]) -> Tensor:
    """Put the rows of several matrices one after another."""
    first, height = experts[0], experts[0].shape[0]
    for each in experts:
        if (each.shape, each.dtype) != (first.shape, first.dtype):
            raise unreadable(each.path, f"{each.name} and {first.name} differ in shape or type")
    return _rearranged(
        first, len(experts), height, lambda expert, rows, reader: reader(experts[expert])(rows)
    )


def split(joined: Tensor, num_experts: int, *, by_turns: bool) -> tuple[Tensor, Tensor]:
    """Separate the gate and the up projections."""
    height = joined.shape[0] // num_experts // 2

    def half(which: int) -> Tensor:
        def read(expert: int, rows: range, reader: Callable[[Tensor], RowReader]) -> NDArray[Any]:
            start = 2 * height * expert
            if by_turns:
                both = range(start + 2 * rows.start, start + 2 * rows.stop)
                return reader(joined)(both)[which::2]
            start += which * height
            return reader(joined)(range(start + rows.start, start + rows.stop))

        return _rearranged(joined, num_experts, height, read)

    return half(0), half(1)


def transpose(stacked: Tensor, num_experts: int) -> Tensor:
    """Transpose each expert's matrix, which is kept in memory until its last row has been read."""
    width, height = stacked.shape[0] // num_experts, stacked.shape[1]
    opened: dict[tuple[int, RowReader], NDArray[Any]] = {}

    def read(expert: int, rows: range, reader: Callable[[Tensor], RowReader]) -> NDArray[Any]:
        if (data := opened.pop((expert, reader(stacked)), None)) is None:
            data = reader(stacked)(range(expert * width, (expert + 1) * width))
        if rows.stop < height:
            opened[expert, reader(stacked)] = data
        columns = data.reshape(width, height, -1)[:, rows.start : rows.stop]
        return columns.swapaxes(0, 1).reshape(len(rows), -1)

    return _rearranged(attrs.evolve(stacked, shape=(height, width)), num_experts, height, read)


def _rearranged(
    like: Tensor,
    num_experts: int,
    height: int,
    read_expert: Callable[[int, range, Callable[[Tensor], RowReader]], NDArray[Any]],
) -> Tensor:
    """Make a tensor from a function that reads one expert's rows, as floats or as bytes."""

    def reading(reader: Callable[[Tensor], RowReader]) -> RowReader:
        return lambda rows: np.concatenate(
            [read_expert(expert, own, reader) for expert, own in _by_expert(rows, height)]
        )

    return attrs.evolve(
        like,
        shape=(num_experts * height, *like.shape[1:]),
        read=reading(lambda tensor: tensor.read),
        read_stored=reading(lambda tensor: tensor.read_stored),
    )


def _by_expert(rows: range, height: int) -> Iterator[tuple[int, range]]:
    """Yield each expert that has some of these rows, and which of its own rows they are."""
    for expert in range(rows.start // height, -(-rows.stop // height)):
        start = expert * height
        yield expert, range(max(0, rows.start - start), min(height, rows.stop - start))

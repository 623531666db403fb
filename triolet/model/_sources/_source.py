"""What a source of tensors is. Back ends never see files, only what a source reads from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from triolet.model._sources._formats import StoredFormat

_PIECE_VALUES = 1 << 17  # A piece of a tensor stays in the L2 cache while it is converted.


class TensorSource(Protocol):
    """A model's tensors, under the names that an `Architecture` uses."""

    @property
    def files(self) -> Sequence[Path]:
        """The files that hold the tensors, in a fixed order."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor that is there, whether the model needs it or not."""

    def check(self, name: str) -> None:
        """Raise `StartupError` if `read` would not know the tensor's format, or its values."""

    def format_of(self, name: str) -> StoredFormat: ...

    def read_stored(self, name: str, start: int, stop: int | None) -> NDArray[np.uint8]:
        """Return the bytes of ``tensor[start:stop]`` as they are stored: ``[rows, bytes]``."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return ``tensor[start:stop]`` as a new array, widened from the format it is stored in."""


def pieces(shape: tuple[int, ...], height: int | None = None) -> Iterator[tuple[int, int]]:
    """Yield ranges of a tensor's rows that are small enough to read one at a time."""
    rows = height or max(1, _PIECE_VALUES // math.prod(shape[1:]))
    return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def are_equal(shape: tuple[int, ...], *reads: Callable[[int, int], NDArray[np.float32]]) -> bool:
    """Say whether tensors of one shape have the same values, given a function that reads each."""
    first, *others = reads
    return all(
        np.array_equal(first(*rows), other(*rows), equal_nan=True)
        for other in others
        for rows in pieces(shape)
    )

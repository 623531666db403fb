"""One tensor, whether it lies in a file as it is or is put together from others."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from triolet.model._sources._files import read_bytes, unreadable
from triolet.model._sources._formats import BFLOAT16, FLOAT16, FLOAT32, StoredFormat

FLOATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16)}

RowReader = Callable[[range], NDArray[Any]]
"""Returns some neighbouring rows of a tensor as a new array: ``[rows, the rest]``."""


@attrs.frozen(kw_only=True)
class Tensor:
    """Says where a tensor came from, and reads its rows.

    Attributes:
        format: None if its values mean nothing by themselves, so that `read` can't be used.
        read_stored: Gives bytes. It is of no use for a format that needs another tensor's scales.
    """

    name: str  # As a file spells it.
    path: Path
    dtype: str
    shape: tuple[int, ...]
    format: StoredFormat | None
    read_stored: RowReader
    read: RowReader


@attrs.frozen
class Entry:
    """One entry of a file's header, which says where a tensor's bytes are and what they mean."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    size: int  # In bytes.

    def has_bytes_of(self, other: Entry) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        ours, theirs = (read_bytes(each.path, each.offset, each.size) for each in (self, other))
        return np.array_equal(ours, theirs)

    def open(self, row_axes: int = 1) -> Tensor:
        """Take the first *row_axes* axes together as the rows."""
        shape = math.prod(self.shape[:row_axes]), *self.shape[row_axes:]

        def read_stored(rows: range) -> NDArray[np.uint8]:
            size = self.size // max(1, shape[0])
            data = read_bytes(self.path, self.offset + rows.start * size, len(rows) * size)
            return data.reshape(len(rows), size)

        return Tensor(
            name=self.name,
            path=self.path,
            dtype=self.dtype,
            shape=shape if self.shape else (),
            format=FLOATS.get(self.dtype),
            read_stored=read_stored,
            read=lambda rows: FLOATS[self.dtype].widen(read_stored(rows)),
        )


def read_header(path: Path) -> list[Entry]:
    try:
        # The library checks the header against the file, but gives NumPy no bfloat16 tensors.
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from None
    header.pop("__metadata__", None)
    entries = []
    for name, it in header.items():
        (start, stop), shape = it["data_offsets"], tuple(it["shape"])
        entries.append(Entry(name, path, 8 + size + start, it["dtype"], shape, stop - start))
    return entries

"""Parses the start of a GGUF file, which has its metadata and says where its tensors are.

The ``gguf`` package has a reader too, but it maps the file and makes two arrays for each string.
For a vocabulary of 128,000 tokens that takes 15 seconds and 600 MiB.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import gguf
import numpy as np
from gguf import GGUFValueType

from triolet._errors import StartupError
from triolet.model._sources._files import unreadable
from triolet.model._sources._formats import StoredFormat
from triolet.model._sources.gguf._metadata import Metadata, StoredList
from triolet.model._sources.gguf._types import find_format

_VERSIONS = (2, 3)  # They differ only in that a file of version 3 may be big-endian.
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    int(kind): np.dtype(dtype).newbyteorder("<")
    for kind, dtype in gguf.GGUFReader.gguf_scalar_to_np.items()
}


@attrs.frozen
class TensorEntry:
    """Says where a tensor's bytes are, and what they mean."""

    name: str
    path: Path
    offset: int
    format: StoredFormat
    shape: tuple[int, ...]  # In NumPy's order, which is the reverse of the file's.


@attrs.frozen
class Header:
    """Holds all that one file says before its tensors begin."""

    metadata: Metadata
    tensors: list[TensorEntry]


def read_header(path: Path) -> Header:
    """Read one file's header, and check that the file is as long as that says."""
    with _open_at(path, 0) as parser:
        if parser.size < 4 or parser.uint32() != gguf.GGUF_MAGIC:
            raise StartupError(
                f"{path} is not a GGUF file; name one, or the folder of a checkpoint, and "
                "download it again if it should be one"
            )
        if (version := parser.uint32()) not in _VERSIONS:
            what = "big-endian" if version and version % 2**16 == 0 else f"of version {version}"
            raise StartupError(
                f"{path} is a GGUF file that is {what}, which is not supported; use a "
                "little-endian one of version 2 or 3"
            )
        num_tensors, num_values = parser.uint64(), parser.uint64()
        values: dict[str, object] = {}
        for _ in range(num_values):
            if (key := parser.string().decode()) in values:
                raise ValueError(f"it has the key {key!r} twice")
            values[key] = parser.value(key)
        metadata = Metadata(path, values)
        tensors = [parser.tensor() for _ in range(num_tensors)]
        return Header(metadata, _place(tensors, metadata, parser.file.tell(), parser.size))


def _place(
    tensors: list[TensorEntry], metadata: Metadata, header_size: int, file_size: int
) -> list[TensorEntry]:
    """Count the offsets from the start of the file, and not from the end of the header."""
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, int) or gguf.GGUF_DEFAULT_ALIGNMENT
    start, end = header_size + -header_size % alignment, 0
    for tensor in sorted(tensors, key=lambda each: each.offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise ValueError(f"its tensor {tensor.name!r} is out of place")
        end = tensor.offset + tensor.format.size_of(math.prod(tensor.shape))
    if tensors and start + end > file_size:
        raise ValueError(f"it is truncated, with {file_size:,} of its {start + end:,} bytes")
    return [attrs.evolve(tensor, offset=start + tensor.offset) for tensor in tensors]


@contextmanager
def _open_at(path: Path, offset: int) -> Iterator[_Parser]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            yield _Parser(path, file, os.fstat(file.fileno()).st_size)
    except (EOFError, struct.error):
        raise unreadable(path, "it is truncated or damaged, and ends within its header") from None
    except (OSError, ValueError, OverflowError) as error:
        raise unreadable(path, error) from None


@attrs.frozen
class _Parser:
    """Reads what comes next. No length is believed unless the file has room for it."""

    path: Path
    file: BinaryIO
    size: int

    def take(self, size: int) -> bytes:
        self._check_room(size)
        return self.file.read(size)

    def uint32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def string(self) -> bytes:
        return self.take(self.uint64())

    def value(self, key: str) -> object:
        kind = self.uint32()
        if kind == GGUFValueType.STRING:
            data = self.string()
            try:
                return data.decode()
            except UnicodeDecodeError:
                return data  # It is refused only if the model needs it.
        if kind == GGUFValueType.ARRAY:
            return self._skip_list(key)
        dtype = _number_type(key, kind)
        number = np.frombuffer(self.take(dtype.itemsize), dtype)[0]
        # By way of its shortest spelling, a float32 of 0.6 becomes 0.6 and not 0.6000000238.
        return float(str(number)) if dtype.kind == "f" else number.item()

    def tensor(self) -> TensorEntry:
        name = self.string().decode()
        shape = tuple(np.frombuffer(self.take(8 * self.uint32()), "<u8")[::-1].tolist())
        if (stored := find_format(number := self.uint32())) is None:
            raise StartupError(
                f"{self.path} stores {name!r} in the unknown type {number}; use another "
                "quantization, such as Q4_K_M"
            )
        # The rows of a vector are its values, so they can't come in chunks.
        if not shape or (shape[-1] if len(shape) > 1 else 1) % stored.chunk_values:
            raise ValueError(f"its tensor {name!r} of shape {list(shape)} can't be {stored.name}")
        return TensorEntry(name, self.path, self.uint64(), stored, shape)

    def _skip_list(self, key: str) -> StoredList:
        kind, count = self.uint32(), self.uint64()
        path, start = self.path, self.file.tell()
        if kind == GGUFValueType.STRING:
            self._check_room(count * _LENGTH.size)
            read, seek, unpack = self.file.read, self.file.seek, _LENGTH.unpack
            for _ in range(count):
                seek(unpack(read(8))[0], os.SEEK_CUR)
            self._check_room(0)
            return StoredList(lambda: _read_strings(path, start, count))
        dtype = _number_type(key, kind)
        self._check_room(count * dtype.itemsize)
        self.file.seek(count * dtype.itemsize, os.SEEK_CUR)
        return StoredList(lambda: _read_numbers(path, start, count, dtype))

    def _check_room(self, size: int) -> None:
        if self.file.tell() + size > self.size:
            raise EOFError


def _number_type(key: str, kind: int) -> np.dtype[Any]:
    if kind not in _NUMBERS:
        raise ValueError(f"its key {key!r} has values of the unknown type {kind}")
    return _NUMBERS[kind]


def _read_strings(path: Path, offset: int, count: int) -> list[str]:
    with _open_at(path, offset) as parser:
        read, unpack = parser.file.read, _LENGTH.unpack  # The lengths have been checked.
        return [read(unpack(read(8))[0]).decode() for _ in range(count)]


def _read_numbers(path: Path, offset: int, count: int, dtype: np.dtype[Any]) -> list[Any]:
    with _open_at(path, offset) as parser:
        return list(np.frombuffer(parser.take(count * dtype.itemsize), dtype).tolist())

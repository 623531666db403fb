"""Reads tensors from safetensors files, as ``transformers`` saves them."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources._files import ModelFiles, read_json, unreadable
from triolet.model._sources._formats import BFLOAT16, FLOAT16, FLOAT32

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FORMATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}


@attrs.frozen
class _StoredTensor:
    """One entry of a file's header, which says where a tensor's bytes are and what they mean."""

    name: str  # As the file spells it.
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class SafetensorsSource:
    """The tensors of one file, or of the shards that an index lists.

    Tensors are read, not mapped, because the pages of a mapping count as resident memory.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._tensors: dict[str, _StoredTensor] = {}
        for shard in _list_shards(files):
            files.fetch(shard)
            for tensor in _read_header(files.folder / shard):
                self._tensors[_usual_name(tensor.name)] = tensor
        self.files = sorted({tensor.path for tensor in self._tensors.values()})
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def check(self, name: str) -> None:
        if (tensor := self._tensors[name]).dtype not in _FORMATS:
            raise StartupError(
                f"{tensor.path} stores {tensor.name} as {tensor.dtype}; use a checkpoint in "
                "bfloat16, float16 or float32, with --quantize int8 to make it smaller"
            )

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        tensor = self._tensors[name]
        stored, (length, *row_shape) = _FORMATS[tensor.dtype], tensor.shape
        num_rows = len(range(length)[start:stop])
        row_bytes = math.prod(row_shape) * stored.value_bytes
        data = np.empty(num_rows * row_bytes, np.uint8)
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + start * row_bytes)
                if file.readinto(data.data) != len(data):
                    raise OSError("it ends early")
        except OSError as error:
            raise unreadable(tensor.path, error) from None
        return stored.widen(data).reshape(num_rows, *row_shape)


def _usual_name(name: str) -> str:
    """Return what a model of text alone calls the tensor."""
    return re.sub(r"^language_model\.", "", name)


def _list_shards(files: ModelFiles) -> list[str]:
    """Return the names of the files of weights, without any stray ones that lie beside them."""
    if files.fetch(_WEIGHTS) or not files.fetch(_INDEX):
        return [_WEIGHTS]
    index = files.folder / _INDEX
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(it)).name != it for it in shards.values()):
        raise unreadable(index, "its weight_map must name files beside it")
    return sorted(set(shards.values()))


def _read_header(path: Path) -> list[_StoredTensor]:
    try:
        # The library checks the header against the file, but gives NumPy no bfloat16 tensors.
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from None
    header.pop("__metadata__", None)
    return [
        _StoredTensor(name, path, 8 + size + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
        for name, it in header.items()
    ]

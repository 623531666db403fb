"""Reads tensors from safetensors files, as ``transformers`` saves them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources._files import LocalFiles, ModelFiles, read_bytes, read_json, unreadable
from triolet.model._sources._formats import BFLOAT16, FLOAT16, FLOAT32, StoredFormat
from triolet.model._sources._source import are_equal

ENTRY_FILES = _WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FORMATS = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16)}


@attrs.frozen
class _StoredTensor:
    """One entry of a file's header, which says where a tensor's bytes are and what they mean."""

    name: str  # As the file spells it.
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int, stop: int | None) -> NDArray[np.float32]:
        data = self.read_stored(start, stop)
        return _FORMATS[self.dtype].widen(data).reshape(len(data), *self.shape[1:])

    def read_stored(self, start: int, stop: int | None) -> NDArray[np.uint8]:
        length, *row_shape = self.shape
        num_rows = len(range(length)[start:stop])
        row_bytes = _FORMATS[self.dtype].size_of(math.prod(row_shape))
        data = read_bytes(self.path, self.offset + start * row_bytes, num_rows * row_bytes)
        return data.reshape(num_rows, row_bytes)


class SafetensorsSource:
    """The tensors of one file, or of the shards that an index lists."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any]) -> None:
        self._copies: dict[str, list[_StoredTensor]] = {}  # A tensor may be stored twice.
        for shard in _list_shards(files, config):
            files.fetch(shard)
            for tensor in _read_header(files.folder / shard):
                self._copies.setdefault(_usual_name(tensor.name), []).append(tensor)
        self.files = sorted({copies[-1].path for copies in self._copies.values()})
        self.shapes = {name: copies[-1].shape for name, copies in self._copies.items()}

    def check(self, name: str) -> None:
        copies, shape = self._copies[name], self.shapes[name]
        for copy in copies:
            if copy.dtype not in _FORMATS:
                raise StartupError(
                    f"{copy.path} stores {copy.name} as {copy.dtype}; use a checkpoint in "
                    "bfloat16, float16 or float32, with --quantize int8 to make it smaller"
                )
        have_one_shape = all(copy.shape == shape for copy in copies)
        if not (have_one_shape and are_equal(shape, *(copy.read for copy in copies))):
            places = " and ".join(f"{copy.name} in {copy.path}" for copy in copies)
            raise StartupError(f"{places} are one tensor, but differ; export the model again")

    def format_of(self, name: str) -> StoredFormat:
        return _FORMATS[self._copies[name][-1].dtype]

    def read_stored(self, name: str, start: int, stop: int | None) -> NDArray[np.uint8]:
        return self._copies[name][-1].read_stored(start, stop)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        return self._copies[name][-1].read(start, stop)


def has_weights(folder: Path) -> bool:
    """Say whether a folder has all the files of weights that its config and its index name."""
    files = LocalFiles(folder)
    return all(map(files.fetch, _list_shards(files, read_json(folder / "config.json"))))


def _usual_name(name: str) -> str:
    """Return what a model of text alone calls the tensor.

    A model that was saved without its head has no prefix. One that was saved beside a vision
    tower has ``language_model`` before or after ``model``, by the release that saved it.
    """
    bare = re.sub(r"^(model\.|language_model\.)*", "", name)
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


def _list_shards(files: ModelFiles, config: Mapping[str, Any]) -> list[str]:
    """Return the names of the files of weights, without any stray ones that lie beside them."""
    name = config.get("transformers_weights")
    if name is None:
        name = _WEIGHTS if files.fetch(_WEIGHTS) or not files.fetch(_INDEX) else _INDEX
    elif not _is_file_name(name):
        cause = "its transformers_weights must name a file beside it"
        raise unreadable(files.folder / "config.json", cause)
    if not name.endswith(".index.json") or not files.fetch(name):
        return [name]
    shards = read_json(files.folder / name).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise unreadable(files.folder / name, "its weight_map must name files beside it")
    return sorted(set(shards.values()))


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[^/\0]*[^/\0.]", value))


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

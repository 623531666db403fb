"""The tensors of a checkpoint's safetensors files, as one source."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources._files import LocalFiles, ModelFiles, read_json, unreadable
from triolet.model._sources._formats import StoredFormat
from triolet.model._sources._source import are_equal
from triolet.model._sources.safetensors._scaled import check_quantization
from triolet.model._sources.safetensors._tensor import Entry, Tensor, read_header
from triolet.model._sources.safetensors._translation import translate, usual_name

ENTRY_FILES = _WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class SafetensorsSource:
    """The tensors of one file, or of the shards that an index lists."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any]) -> None:
        check_quantization(config)
        self._config = config
        self._copies: dict[str, list[Entry]] = {}  # A tensor may be stored twice.
        for shard in _list_shards(files, config):
            files.fetch(shard)
            for entry in read_header(files.folder / shard):
                self._copies.setdefault(usual_name(entry.name), []).append(entry)
        self.files = sorted({copies[-1].path for copies in self._copies.values()})

    @functools.cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    @functools.cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        entries = {name: copies[-1] for name, copies in self._copies.items()}
        tensors = translate(entries, self._config)
        for name, copies in self._copies.items():
            # This entry is only a part of a tensor, so `check` will never be asked about it.
            if name not in tensors and not all(map(copies[-1].has_bytes_of, copies[:-1])):
                raise _differing(copies)
        return tensors

    def check(self, name: str) -> None:
        copies = [*(entry.open() for entry in self._copies.get(name, [])[:-1]), self._tensors[name]]
        for copy in copies:
            if copy.format is None:
                raise StartupError(
                    f"{copy.path} stores {copy.name} as {copy.dtype}; use a checkpoint in "
                    "bfloat16, float16, float32 or scaled FP8, with --quantize int8 to make it "
                    "smaller"
                )
        shape, reads = self.shapes[name], (functools.partial(_read, copy) for copy in copies)
        if not (all(copy.shape == shape for copy in copies) and are_equal(shape, *reads)):
            raise _differing(copies)

    def format_of(self, name: str) -> StoredFormat:
        stored = self._tensors[name].format
        assert stored is not None
        return stored

    def read_stored(self, name: str, start: int, stop: int | None) -> NDArray[np.uint8]:
        return self._tensors[name].read_stored(range(self.shapes[name][0])[start:stop])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        return _read(self._tensors[name], start, stop)


def has_weights(folder: Path) -> bool:
    """Say whether a folder has all the files of weights that its config and its index name."""
    files = LocalFiles(folder)
    return all(map(files.fetch, _list_shards(files, read_json(folder / "config.json"))))


def _read(tensor: Tensor, start: int, stop: int | None) -> NDArray[np.float32]:
    rows = range(tensor.shape[0])[start:stop]
    values = tensor.read(rows) if rows else np.empty(0, np.float32)
    return values.reshape(len(rows), *tensor.shape[1:])


def _differing(copies: Sequence[Entry | Tensor]) -> StartupError:
    places = " and ".join(f"{copy.name} in {copy.path}" for copy in copies)
    return StartupError(f"{places} are one tensor, but differ; export the model again")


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

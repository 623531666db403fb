"""Finds a checkpoint, in a folder or on the hub, checks it, and reads its tensors."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources import _hub
from triolet.model._spec._architecture import Architecture, Linear
from triolet.model._spec.families import describe

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # NumPy has no bfloat16.
_PIECE_VALUES = 1 << 17  # Small enough to stay in the L2 cache while it is converted.


@attrs.frozen
class _Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


@attrs.frozen(eq=False)
class Checkpoint:
    """A checkpoint on disk, which holds every tensor that its architecture needs.

    Tensors are read, not mapped, because the pages of a mapping count as resident memory.
    """

    name: str
    folder: Path
    architecture: Architecture = attrs.field(repr=False)
    end_tokens: frozenset[int]
    _tensors: Mapping[str, _Tensor] = attrs.field(repr=False)

    @property
    def weight_files(self) -> list[Path]:
        return sorted({tensor.path for tensor in self._tensors.values()})

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return ``tensor[start:stop]`` in float32, which holds each stored type exactly."""
        tensor = self._tensors[name]
        rows = len(range(tensor.shape[0])[start:stop])
        stored = np.empty((rows, *tensor.shape[1:]), _STORED_TYPES[tensor.dtype])
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + start * math.prod(tensor.shape[1:]) * stored.itemsize)
                if file.readinto(stored.data) != stored.nbytes:
                    raise OSError("it ends early")
        except OSError as error:
            raise _unreadable(tensor.path, error) from None
        if tensor.dtype == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)

    def read_weight(self, linear: Linear) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yield a stacked weight in small pieces, each with the index of its first row."""
        first, rows = 0, max(1, _PIECE_VALUES // linear.inputs)
        for module, outputs in linear.parts:
            for start in range(0, outputs, rows):
                yield first + start, self.read(f"{module}.weight", start, start + rows)
            first += outputs

    def read_norm(self, name: str) -> NDArray[np.float32]:
        return self.read(name) + np.float32(self.architecture.norm_offset)

    def read_bias(self, linear: Linear) -> NDArray[np.float32]:
        return np.concatenate([self.read(f"{module}.bias") for module, _ in linear.parts])


def open_checkpoint(name: str, max_context: int | None = None) -> Checkpoint:
    """Open a folder or a model on the hub, whose files are downloaded unless they are cached.

    Raises:
        StartupError: If the checkpoint can't be found, is damaged or is not supported.
    """
    folder = Path(name).expanduser()
    if not name or not os.path.isdir(folder):
        folder = _fetch(name)
    config = _read_json(folder / "config.json")
    architecture = describe(config, max_context)
    tensors: dict[str, _Tensor] = {}
    for shard in _shards(folder):
        tensors |= _read_header(folder / shard)
    for tensor_name, shape in architecture.tensor_shapes():
        _check_tensor(name, tensor_name, tensors.get(tensor_name), shape)
    generation = folder / "generation_config.json"
    configs = [config, _read_json(generation) if generation.exists() else {}]
    ends = [token for each in configs for token in np.ravel(each.get("eos_token_id", ())).tolist()]
    end_tokens = frozenset(token for token in ends if isinstance(token, int))
    return Checkpoint(name, folder, architecture, end_tokens, tensors)


def _fetch(name: str) -> Path:
    """Return a folder with the hub model's files. Weights come last, once all else is right."""
    folder = _hub.fetch(name, "config.json")
    describe(_read_json(folder / "config.json"))
    for file in _SIDE_FILES:
        _hub.fetch_optional(name, folder, file)
    if not (folder / _WEIGHTS).exists():
        _hub.fetch_optional(name, folder, _INDEX)
    for shard in _shards(folder):
        _hub.fetch_optional(name, folder, shard)
    return folder


def _shards(folder: Path) -> list[str]:
    """The files of weights, leaving out any stray ones beside them."""
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    files = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(file)).name != file for file in files.values()):
        raise _unreadable(folder / _INDEX, "its weight_map must name files beside it")
    return sorted(set(files.values()))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    if not isinstance(content, dict):
        raise _unreadable(path, "it is not a JSON object")
    return content


def _read_header(path: Path) -> dict[str, _Tensor]:
    try:
        # The library checks the header against the file, but gives NumPy no bfloat16 tensors.
        with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise _unreadable(path, error) from None
    header.pop("__metadata__", None)
    return {
        name: _Tensor(path, 8 + size + it["data_offsets"][0], it["dtype"], tuple(it["shape"]))
        for name, it in header.items()
    }


def _check_tensor(model: str, name: str, tensor: _Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        raise StartupError(f"{model} lacks the tensor {name}; download or export it again")
    if tensor.dtype not in _STORED_TYPES:
        raise StartupError(
            f"{model} stores {name} as {tensor.dtype}; use a checkpoint in bfloat16, float16 or "
            "float32, with --quantize int8 to make it smaller"
        )
    if tensor.shape != shape:
        raise StartupError(
            f"{model} has {name} in the shape {list(tensor.shape)}, but its config.json implies "
            f"{list(shape)}; use the config.json that belongs to these weights"
        )


def _unreadable(path: Path, cause: object) -> StartupError:
    if isinstance(cause, FileNotFoundError):
        return StartupError(
            f"{path} is missing; name a complete checkpoint, with a config.json and weights in "
            "the safetensors format"
        )
    return StartupError(f"can't read {path} ({cause}); delete it and download or export it again")

"""Reads tensors from GGUF files, with what llama.cpp's converter did to them undone."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping

import attrs
import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from triolet.model._sources._files import read_bytes
from triolet.model._sources._formats import StoredFormat
from triolet.model._sources.gguf._conversions import Conversion
from triolet.model._sources.gguf._header import TensorEntry
from triolet.model._sources.gguf._roles import JOINED, Role, list_roles
from triolet.model._sources.gguf._shards import Shards
from triolet.model._sources.gguf._types import can_widen
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import DeltaNet

# These tensors are settings, and go into the config. Each divides the frequencies of RoPE.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}


@attrs.define
class _Place:
    """Says where the rows of one of the architecture's tensors are, among those of a file's."""

    entry: TensorEntry  # Its first axis runs over the rows of all experts.
    height: int  # Each expert has this many rows of ours,
    first: int  # which start here
    stride: int  # among this many in the file.
    interleaved_head_dim: int | None = None

    def locate(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        expert, row = np.divmod(rows, self.height)
        if size := self.interleaved_head_dim:
            half, pair = np.divmod(row % size, size // 2)
            row += 2 * pair + half - row % size
        located: NDArray[np.int64] = expert * self.stride + self.first + row
        return located

    def change_values(self, change: Callable[[NDArray[np.float32]], NDArray[np.float32]]) -> None:
        stored = self.entry.format
        changed = attrs.evolve(stored, widen=lambda data: change(stored.widen(data)))
        self.entry = attrs.evolve(self.entry, format=changed)


class GgufSource:
    """The tensors that an architecture needs, under the names and in the order that it uses.

    Raises:
        StartupError: Unless the files have exactly those tensors, in the right shapes.
    """

    def __init__(self, shards: Shards, architecture: Architecture, conversion: Conversion) -> None:
        self.files, self._metadata = shards.paths, shards.metadata
        self.shapes = dict(architecture.tensor_shapes())
        roles = {it.stored: it for it in list_roles(architecture, conversion.feed_forward_norm)}
        self._places = {it.name: _find(shards, it, roles) for it in roles.values() if it.name}
        for name in self.shapes:
            self.check(name)
        known = {*roles, *ROPE_TENSORS, *(place.entry.name for place in self._places.values())}
        for name in sorted(shards.tensors.keys() - known):
            if not _guesses_further_tokens(shards, name, len(architecture.layers)):
                raise self._metadata.unsupported(f"the tensor {name!r}")
        for norm in architecture.norms:
            if norm.offset and norm.weight:
                self._remove_offset(norm.weight, norm.offset)
        for net in architecture.sublayers_of(DeltaNet):
            self._restore_log_rates(net.log_rates.name)
        for attention in architecture.attentions if conversion.interleaves else ():
            queries_and_keys = attrs.evolve(attention.qkv, parts=attention.qkv.parts[:2])
            for name, _ in queries_and_keys.tensor_shapes():
                self._places[name].interleaved_head_dim = attention.head_dim

    def check(self, name: str) -> None:
        entry = self._places[name].entry
        if not can_widen(entry.format):
            what = f"{entry.name} in the type {entry.format.name}"
            raise self._metadata.unsupported(what, "use another quantization, such as Q4_K_M")

    def format_of(self, name: str) -> StoredFormat:
        return self._places[name].entry.format

    def read_stored(self, name: str, start: int, stop: int | None) -> NDArray[np.uint8]:
        place, ours = self._places[name], range(self.shapes[name][0])[start:stop]
        if not ours:
            return read_rows(place.entry, range(0))
        rows = place.locate(np.arange(ours.start, ours.stop))
        data = read_rows(place.entry, range(rows.min(), rows.max() + 1))
        return data if np.all(np.diff(rows) == 1) else data[rows - rows.min()]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        data = self.read_stored(name, start, stop)
        return self.format_of(name).widen(data).reshape(len(data), *self.shapes[name][1:])

    def _remove_offset(self, name: str, offset: float) -> None:
        """The converter adds a norm's offset to its weight, and a back end would add it again."""
        self._places[name].change_values(lambda values: values - np.float32(offset))

    def _restore_log_rates(self, name: str) -> None:
        """The converter stores ``-exp(log_rates)``."""
        place, least = self._places[name], np.finfo(np.float32).tiny
        if not np.all(self.read(name) <= 0):
            raise self._metadata.damaged(f"its {place.entry.name} must have no positive numbers")
        place.change_values(lambda values: np.log(np.maximum(-values, least)))


def read_rows(entry: TensorEntry, rows: range) -> NDArray[np.uint8]:
    """Return some rows of a tensor as they lie in the file: ``[rows, bytes]``."""
    size = entry.format.size_of(math.prod(entry.shape[1:]))
    data = read_bytes(entry.path, entry.offset + rows.start * size, len(rows) * size)
    return data.reshape(len(rows), size)


def _find(shards: Shards, role: Role, roles: Mapping[str, Role]) -> _Place:
    stored, parts = role.stored, [role]
    if stored not in shards.tensors:
        stored, parts = _find_joined(shards, role, roles)
    entry, heights = shards.tensors[stored], [part.shape[0] for part in parts]
    stride, rest = sum(heights), role.shape[1:]
    # The converter drops some axes of length 1.
    expected = [size for size in (role.num_experts, stride, *rest) if size != 1]
    if [size for size in entry.shape if size != 1] != expected:
        raise shards.metadata.damaged(
            f"it has {stored} in the shape {list(entry.shape)}, but its metadata implies {expected}"
        )
    if math.prod(rest) % entry.format.chunk_values:
        raise shards.metadata.unsupported(f"{stored} in the type {entry.format.name}")
    entry = attrs.evolve(entry, shape=(role.num_experts * stride, *rest))
    return _Place(entry, role.shape[0], sum(heights[: parts.index(role)]), stride)


def _find_joined(shards: Shards, role: Role, roles: Mapping[str, Role]) -> tuple[str, list[Role]]:
    """Return the tensor that has this one's rows among those of others, and all that it has."""
    for joined, names in JOINED.items():
        if match := re.fullmatch(rf"(blk\.\d+)\.(?:{'|'.join(names)})\.(\w+)", role.stored):
            stored, *parts = (f"{match[1]}.{name}.{match[2]}" for name in (joined, *names))
            if stored in shards.tensors and roles.keys() >= {*parts}:
                return stored, [roles[part] for part in parts]
    raise shards.metadata.damaged(f"it lacks the tensor {role.stored}")


def _guesses_further_tokens(shards: Shards, name: str, num_layers: int) -> bool:
    """Say whether a tensor is in one of the layers that follow the model's own."""
    architecture = shards.metadata.require(Keys.General.ARCHITECTURE, str)
    end = shards.metadata.require(Keys.LLM.BLOCK_COUNT.format(arch=architecture), int)
    return name.startswith(tuple(f"blk.{number}." for number in range(num_layers, end)))

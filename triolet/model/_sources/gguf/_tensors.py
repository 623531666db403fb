"""Reads tensors from GGUF files, with what llama.cpp's converter did to them undone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import assert_never

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.model._sources._files import read_bytes
from triolet.model._sources._formats import StoredFormat
from triolet.model._sources.gguf._header import TensorEntry
from triolet.model._sources.gguf._shards import Shards
from triolet.model._sources.gguf._types import can_widen
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Attention, GatedMlp, Sublayer
from triolet.model._spec._weights import Linear, RmsNorm

EMBEDDING, HEAD = "token_embd", "output"
# These tensors are settings, and go into the config. Each divides the frequencies of RoPE.
ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}


class GgufSource:
    """The tensors that an architecture needs, under the names and in the order that it uses.

    Args:
        interleaves: Whether the converter reordered the rows of each query head and key head, so
            that the two dimensions that RoPE turns together are neighbours.

    Raises:
        StartupError: Unless the files have exactly those tensors, in the right shapes.
    """

    def __init__(self, shards: Shards, architecture: Architecture, interleaves: bool) -> None:
        self.files, self._metadata = shards.paths, shards.metadata
        self.shapes = dict(architecture.tensor_shapes())
        self._entries: dict[str, TensorEntry] = {}
        modules = dict(_name_modules(architecture))
        for name, shape in self.shapes.items():
            module, _, kind = name.rpartition(".")
            self._entries[name] = _find(shards, f"{modules[module]}.{kind}", shape)
            self.check(name)
        used = {entry.name for entry in self._entries.values()}
        if unused := sorted(shards.tensors.keys() - used - ROPE_TENSORS.keys()):
            raise self._metadata.unsupported(f"the tensor {unused[0]!r}")
        for norm in architecture.norms:
            if norm.offset and (name := norm.weight or ""):
                self._entries[name] = _without_offset(self._entries[name], norm.offset)
        self._interleaved_heads = {  # The size of a head, for each tensor that was reordered.
            f"{module}.{kind}": attention.head_dim
            for attention in (architecture.attentions if interleaves else ())
            for module, _ in attention.qkv.parts[:2]
            for kind in ("weight", "bias")
        }

    def check(self, name: str) -> None:
        entry = self._entries[name]
        if not can_widen(entry.format):
            what = f"{entry.name} in the type {entry.format.name}"
            raise self._metadata.unsupported(what, "use another quantization, such as Q4_K_M")

    def format_of(self, name: str) -> StoredFormat:
        return self._entries[name].format

    def read_stored(self, name: str, start: int, stop: int | None) -> NDArray[np.uint8]:
        entry = self._entries[name]
        rows = range(entry.shape[0])[start:stop]
        if (size := self._interleaved_heads.get(name)) is None:
            return read_rows(entry, rows)
        whole_heads = range(rows.start - rows.start % size, rows.stop + -rows.stop % size)
        order = np.arange(len(whole_heads)).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
        return read_rows(entry, whole_heads)[order[rows.start % size :][: len(rows)]]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        data = self.read_stored(name, start, stop)
        return self.format_of(name).widen(data).reshape(len(data), *self.shapes[name][1:])


def read_rows(entry: TensorEntry, rows: range) -> NDArray[np.uint8]:
    """Return some rows of a tensor as they lie in the file: ``[rows, bytes]``."""
    size = entry.format.size_of(math.prod(entry.shape[1:]))
    data = read_bytes(entry.path, entry.offset + rows.start * size, len(rows) * size)
    return data.reshape(len(rows), size)


def _find(shards: Shards, name: str, shape: tuple[int, ...]) -> TensorEntry:
    if (entry := shards.tensors.get(name)) is None:
        raise shards.metadata.damaged(f"it lacks the tensor {name}")
    if entry.shape != shape:
        raise shards.metadata.damaged(
            f"it has {name} in the shape {list(entry.shape)}, but its metadata implies "
            f"{list(shape)}"
        )
    return entry


def _without_offset(entry: TensorEntry, offset: float) -> TensorEntry:
    """The converter adds a norm's offset to its weight, and a back end would add it again."""
    stored = entry.format
    shifted = attrs.evolve(stored, widen=lambda data: stored.widen(data) - np.float32(offset))
    return attrs.evolve(entry, format=shifted)


def _name_modules(architecture: Architecture) -> Iterator[tuple[str, str]]:
    """Pair each module with its name in GGUF, which goes by its role and not by its family."""
    yield from _pair(architecture.head, HEAD)
    yield from _pair(architecture.embedding, EMBEDDING)  # It comes later, for a head that is tied.
    yield from _pair(architecture.final_norm, "output_norm")
    for number, layer in enumerate(architecture.layers):
        for sublayer in layer.mixer, layer.feed_forward:
            yield from ((ours, f"blk.{number}.{name}") for ours, name in _name_parts(sublayer))


def _name_parts(sublayer: Sublayer) -> Iterator[tuple[str, str]]:
    match sublayer:
        case Attention(qkv=qkv):
            names = ["attn_qkv"] if len(qkv.parts) == 1 else ["attn_q", "attn_k", "attn_v"]
            query_norm, key_norm = sublayer.query_norm, sublayer.key_norm
            yield from _pair(sublayer.input_norm, "attn_norm")
            yield from _pair(qkv, *names)
            yield from _pair(query_norm, "attn_q_norm")
            yield from _pair(key_norm, "attn_k_norm")
            yield from _pair(sublayer.output, "attn_output")
            yield from _pair(sublayer.output_norm, "post_attention_norm")
        case GatedMlp(gate_up=gate_up):
            names = ["ffn_up"] if len(gate_up.parts) == 1 else ["ffn_gate", "ffn_up"]
            yield from _pair(sublayer.input_norm, "ffn_norm")
            yield from _pair(gate_up, *names)
            yield from _pair(sublayer.down, "ffn_down")
            yield from _pair(sublayer.output_norm, "post_ffw_norm")
        case _:
            assert_never(sublayer)


def _pair(part: Linear | RmsNorm | None, *names: str) -> Iterator[tuple[str, str]]:
    if isinstance(part, Linear):
        yield from zip((module for module, _ in part.parts), names, strict=True)
    elif part is not None and part.weight:
        yield part.weight.removesuffix(".weight"), names[0]

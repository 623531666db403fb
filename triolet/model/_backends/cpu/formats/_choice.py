"""Chooses the format that each of a model's weights is packed in."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TypeAlias

import attrs

from triolet.model._backends.cpu.formats._bfloat16 import BFLOAT16
from triolet.model._backends.cpu.formats._int8 import INT8
from triolet.model._backends.cpu.formats._levels import level_format
from triolet.model._backends.cpu.formats._panels import STRIP, PackedFormat
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._formats import StoredFormat
from triolet.model._spec._layers import Linear

Formats: TypeAlias = Mapping[Linear, Mapping[Linear, PackedFormat]]
"""Cuts each weight into *matrices*, which are runs of its parts that have one format."""


def choose_formats(checkpoint: Checkpoint, quantize: str | None) -> Formats:
    """Keep each quantized tensor as it is if there are kernels for it, and convert the others."""
    converted = INT8 if quantize else BFLOAT16

    def format_of(part: tuple[str, int]) -> PackedFormat:
        return _own_format(checkpoint.source.format_of(f"{part[0]}.weight")) or converted

    def cut(linear: Linear) -> Mapping[Linear, PackedFormat]:
        runs = itertools.groupby(linear.parts, format_of)
        matrices = {attrs.evolve(linear, parts=tuple(parts)): packed for packed, parts in runs}
        *earlier, _ = matrices
        # Two formats can't share a strip, and int8 can't share its inputs.
        if any(each.outputs % STRIP or INT8 in matrices.values() for each in earlier):
            return {linear: converted}
        return matrices

    return {linear: cut(linear) for linear in checkpoint.architecture.linears}


def _own_format(stored: StoredFormat) -> PackedFormat | None:
    if stored.chunk_values == 1:
        return None
    from triolet.model._backends.cpu.formats._gguf_types import GGUF_TYPES  # It imports `gguf`.

    return next((level_format(kind) for kind in GGUF_TYPES if kind.name == stored.name), None)

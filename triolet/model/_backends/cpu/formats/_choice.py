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
from triolet.model._spec._layers import Experts
from triolet.model._spec._weights import Linear

Formats: TypeAlias = Mapping[Linear, Mapping[Linear, PackedFormat]]
"""Cuts each weight into *matrices*, which are runs of its parts that have one format."""


def choose_formats(checkpoint: Checkpoint, quantize: str | None) -> Formats:
    """Keep each quantized tensor as it is if there are kernels for it, and convert the others."""
    model = checkpoint.architecture
    routers = {each.router for each in model.sublayers_of(Experts)}  # Rounding changes choices.
    return {
        linear: _cut(checkpoint, linear, INT8 if quantize and linear not in routers else BFLOAT16)
        for linear in model.linears
    }


def _cut(
    checkpoint: Checkpoint, linear: Linear, converted: PackedFormat
) -> Mapping[Linear, PackedFormat]:
    def format_of(part: tuple[str, int]) -> PackedFormat:
        return _own_format(checkpoint.source.format_of(f"{part[0]}.weight")) or converted

    matrices, rest = {}, linear.parts
    for packed, run in itertools.groupby(linear.parts, format_of):
        matrix = attrs.evolve(linear, parts=tuple(run))
        if matrix.parts != rest and matrix.outputs % STRIP:  # Two formats can't share a strip.
            matrices[attrs.evolve(linear, parts=rest)] = converted
            break
        matrices[matrix], rest = packed, rest[len(matrix.parts) :]
    # int8 overwrites the floats that it encodes, so no other format can follow it.
    return {linear: converted} if INT8 in matrices.values() else matrices


def _own_format(stored: StoredFormat) -> PackedFormat | None:
    if stored.chunk_values == 1:
        return None
    from triolet.model._backends.cpu.formats._gguf_types import GGUF_TYPES  # It imports `gguf`.

    return next((level_format(kind) for kind in GGUF_TYPES if kind.name == stored.name), None)

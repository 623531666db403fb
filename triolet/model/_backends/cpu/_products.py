"""Matrix products, each of which goes to the kernels of its own weight's format.

In these kernels, *inputs* has the encoded inputs of every format that the model uses, and a
product's ``format`` is an index into it.
"""

from __future__ import annotations

from typing import Any

from triolet.model._backends.cpu._state import NOTHING
from triolet.model._backends.cpu.formats._bfloat16 import BFLOAT16
from triolet.model._backends.cpu.formats._int8 import INT8
from triolet.model._backends.cpu.formats._panels import STRIP, Floats, Words, first_word, share
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, spliced
from triolet.model._native._llvm import by_class
from triolet.model._native._vector import LANES

FORMATS = {each.name: each for each in (BFLOAT16, INT8)}

_BAND = 64  # The most rows of one work item, whose inputs should stay in the L2 cache.

_pack_row = by_class({each.inputs: each.pack_row for each in FORMATS.values()})
_unpack_row = by_class({each.inputs: each.unpack_row for each in FORMATS.values()})
_encode = by_class({each.inputs: each.encode for each in FORMATS.values()})
_multiply_strip = by_class({each.inputs: each.multiply_strip for each in FORMATS.values()})


def pack(inputs: Any, weights: Words, product: Any, first: int, rows: Floats) -> None:
    """Pack a weight's padded *rows*, which are overwritten, as the outputs from *first* on."""
    for i in range(len(rows)):
        _pack_row(inputs, product.format, weights, first_word(product, first + i), rows[i])


@inline
def unpack(inputs: Any, weights: Words, product: Any, output: int, row: Floats) -> None:
    """Read one padded row of a weight back."""
    _unpack_row(inputs, product.format, weights, first_word(product, output), row)


@inline
def encode(inputs: Any, product: Any, row: int, source: Floats, size: int) -> None:
    """Make ``source[:size]`` a row of the product's inputs. The source is overwritten."""
    for i in range(size, product.inputs):
        source[i] = 0
    _encode(inputs, product.format, row, source, product.inputs)


@inline
def count_items(product: Any, num_rows: int) -> int:
    return int((num_rows + _BAND - 1) // _BAND * (product.outputs // STRIP))


@spliced
def multiply(
    inputs: Any, weights: Words, biases: Floats, out: Floats, product: Any, num_rows: int, item: int
) -> None:
    """Compute one work item of ``out = inputs @ weight.T + bias``."""
    band, strip = divmod(item, product.outputs // STRIP)
    first, rows = share(0, num_rows, band, (num_rows + _BAND - 1) // _BAND)
    column, end = strip * STRIP, first + rows
    _multiply_strip(inputs, product.format, weights, out, product, column, first, end)
    if product.bias != NOTHING:
        for row in range(first, end):
            for i in range(column, column + STRIP, LANES):
                v.store(out, (row, i), v.load(out, (row, i)) + v.load(biases, product.bias + i))

"""Checks a CPU's dot-product instructions against plain arithmetic before they are relied on."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from triolet.model._backends.cpu.formats._bfloat16 import BFLOAT16
from triolet.model._backends.cpu.formats._panels import PackedFormat
from triolet.model._native import _jit
from triolet.model._native import _tiles as tiles
from triolet.model._native._dot_products import (
    DOT_FEATURES,
    INT8_LINES,
    ZERO_POINT,
    float_input_type,
)
from triolet.model._native._vector import LANES

_logger = logging.getLogger("triolet")


def check_dot_products(formats: Collection[PackedFormat]) -> None:
    """Give up all special instructions if one that a model would use computes wrongly."""
    try:
        # Attention multiplies bfloat16, whatever the formats of the weights are.
        if float_input_type() is np.uint16 and not _bfloat16_is_right():
            raise ArithmeticError("bfloat16 came out wrong")
        if set(formats) != {BFLOAT16} and not _int8_is_right():
            raise ArithmeticError("int8 came out wrong")
    except Exception as error:  # Also whatever an LLVM that lacks the instruction raises.
        _logger.warning("using slower kernels, since this CPU's dot products failed: %r", error)
        _jit.CPU_FEATURES -= DOT_FEATURES


def _bfloat16_is_right() -> bool:
    w, x = np.arange(-9, 55, dtype=np.float32).reshape(-1, 2), np.array([3, -0.5], np.float32)
    halves = [(it.view(np.uint32) >> 16).astype(np.uint16) for it in (w, x)]
    return np.array_equal(_run(_probe_bfloat16, *halves), 2 * w[:LANES] @ x)


def _int8_is_right() -> bool:
    w = np.arange(INT8_LINES * LANES * 4).reshape(-1, LANES, 4) * 37 % 255 - 127
    w += ZERO_POINT
    x = np.arange(INT8_LINES * 4, dtype=np.int8).reshape(-1, 4) * 7 % 41 - 20
    result = _run(_probe_int8, w.astype(np.uint8), x).view(np.int32)
    return np.array_equal(result, 2 * np.einsum("lob,lb->o", w, x))


def _run(probe: Any, w: Any, x: Any) -> Any:
    out = np.zeros((1, 2 * LANES), np.float32)
    arguments = w.view(np.int32).ravel(), x.reshape(1, 1, -1), out
    _jit.compiled(probe, *arguments)(*arguments)
    return out[0, :LANES]


def _twice(multiply_add: Any) -> Any:
    @tiles.for_any_rows(1)
    def tile(zeros: Any, weights: Any, x: Any, out: Any) -> None:
        once = multiply_add(weights, (0, 0), x, (0, 0, 0), zeros)
        tiles.store_tile(out, (0, 0), multiply_add(weights, (0, 0), x, (0, 0, 0), once))

    return tile


_twice_bfloat16, _twice_int8 = _twice(tiles.multiply_add), _twice(tiles.multiply_add_int8)


def _probe_bfloat16(weights: Any, x: Any, out: Any) -> None:
    _twice_bfloat16(1, weights, x, out)


def _probe_int8(weights: Any, x: Any, out: Any) -> None:
    _twice_int8(1, weights, x, out)

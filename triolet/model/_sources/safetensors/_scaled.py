"""Tensors in FP8 and MXFP4, whose scales are in a second tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError
from triolet.model._sources._files import unreadable
from triolet.model._sources._formats import StoredFormat
from triolet.model._sources.safetensors._tensor import FLOATS, Entry, Tensor

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def _list_fp8_values() -> NDArray[np.float32]:
    """A byte is a sign, four bits of exponent and three of fraction. All ones is NaN."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


FP8 = StoredFormat("F8_E4M3", 1, 1, _list_fp8_values().take)


def check_quantization(config: Mapping[str, Any]) -> None:
    """Raise `StartupError` if the config names a quantization that this module can't undo."""
    settings = _settings(config)
    method = settings.get("quant_method")
    if method == "compressed-tensors":  # With a transform, the weights expect rotated inputs.
        is_plain = not settings.get("transform_config")
        if is_plain and settings.get("format") == "float-quantized":
            return
    if config.get("quantization_config") and method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        raise StartupError(
            f"the checkpoint is already quantized, with {method!r}; use a GGUF file, or the "
            "original checkpoint with --quantize int8 to make it smaller"
        )


def open_fp8(values: Entry, scales: Entry, config: Mapping[str, Any]) -> Tensor:
    """Open a matrix, or a stack of them, that has a scale for each rectangle of its values."""
    *stack, height, width = values.shape
    count, stored = math.prod(stack), values.open(len(stack) + 1)
    # There may be one scale for a whole matrix, or one for each row.
    down, across = (*scales.shape[len(stack) :], 1, 1)[:2]
    rectangle = _find_rectangle((height, width), (down, across), config)
    if not rectangle or math.prod(scales.shape) != count * down * across:
        raise unreadable(scales.path, f"{scales.name} can't be the scales of {values.name}")
    if scales.dtype not in FLOATS:
        raise StartupError(
            f"{scales.path} stores {scales.name} as {scales.dtype}, which is not supported for "
            "scales; use a GGUF file, or the original checkpoint"
        )
    (tall, wide), table = rectangle, attrs.evolve(scales, shape=(count * down, across)).open()

    def read(rows: range) -> NDArray[np.float32]:
        matrix, row = np.divmod(np.array(rows), height)
        places = matrix * down + row // tall
        own = table.read(range(places[0], places[-1] + 1))[places - places[0]]
        factors: NDArray[np.float32] = own.repeat(wide, axis=1)[:, :width]
        return FP8.widen(stored.read_stored(rows)) * factors

    return attrs.evolve(stored, format=FP8, read=read)


def _find_rectangle(
    shape: tuple[int, int], grid: tuple[int, int], config: Mapping[str, Any]
) -> list[int] | None:
    """Return the height and the width of the values that share a scale.

    The last rectangles may be cut short. Only the config can say so, and it has two places for it.
    """
    settings = _settings(config)
    stated = [settings.get("weight_block_size")]
    for group in _object(settings.get("config_groups")).values():
        stated.append(_object(_object(group).get("weights")).get("block_structure"))
    for each in stated:
        match each:
            case [int(tall), int(wide)] if min(each) > 0:
                if grid == (math.ceil(shape[0] / tall), math.ceil(shape[1] / wide)):
                    return [tall, wide]
    if all(count and size % count == 0 for size, count in zip(shape, grid, strict=True)):
        return [shape[0] // grid[0], shape[1] // grid[1]]
    return None


def open_mxfp4(blocks: Entry, scales: Entry) -> Tensor:
    """Open a stack of matrices in MXFP4, and give its bytes as a GGUF file would have them.

    Here each byte has two neighbouring values. In GGUF, each 32 values start with their scale, and
    the first 16 are the lower halves of the bytes that follow.
    """
    # Imported here, so that other models start without the `gguf` package.
    from triolet.model._sources.gguf._types import format_named

    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)
    if not fits or {blocks.dtype, scales.dtype} != {"U8"}:
        raise unreadable(scales.path, f"{scales.name} can't be the scales of {blocks.name}")
    mxfp4, nibbles, exponents = format_named("MXFP4"), blocks.open(2), scales.open(2)

    def read_stored(rows: range) -> NDArray[np.uint8]:
        first, last = nibbles.read_stored(rows).view("<u8").reshape(-1, 2).T
        even = (first & _LOW_NIBBLES) | (last & _LOW_NIBBLES) << 4
        odd = (first >> 4 & _LOW_NIBBLES) | (last & ~_LOW_NIBBLES)
        pairs = even.view(np.uint8) | odd.view(np.uint8).astype("<u2") << 8
        bundles = exponents.read_stored(rows).reshape(-1, 1), pairs.view(np.uint8).reshape(-1, 16)
        return np.hstack(bundles).reshape(len(rows), -1)

    return attrs.evolve(
        nibbles,
        shape=(nibbles.shape[0], scales.shape[-1] * mxfp4.chunk_values),
        format=mxfp4,
        read_stored=read_stored,
        read=lambda rows: mxfp4.widen(read_stored(rows)),
    )


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return _object(config.get("quantization_config"))


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}

"""Takes one tile through a tower."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from triolet._protocol import Floats
from triolet._units import MIB
from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders._pauses import cut, pause, pausing_with
from triolet.model._encoders.vision.towers._family import Family, Pixels

_PIECE_LINES = 64
# The most that is held at once, in float32. The tests hold these against what passes take.
_COPIES = 6  # Of the patches' vectors: the input, the layers' own, queries, keys, values and RoPE.
_PIECE_COPIES = 5  # Of the widest matrix's outputs, for one piece.
_ROUNDING_BYTES = 6 * MIB  # Attention's arrays are in huge pages.


class Tower:
    """The `Encoder` of a model that can see. It can run passes once `attach` gives it weights."""

    batch_tokens = 0

    def __init__(self, family: Family, skeleton: nn.Module, arithmetic: Arithmetic) -> None:
        self._family, self._arithmetic = family, arithmetic
        self._levels = _normalize_levels(family.processor)
        self._network: nn.Module | None = None
        matrices = (each for each in skeleton.modules() if isinstance(each, nn.Linear))
        self._widest = max(each.out_features for each in matrices)
        self._held_room: Tensor | None = None
        self.max_tokens = family.shape.max_tile_tokens

    def attach(self, network: nn.Module) -> None:
        self._network = network

    def hold_room(self, size: int) -> None:
        """Keep this much of a GPU's memory until the next pass, so that the pool can't take it."""
        self._held_room = torch.empty(size, dtype=torch.uint8, device=self._arithmetic.device)

    def close(self) -> None:
        self._network = self._held_room = None

    def pass_bytes(self, num_tokens: int) -> int:
        """On a GPU, main memory has only the pixels, a band of patches and the result."""
        shape, num_tokens = self._family.shape, min(num_tokens, self.max_tokens)
        token_values = 3 * shape.token_pixels + 2 * shape.outputs
        # Each thread may hold two copies of one band. Together, bands are at most the whole tile.
        band_tokens = min(num_tokens, self._arithmetic.crew.size * shape.max_columns)
        band_values = 2 * band_tokens * shape.token_patches * shape.patch_values
        on_host = 4 * (num_tokens * token_values + band_values) + MIB
        return on_host + self.network_bytes(num_tokens) * self._arithmetic.is_on_host

    def network_bytes(self, num_tokens: int) -> int:
        """Return the most that the network takes for one tile, wherever it runs."""
        shape = self._family.shape
        token_values = _COPIES * shape.token_patches * shape.width + 2 * shape.outputs
        piece_values = _PIECE_COPIES * self._arithmetic.piece_rows * self._widest
        num_pieces = math.ceil(num_tokens * shape.token_patches / self._arithmetic.piece_rows)
        num_busy = min(self._arithmetic.crew.size, num_pieces)
        return 4 * (num_tokens * token_values + num_busy * piece_values) + _ROUNDING_BYTES

    def encode(self, items: Sequence[Pixels], pause: Callable[[], None]) -> list[Floats]:
        self._held_room = None
        with pausing_with(pause):
            return [self._encode(item) for item in items]

    def _encode(self, item: Pixels) -> Floats:
        assert self._network is not None
        pixels = self._normalize(item.values)
        embeddings = self._family.embed(self._network, pixels, self._arithmetic)
        values = embeddings.to("cpu", torch.float32).contiguous().numpy()
        if not np.isfinite(values.sum()):
            raise FloatingPointError("the vision tower's result has NaN or infinity in it")
        result = array("f")
        result.frombytes(values.data.cast("B"))
        return result

    def _normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        result = np.empty((3, *pixels.shape[:2]), np.float32)
        for lines in cut(len(pixels), _PIECE_LINES):
            pause()
            for colour, levels in enumerate(self._levels):
                levels.take(pixels[lines, :, colour], out=result[colour, lines], mode="clip")
        return result


def _normalize_levels(processor: Any) -> NDArray[np.float32]:
    """Return what the library makes of each level of each colour: ``[3, 256]``."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        levels = processor.rescale(levels, processor.rescale_factor)
    if processor.do_normalize:
        levels = processor.normalize(levels, processor.image_mean, processor.image_std)
    return np.ascontiguousarray(levels[:, 0], np.float32)

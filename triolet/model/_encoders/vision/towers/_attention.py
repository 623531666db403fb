"""Attention among the patches of a tile, in fixed pieces."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders._pauses import pieces


def attend(heads: Tensor, windows: Sequence[tuple[int, int]], arithmetic: Arithmetic) -> Tensor:
    """Take ``[patches, 3, heads, head_size]`` to ``[patches, width]``.

    Each of *windows* is a range of patches that attend only to each other.
    """
    result = heads.new_empty(heads[:, 0].shape)
    queries, keys, values = heads.permute(1, 2, 0, 3)[:, None]  # [1, heads, patches, head_size]
    for start, stop in windows:
        seen = keys[:, :, start:stop], values[:, :, start:stop]
        rows = max(32, arithmetic.piece_rows**2 * 2 // (stop - start))
        for piece in pieces(stop, rows, start):
            attended = scaled_dot_product_attention(queries[:, :, piece], *seen)
            result[piece] = attended[0].transpose(0, 1)
    return result.flatten(1)

"""Attention among the patches of a tile, in fixed pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triolet._units import MIB
from triolet.model._encoders._crew import Crew
from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders._pauses import cut

_KERNEL_BYTES, _COMPILER_BYTES = 16 * MIB, 64 * MIB

Windows = Sequence[tuple[int, int]]
"""Ranges of patches that attend only to each other. Together they cover all patches, in order."""


class Attention(Protocol):
    """The attention of one layer in one pass."""

    def store(self, piece: slice, qkv: Sequence[Tensor], turns: Tensor | None) -> None:
        """Take in some patches. Several threads may do that at once.

        Args:
            qkv: Their queries, keys and values in float32, which are written over.
            turns: For each of them, the cosines and then the sines of its RoPE.
        """

    def attend(self) -> Tensor:
        """Once all have been stored, return ``[patches, heads, head_size]``."""


def _uses_kernel(arithmetic: Arithmetic) -> bool:
    """Our kernel is three times as fast as PyTorch's, but keeps keys and values in bfloat16."""
    return arithmetic.is_on_host and arithmetic.may_round


def estimate_kernel_bytes(arithmetic: Arithmetic) -> int:
    """Return what loading a tower's kernels takes, or compiling them, beyond the decoder's."""
    if not _uses_kernel(arithmetic):
        return 0
    from triolet.model._backends.cpu.formats import _int16
    from triolet.model._backends.cpu.sublayers import _patches

    modules = [_patches] if arithmetic.dtype.is_floating_point else [_patches, _int16]
    return sum(_KERNEL_BYTES if each.is_compiled() else _COMPILER_BYTES for each in modules)


def open_attention(
    windows: Windows, num_heads: int, head_size: int, arithmetic: Arithmetic
) -> Attention:
    if _uses_kernel(arithmetic):
        return _KernelAttention(windows, num_heads, head_size, arithmetic.crew)
    return _TorchAttention(windows, num_heads, head_size, arithmetic)


class _KernelAttention:
    def __init__(self, windows: Windows, num_heads: int, head_size: int, crew: Crew) -> None:
        from triolet.model._backends.cpu.sublayers._patches import PatchAttention  # It needs Numba.

        self._crew, self._inner = crew, PatchAttention(windows, num_heads, head_size, crew.size)

    def store(self, piece: slice, qkv: Sequence[Tensor], turns: Tensor | None) -> None:
        arrays = tuple(each.numpy() for each in qkv)
        self._inner.store(piece.start, arrays, None if turns is None else turns.numpy())

    def attend(self) -> Tensor:
        self._crew.share(self._inner.attend, self._inner.pieces)
        return torch.from_numpy(self._inner.results).transpose(0, 1)


class _TorchAttention:
    def __init__(
        self, windows: Windows, num_heads: int, head_size: int, arithmetic: Arithmetic
    ) -> None:
        self._windows, self._arithmetic = windows, arithmetic
        # On a CPU, PyTorch's attention is hardly faster in bfloat16, and compiles for each shape.
        dtype = torch.float32 if arithmetic.is_on_host else arithmetic.dtype
        shape = 3, num_heads, windows[-1][1], head_size
        self._heads = torch.empty(shape, dtype=dtype, device=arithmetic.device)

    def store(self, piece: slice, qkv: Sequence[Tensor], turns: Tensor | None) -> None:
        heads = torch.stack(
            [it.view(len(it), self._heads.shape[1], -1).transpose(0, 1) for it in qkv]
        )
        if turns is not None:
            (cosines, sines), (first, second) = turns.chunk(2, -1), heads[:2].chunk(2, -1)
            first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines
        self._heads[:, :, piece] = heads

    def attend(self) -> Tensor:
        num_pairs = 4 * self._arithmetic.piece_rows**2
        pieces = (
            (piece, slice(start, stop))
            for start, stop in self._windows
            for piece in cut(stop, max(32, num_pairs // (stop - start)), start)
        )
        self._arithmetic.crew.share(lambda both: self._attend(*both), pieces)
        return self._heads[0].transpose(0, 1)

    def _attend(self, piece: slice, window: slice) -> None:
        queries, keys, values = self._heads[:, None]  # [1, heads, patches, head_size]
        seen = keys[:, :, window], values[:, :, window]
        queries[:, :, piece] = scaled_dot_product_attention(queries[:, :, piece], *seen)

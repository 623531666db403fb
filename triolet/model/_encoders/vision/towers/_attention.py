"""Attention among the patches of a tile, in fixed pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from triolet._units import MIB
from triolet.model._encoders import _openmp
from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders._pauses import pause, pieces

_KERNEL_BYTES, _COMPILER_BYTES = 16 * MIB, 64 * MIB

Windows = Sequence[tuple[int, int]]
"""Ranges of patches that attend only to each other. Together they cover all patches, in order."""


class Attention(Protocol):
    """The attention of one layer in one pass."""

    def store(self, piece: slice, qkv: Tensor, turns: Tensor | None) -> None:
        """Take in some patches.

        Args:
            qkv: Their queries, keys and values, side by side and in float32. It is written over.
            turns: For each of them, the cosines and then the sines of its RoPE.
        """

    def attend(self) -> Tensor:
        """Once all have been stored, return ``[patches, heads, head_size]``."""


def _uses_kernel(arithmetic: Arithmetic) -> bool:
    """Our kernel is three times as fast as PyTorch's, but keeps keys and values in bfloat16."""
    return arithmetic.is_on_host and arithmetic.may_round and _openmp.IS_AVAILABLE


def estimate_kernel_bytes(arithmetic: Arithmetic) -> int:
    """Return what loading our kernel takes, or compiling it, beyond what the decoder's does."""
    if not _uses_kernel(arithmetic):
        return 0
    from triolet.model._backends.cpu.sublayers._patches import is_compiled

    return _KERNEL_BYTES if is_compiled() else _COMPILER_BYTES


def open_attention(
    windows: Windows, num_heads: int, head_size: int, arithmetic: Arithmetic
) -> Attention:
    if _uses_kernel(arithmetic):
        return _KernelAttention(windows, num_heads, head_size, arithmetic.num_threads)
    return _TorchAttention(windows, num_heads, head_size, arithmetic)


class _KernelAttention:
    def __init__(self, windows: Windows, num_heads: int, head_size: int, members: int) -> None:
        from triolet.model._backends.cpu.sublayers._patches import PatchAttention  # It needs Numba.

        self._members = members
        self._inner = PatchAttention(windows, num_heads, head_size, self._members)

    def store(self, piece: slice, qkv: Tensor, turns: Tensor | None) -> None:
        work = self._inner.store(piece.start, qkv.numpy(), None if turns is None else turns.numpy())
        _openmp.in_parallel(work, self._members)

    def attend(self) -> Tensor:
        for work in self._inner.attend():
            pause()
            _openmp.in_parallel(work, self._members)
        return torch.from_numpy(self._inner.results).transpose(0, 1)


class _TorchAttention:
    def __init__(
        self, windows: Windows, num_heads: int, head_size: int, arithmetic: Arithmetic
    ) -> None:
        self._windows, self._piece_pairs = windows, 8 * arithmetic.piece_rows**2
        # On a CPU, PyTorch's attention is hardly faster in bfloat16, and compiles for each shape.
        dtype = torch.float32 if arithmetic.is_on_host else arithmetic.dtype
        shape = 3, num_heads, windows[-1][1], head_size
        self._heads = torch.empty(shape, dtype=dtype, device=arithmetic.device)

    def store(self, piece: slice, qkv: Tensor, turns: Tensor | None) -> None:
        heads = qkv.view(len(qkv), *self._heads.shape[:2], -1).permute(1, 2, 0, 3)
        if turns is not None:
            (cosines, sines), (first, second) = turns.chunk(2, -1), heads[:2].chunk(2, -1)
            first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines
        self._heads[:, :, piece] = heads

    def attend(self) -> Tensor:
        queries, keys, values = self._heads[:, None]  # [1, heads, patches, head_size]
        for start, stop in self._windows:
            seen = keys[:, :, start:stop], values[:, :, start:stop]
            for piece in pieces(stop, max(32, self._piece_pairs // (stop - start)), start):
                queries[:, :, piece] = scaled_dot_product_attention(queries[:, :, piece], *seen)
        return self._heads[0].transpose(0, 1)

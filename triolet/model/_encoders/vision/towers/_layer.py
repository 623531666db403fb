"""Runs the parts of one of the library's layers on a few patches at a time.

A large image has thousands of patches. If they went through each part together, other replies
would wait for most of a second, and each part's result would take hundreds of megabytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from triolet.model._encoders._matrices import Arithmetic
from triolet.model._encoders._pauses import pieces
from triolet.model._encoders.vision.towers._attention import Windows, open_attention


class Layer(nn.Module):
    """Attention and then an MLP, each after a norm, and each added to the patches' vectors."""

    def __init__(
        self,
        *,
        norms: Sequence[nn.Module],
        inputs: Sequence[nn.Module],
        output: nn.Module,
        mlp: nn.Module,
        num_heads: int,
        arithmetic: Arithmetic,
    ) -> None:
        """The results of *inputs*, side by side, are the queries, the keys and the values."""
        super().__init__()
        self._norms, self._inputs = nn.ModuleList(norms), nn.ModuleList(inputs)
        self._output, self._mlp = output, mlp
        self._num_heads, self._arithmetic = num_heads, arithmetic

    def forward(
        self,
        hidden: Tensor,
        mask: None = None,
        *,
        cu_seqlens: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **unused: object,
    ) -> Tensor:
        """Take the arguments of the library's layers, and write the result over *hidden*.

        Args:
            cu_seqlens: The borders of the windows that attention stays within.
            position_embeddings: The cosines and sines of each patch's RoPE.
        """
        hidden = hidden.contiguous()
        patches = hidden.view(-1, hidden.shape[-1])
        borders = [0, len(patches)] if cu_seqlens is None else cu_seqlens.tolist()
        attended = self._attend(patches, list(itertools.pairwise(borders)), position_embeddings)
        for piece in pieces(len(patches), self._arithmetic.piece_rows):
            heads = attended[piece].to(
                self._arithmetic.dtype, memory_format=torch.contiguous_format
            )
            patches[piece].add_(self._output(heads.flatten(1)))
            patches[piece].add_(self._mlp(self._norms[1](patches[piece])))
        return hidden

    def _attend(self, patches: Tensor, windows: Windows, rope: Sequence[Tensor] | None) -> Tensor:
        head_size, turns = patches.shape[1] // self._num_heads, None
        attention = open_attention(windows, self._num_heads, head_size, self._arithmetic)
        room = patches.new_empty(self._arithmetic.piece_rows, 3 * patches.shape[1])
        for piece in pieces(len(patches), len(room)):
            normed = self._norms[0](patches[piece]).to(self._arithmetic.dtype)
            qkv = room[: len(normed)]
            for part, matrix in zip(qkv.chunk(len(self._inputs), 1), self._inputs, strict=True):
                part.copy_(matrix(normed))
            if rope is not None:  # The library has each cosine and each sine twice.
                turns = torch.cat([each[piece, : head_size // 2] for each in rope], 1)
            attention.store(piece, qkv, turns)
        return attention.attend()


class InPieces(nn.Module):
    """Runs a module that treats each few rows by themselves. The result is in float32."""

    def __init__(self, module: nn.Module, num_rows: int) -> None:
        super().__init__()
        self._module, self._num_rows = module, num_rows

    def forward(self, rows: Tensor) -> Tensor:
        ranges = pieces(len(rows), self._num_rows)
        return torch.cat([self._module(rows[each]) for each in ranges]).float()

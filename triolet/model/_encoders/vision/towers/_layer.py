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
from triolet.model._encoders._pauses import cut
from triolet.model._encoders.vision.towers._attention import open_attention
from triolet.model._encoders.vision.towers._family import TowerShape

_PLAIN = torch.contiguous_format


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
        windows, size = list(itertools.pairwise(borders)), patches.shape[1] // self._num_heads
        attention = open_attention(windows, self._num_heads, size, self._arithmetic)
        crew, pieces = self._arithmetic.crew, cut(len(patches), self._arithmetic.piece_rows)

        def begin(piece: slice) -> None:
            turns = None
            if position_embeddings is not None:  # The library has each of their values twice.
                turns = torch.cat([each[piece, : size // 2] for each in position_embeddings], 1)
            attention.store(piece, self._project(patches[piece]), turns)

        crew.share(begin, pieces)
        attended = attention.attend()
        crew.share(lambda piece: self._finish(patches[piece], attended[piece]), pieces)
        return hidden

    def _project(self, patches: Tensor) -> list[Tensor]:
        normed = self._norms[0](patches).to(self._arithmetic.float_type)
        results = (matrix(normed) for matrix in self._inputs)
        parts = (part for each in results for part in each.split(patches.shape[1], 1))
        return [part.to(torch.float32, memory_format=_PLAIN, copy=True) for part in parts]

    def _finish(self, patches: Tensor, attended: Tensor) -> None:
        heads = attended.to(self._arithmetic.float_type, memory_format=_PLAIN)
        patches.add_(self._output(heads.flatten(1)))
        patches.add_(self._mlp(self._norms[1](patches)))


class InPieces(nn.Module):
    """Runs a module that makes one position's embedding of each few patches."""

    def __init__(self, module: nn.Module, shape: TowerShape, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._module, self._shape, self._arithmetic = module, shape, arithmetic

    def forward(self, patches: Tensor) -> Tensor:
        groups = patches.view(-1, self._shape.token_patches, patches.shape[1])
        result = patches.new_empty(len(groups), self._shape.outputs)
        self._arithmetic.crew.share(
            lambda piece: result[piece].copy_(self._module(groups[piece].flatten(0, 1))),
            cut(len(groups), self._arithmetic.piece_rows),
        )
        return result

"""Gives faster matrices to BERT and its kin, which most text encoders are.

Other networks keep the library's, since their code may look at a matrix's weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from triolet.model._encoders._matrices import Arithmetic, make_matrix
from triolet.model._encoders._pauses import cut, pause

_LAYER_CLASSES = "BertLayer", "RobertaLayer", "XLMRobertaLayer", "MPNetLayer"


def find_matrices(network: nn.Module) -> list[str]:
    """Return the paths of the modules that `replace_matrices` replaces."""
    return [
        path
        for prefix, layer in _find_layers(network)
        for path, module in layer.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear)
    ]


def replace_matrices(network: nn.Module, arithmetic: Arithmetic) -> None:
    for path in find_matrices(network):  # Each one's weights are freed before the next is packed.
        network.set_submodule(path, _Batched(network.get_submodule(path), arithmetic))
    for _, layer in _find_layers(network):
        part = layer.intermediate
        part.intermediate_act_fn = part.dense.matrix.absorb(part.intermediate_act_fn)
        if isinstance(part.intermediate_act_fn, nn.Identity):  # Its result goes to a matrix.
            part.dense.result_type = arithmetic.dtype


def _find_layers(network: nn.Module) -> list[tuple[str, Any]]:
    return [each for each in network.named_modules() if type(each[1]).__name__ in _LAYER_CLASSES]


class _Batched(nn.Module):
    """Pauses, and takes a batch of any size through a `Matrix`."""

    def __init__(self, linear: Any, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.matrix = make_matrix(linear.weight.data, linear.bias.data, arithmetic)
        self.result_type = torch.float32
        self._piece_rows = arithmetic.piece_rows

    def forward(self, inputs: Tensor) -> Tensor:
        rows, results = inputs.flatten(0, -2), []
        for piece in cut(len(rows), self._piece_rows):
            pause()
            results.append(self.matrix(rows[piece]))
        joined: Tensor = results[0] if len(results) == 1 else torch.cat(results)
        return joined.to(self.result_type).view(*inputs.shape[:-1], -1)

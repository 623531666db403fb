"""Reads a tower's weights into the library's modules."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from triolet.model._encoders._matrices import Arithmetic, make_matrix
from triolet.model._sources._checkpoint import check_tensor
from triolet.model._sources._source import TensorSource, pieces


def check_weights(skeleton: nn.Module, source: TensorSource) -> None:
    for name, weight in skeleton.named_parameters("model"):
        check_tensor("the model", source, name, tuple(weight.shape))


def count_weight_bytes(skeleton: nn.Module, arithmetic: Arithmetic) -> list[int]:
    """Return the size of each weight, once it is loaded."""
    scales = 0 if arithmetic.dtype.is_floating_point else 4 / 64
    matrix_bytes = arithmetic.dtype.itemsize + scales
    return [
        math.ceil(weight.numel() * (matrix_bytes if isinstance(module, nn.Linear) else 4))
        for module in skeleton.modules()
        for weight in module.parameters(recurse=False)
    ]


def load_weights(
    network: nn.Module,
    source: TensorSource,
    arithmetic: Arithmetic,
    check_cancelled: Callable[[], None],
) -> None:
    """Fill in a skeleton's weights, and put a `Matrix` in the place of each ``nn.Linear``."""
    for path, module in list(network.named_modules()):
        weights = {
            name: _read(source, f"model.{path}.{name}", _choose_type(module, arithmetic))
            for name, _ in module.named_parameters(recurse=False)
        }
        if isinstance(module, nn.Linear):
            matrix = make_matrix(weights["weight"], weights.get("bias"), arithmetic)
            network.set_submodule(path, matrix)
        else:
            for name, weight in weights.items():
                setattr(module, name, nn.Parameter(weight, requires_grad=False))
        check_cancelled()
    network.eval().to(arithmetic.device)


def _choose_type(module: nn.Module, arithmetic: Arithmetic) -> torch.dtype:
    return arithmetic.float_type if isinstance(module, nn.Linear) else torch.float32


def _read(source: TensorSource, name: str, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(source.shapes[name], dtype=dtype)
    for start, stop in pieces(source.shapes[name]):
        tensor[start:stop] = torch.from_numpy(source.read(name, start, stop))
    return tensor

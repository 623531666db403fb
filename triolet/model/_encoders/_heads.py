"""What turns the vectors of a text's tokens into its embedding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from triolet._errors import StartupError

_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")


def _weighted_mean(vectors: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, len(vectors) + 1, dtype=vectors.dtype)
    return weights @ vectors[start:] / weights.sum()


POOLINGS: Mapping[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda vectors, start: vectors[start],
    "lasttoken": lambda vectors, start: vectors[-1],
    "max": lambda vectors, start: vectors[start:].amax(0),
    "mean": lambda vectors, start: vectors[start:].mean(0),
    "mean_sqrt_len_tokens": lambda vectors, start: (
        vectors[start:].sum(0) / (len(vectors) - start) ** 0.5
    ),
    "weightedmean": _weighted_mean,
}
"""Each takes ``[tokens, hidden_size]``, and the position of the first token that counts."""


class Normalize(nn.Module):
    """Scales each vector to a length of 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Dense(nn.Module):
    """A matrix and an activation, perhaps with the input added to the result."""

    def __init__(self, settings: Mapping[str, Any], weights: Path) -> None:
        super().__init__()
        inputs, outputs = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(inputs, outputs, settings.get("bias", True), dtype=torch.float32)
        self.activation = make_activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual") and inputs == outputs:
            self.residual = nn.Identity()
        elif settings.get("use_residual"):
            self.residual = nn.Linear(inputs, outputs, bias=False, dtype=torch.float32)
        self.load_state_dict(safetensors.torch.load_file(weights))
        self.requires_grad_(False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


def make_activation(class_name: str) -> nn.Module:
    """Look it up in a list, since importing what a file names would run any code at all."""
    name = class_name.rpartition(".")[2]
    if not class_name.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise StartupError(
            f"its activation {class_name} is not one of PyTorch's {', '.join(_ACTIVATIONS)}"
        )
    activation: nn.Module = getattr(nn, name)()
    return activation

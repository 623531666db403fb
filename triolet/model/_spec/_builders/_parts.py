"""Describes single weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from triolet.model._spec._config import Config
from triolet.model._spec._weights import Linear, RmsNorm

T = TypeVar("T")

ByLayer = Callable[[int], T]
"""A function from a layer's number, which starts at 0, to something about that layer."""


def rms_norm(config: Config, module: str | None, size: int = 0, offset: float = 0) -> RmsNorm:
    """Describe a norm, by default of the residual stream. With no *module*, it has no weight."""
    epsilon = config.with_defaults(rms_norm_eps=1e-6).number("rms_norm_eps")
    weight = module and f"{module}.weight"
    return RmsNorm(weight, size or config.count("hidden_size"), epsilon, offset)


def linear(
    parent: str, parts: dict[str, int], inputs: int, bias: bool = False, num_experts: int = 1
) -> Linear:
    modules = tuple((f"{parent}.{name}", size) for name, size in parts.items())
    return Linear(modules, inputs, bias, num_experts)

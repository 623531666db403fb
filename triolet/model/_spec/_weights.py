"""The three kinds of weight that layers are made of.

Weights go by the names that ``transformers`` gives them in a model of text alone. A source that
stores them under other names, or in another arrangement, translates.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import attrs

Shapes: TypeAlias = Iterator[tuple[str, tuple[int, ...]]]


@attrs.frozen(cache_hash=True)
class Linear:
    """One matrix product, whose weight is several of the checkpoint's stacked by rows.

    With *num_experts*, it stands for that many products of one shape. Each part's tensor then has
    the rows of the first expert, followed by those of the second, and so on.
    """

    parts: tuple[tuple[str, int], ...]  # Each module's name, and its number of outputs.
    inputs: int
    bias: bool = False
    num_experts: int = 1

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def tensor_shapes(self) -> Shapes:
        for module, outputs in self.parts:
            yield f"{module}.weight", (self.num_experts * outputs, self.inputs)
            if self.bias:
                yield f"{module}.bias", (self.num_experts * outputs,)


@attrs.frozen(cache_hash=True)
class RmsNorm:
    """Computes ``x / root_mean_square(x) * (weight + offset) * scale``."""

    weight: str | None  # The tensor's name. None stands for a weight of ones.
    size: int
    epsilon: float
    offset: float = 0
    scale: float = 1

    def tensor_shapes(self) -> Shapes:
        if self.weight is not None:
            yield self.weight, (self.size,)


@attrs.frozen(cache_hash=True)
class Parameter:
    """A small tensor that a layer uses in a way of its own. It is kept in float32."""

    name: str
    shape: tuple[int, ...]

    def tensor_shapes(self) -> Shapes:
        yield self.name, self.shape


Weight: TypeAlias = Linear | RmsNorm | Parameter

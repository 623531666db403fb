"""Reads from a model's attention mask which positions a token sees.

Some models say nothing else about their window. The library describes a mask by a function of two
positions, so we can ask about the far end of the context without building a mask that large.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import attrs
import torch
from torch import Tensor

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Says if a query sees a key, given the batch row, the head, and the positions of the two."""

Position = TypeVar("Position", int, Tensor)


@attrs.frozen
class Sight:
    """A token sees its own position and an unbroken run of those before it.

    That run is a window of *size* positions. If *is_chunked*, the text is cut into chunks of that
    size instead, and a token sees only its own chunk.
    """

    size: int
    is_chunked: bool = False

    def first_seen(self, position: Position) -> Position:
        """Return where the run starts, which for a window may be below 0."""
        return position - (position % self.size if self.is_chunked else self.size - 1)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return ``[queries, keys]`` booleans, given the positions of each."""
        return (keys <= queries[:, None]) & (keys >= self.first_seen(queries)[:, None])


def recognize(
    mask: MaskFunction, likely_size: int | None, context: int, device: torch.device
) -> Sight | None:
    """Return the sight that agrees with *mask*, or None if it is of some other kind.

    Args:
        likely_size: What the size of its window or its chunks would be, if it has any.
    """
    size = likely_size or context
    edges = [0, size, 2 * size, context, *(2**power for power in range(context.bit_length()))]
    near_edges = {edge + offset for edge in edges for offset in (-2, -1, 0, 1)}
    positions = torch.tensor([it for it in near_edges if 0 <= it < context], device=device)
    zero = positions.new_zeros(1, 1)
    seen = mask(zero, zero, positions[:, None], positions[None, :])
    for sight in Sight(context), Sight(size), Sight(size, is_chunked=True):
        if (seen == sight.sees(positions, positions)).all():
            return sight
    return None

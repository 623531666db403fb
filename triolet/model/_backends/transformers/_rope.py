"""Keeps a model's rotary positions from following the longest text in a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def pin_long_rope(model: nn.Module, context: int) -> None:
    """Make LongRoPE choose its frequencies by the context that is served, as our families do.

    The library chooses them by the largest position in a pass. So one request's length would
    change another's reply, and a text's cached keys would stop fitting its queries as it grew.
    """
    for module in model.modules():
        if "longrope" in str(getattr(module, "rope_type", "")):  # It may have one for each layer.
            module.forward = _with_position(module.forward, context - 1)


def _with_position(forward: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Have a rotary module compute the angles of one more position, and then drop them."""

    def pinned(x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
        extra = torch.full_like(position_ids[..., :1], position)
        angles = forward(x, torch.cat([position_ids, extra], dim=-1), *args, **options)
        if isinstance(angles, Tensor):  # Complex numbers, in place of cosines and sines.
            return angles[..., :-1, :]
        return tuple(each[..., :-1, :] for each in angles)

    return pinned

"""Rotary positions, with the scalings that stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from triolet._errors import StartupError
from triolet.model._spec._architecture import Rope

Parameters = Mapping[str, Any]  # A config, with its RoPE settings laid over it.


def rope_kind(rope: Parameters) -> str:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return "longrope" if "long_factor" in rope else str(kind)  # Phi-3 has had three names for it.


def context_range(rope: Parameters) -> tuple[int, int]:
    """The context to serve by default, and the longest that the model was made for."""
    longest = int(rope["max_position_embeddings"])
    original = int(rope.get("original_max_position_embeddings") or longest)
    if rope_kind(rope) == "yarn":  # Qwen's instructions add the scaling and leave the length.
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    # LongRoPE has other frequencies for long texts, which are worse for short ones. Keys in a
    # cache can't change as their text grows, so the context that is served decides.
    return original if rope_kind(rope) == "longrope" else longest, longest


def make_rope(rope: Parameters, head_dim: int, max_context: int) -> Rope:
    size, theta = int(head_dim * rope.get("partial_rotary_factor", 1)), float(rope["rope_theta"])
    if size % 2 or not 0 < size <= head_dim:
        raise ValueError(f"RoPE can't turn {size} of {head_dim} dimensions")
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    original = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    factor = float(rope.get("factor") or rope["max_position_embeddings"] / original)
    stretch, scale = math.log(max(factor, 1)), 1.0

    def pair_that_turns(times: float) -> float:
        """In the original context."""
        return size / 2 * math.log(original / (times * math.tau), theta)

    match kind := rope_kind(rope):
        case "default" | "dynamic":  # The second is the first within the model's own context.
            pass
        case "linear":
            frequencies /= factor
        case "llama3":  # Slows the long waves, keeps the short ones, and blends those between.
            turns = frequencies * original / math.tau
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / factor
        case "yarn":  # The same idea, blended by the pair's index.
            first = pair_that_turns(rope.get("beta_fast") or 32)
            last = pair_that_turns(rope.get("beta_slow") or 1)
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
            frequencies *= 1 - slowed + slowed / factor
            scale = 1 + 0.1 * stretch
            if (own := rope.get("mscale")) and (common := rope.get("mscale_all_dim")):
                scale = (1 + 0.1 * own * stretch) / (1 + 0.1 * common * stretch)
        case "longrope":
            frequencies /= rope["long_factor" if max_context > original else "short_factor"]
            scale = math.sqrt(1 + stretch / math.log(original))
        case _:
            raise StartupError(f"the RoPE scaling {kind!r} is not supported; choose another model")
    return Rope(tuple(frequencies.tolist()), float(rope.get("attention_factor") or scale))

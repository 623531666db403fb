"""Rotary positions, with the scalings that stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from triolet._checks import check_integer
from triolet._errors import StartupError
from triolet.model._spec._config import Config
from triolet.model._spec._layers import NUM_AXES, QueryGrowth, Rope

_ORIGINAL = "original_max_position_embeddings"


def served_context(config: Config) -> int:
    """Return the context that the user asked for, or else the one that suits the model."""
    rope, longest = _gather_parameters(config), config.count("max_position_embeddings")
    original = int(rope.get(_ORIGINAL) or longest)
    if _kind(rope) == "yarn":  # Qwen's instructions add the scaling and leave the length.
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    # LongRoPE has other frequencies for long texts, which are worse for short ones. Keys in a
    # cache can't change as their text grows, so the context that is served decides.
    context = config.max_context or (original if _kind(rope) == "longrope" else longest)
    if context > longest:
        raise StartupError(
            f"--max-context is {context}, but the model was made for at most {longest} tokens; "
            "lower it or leave it out"
        )
    return context


def make_rope(config: Config, head_dim: int, may_be_partial: bool) -> Rope:
    """Compute the frequencies for a head, with the scaling that the config names."""
    rope, max_context = _gather_parameters(config), served_context(config)
    size = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    theta, num_turned = float(rope["rope_theta"]), size // 2
    if _kind(rope) == "proportional":  # It keeps a whole head's pairs, and stops the slowest.
        size = head_dim
    if size != head_dim and not may_be_partial:
        raise StartupError(
            "the model's partial_rotary_factor is not supported; choose another model"
        )
    if size % 2 or not 0 < size <= head_dim:
        raise ValueError(f"RoPE can't turn {size} of {head_dim} dimensions")
    frequencies = theta ** -(np.arange(0, size, 2) / size)
    original = rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    factor = float(rope.get("factor") or rope["max_position_embeddings"] / original)
    stretch, scale = math.log(max(factor, 1)), 1.0

    def pair_that_turns(times: float) -> float:
        """Return the index of the pair that turns so many times in the original context."""
        return size / 2 * math.log(original / (times * math.tau), theta)

    match kind := _kind(rope):
        case "default" | "dynamic":  # The second is the first within the model's own context.
            pass
        case "mrope":  # This old name says that there are three axes, and scales nothing.
            pass
        case "linear":
            frequencies /= factor
        case "proportional":
            frequencies[num_turned:] = 0
            frequencies /= rope.get("factor") or 1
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
    frequencies /= rope.get("frequency_divisors", 1)  # GGUF keeps Llama 3's scaling in this form.
    return Rope(tuple(frequencies.tolist()), float(rope.get("attention_factor") or scale))


def with_axes(rope: Rope, config: Config, *, by_turns: bool) -> Rope:
    """Share the pairs among the three axes, in the numbers that the config's sections give.

    Each axis has its pairs in one run, or else the axes take them *by_turns*. In that case, time
    also takes the turns of an axis that has all its pairs.
    """
    sections, num_pairs = _gather_parameters(config)["mrope_section"], len(rope.frequencies)
    sizes = [check_integer("mrope_section", size) for size in sections]
    if len(sizes) != NUM_AXES or not (by_turns or sum(sizes) == num_pairs):
        raise ValueError(f"mrope_section {sizes} doesn't share {num_pairs} pairs among three axes")
    if by_turns:
        turns = (divmod(pair, NUM_AXES) for pair in range(num_pairs))
        axes = [axis if turn < sizes[axis] else 0 for turn, axis in turns]
    else:
        axes = [axis for axis, size in enumerate(sizes) for _ in range(size)]
    return attrs.evolve(rope, axes=tuple(axes))


def read_query_growth(config: Config) -> QueryGrowth | None:
    """Read how queries grow past the original context, which is kept among RoPE's settings."""
    rope = Config(_gather_parameters(config))
    if not rope.get("llama_4_scaling_beta"):
        return None
    return QueryGrowth(rope.number("llama_4_scaling_beta"), rope.count(_ORIGINAL))


def _gather_parameters(config: Config) -> Mapping[str, Any]:
    """Join the three places where releases of ``transformers`` have kept these settings."""
    nested = {**config.section("rope_parameters").values, **config.section("rope_scaling").values}
    if config.get(_ORIGINAL):  # This is the one setting for which the top level wins.
        nested[_ORIGINAL] = config.count(_ORIGINAL)
    return {"rope_theta": 10_000, **config.values, **nested}


def _kind(rope: Mapping[str, Any]) -> str:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return "longrope" if "long_factor" in rope else str(kind)  # Phi-3 has had three names for it.

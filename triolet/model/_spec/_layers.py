"""The parts that a decoder's layers are made of, each with its own shapes.

A layer has two *sublayers*. Its *mixer* moves information between positions, and its
*feed-forward* works on each position alone. Each one reads the residual stream through its
``input_norm``, and adds its result to the stream, through its ``output_norm`` if it has one.

Weights go by the names that ``transformers`` gives them in a model of text alone. A source that
stores them under other names translates.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

Activation: TypeAlias = Literal["silu", "gelu"]  # GELU is the tanh approximation.


@attrs.frozen(cache_hash=True)
class Linear:
    """One matrix product, whose weight is several of the checkpoint's stacked by rows."""

    parts: tuple[tuple[str, int], ...]  # Each module's name, and its number of outputs.
    inputs: int
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@attrs.frozen(cache_hash=True)
class RmsNorm:
    """Divides a vector by its root mean square, and multiplies it by a weight."""

    module: str
    size: int
    epsilon: float
    offset: float  # This is added to the stored weight.


@attrs.frozen(cache_hash=True)
class Rope:
    """Rotary positions, which turn pairs of a head's dimensions by an angle for each position.

    With n frequencies, dimension i is paired with n + i, and those from 2n on are left alone.
    """

    frequencies: tuple[float, ...] = ()  # In radians a position.
    scale: float = 1.0  # The turned dimensions are multiplied by this.


@attrs.frozen(kw_only=True, cache_hash=True)
class Attention:
    """A mixer in which each group of query heads attends to the keys and values of one KV head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # The scores are multiplied by this before the softmax.
    window: int | None  # How many positions a token sees, its own included. None means all.
    rope: Rope
    input_norm: RmsNorm
    qkv: Linear
    head_norms: tuple[RmsNorm, RmsNorm] | None  # For each query head and each key, before RoPE.
    output: Linear
    output_norm: RmsNorm | None

    @property
    def group_size(self) -> int:
        """The number of query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return tuple(filter(None, (self.input_norm, *(self.head_norms or ()), self.output_norm)))


@attrs.frozen(kw_only=True, cache_hash=True)
class GatedMlp:
    """A feed-forward that computes ``down(activation(gate(x)) * up(x))``."""

    size: int
    activation: Activation
    input_norm: RmsNorm
    gate_up: Linear
    down: Linear
    output_norm: RmsNorm | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_up, self.down

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return tuple(filter(None, (self.input_norm, self.output_norm)))


# Back ends match on these kinds, so mypy names each place that a new one has to be added to.
Mixer: TypeAlias = Attention
FeedForward: TypeAlias = GatedMlp
Sublayer: TypeAlias = Mixer | FeedForward


@attrs.frozen
class Layer:
    """One layer of a decoder. A request that leaves is dropped between two of these."""

    mixer: Mixer
    feed_forward: FeedForward

"""The parts that a decoder's layers are made of, each with its own shapes.

A layer is a few *sublayers*. Its *mixer* moves information between positions, and its
*feed-forward* works on each position alone. Each one reads the residual stream through its
``input_norm``, and adds its result to the stream, through its ``output_norm`` if it has one.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import attrs

from triolet.model._spec._weights import Linear, Parameter, RmsNorm, Weight


@attrs.frozen
class ClampedSwish:
    """Gates as ``g * sigmoid(slope * g) * (up + 1)``.

    Before that, ``g`` is cut off at the limit, and ``up`` at plus and minus the limit.
    """

    slope: float
    limit: float


Activation: TypeAlias = Literal["silu", "gelu"] | ClampedSwish  # GELU is the tanh approximation.

NUM_AXES = 3
"""A `Rope` that has axes gives each token a time, a row and a column, which differ in an image."""


@attrs.frozen(cache_hash=True)
class Rope:
    """Rotary positions, which turn pairs of a head's dimensions by an angle for each position.

    With n frequencies, dimension i is paired with n + i, and those from 2n on are left alone.
    """

    frequencies: tuple[float, ...] = ()  # In radians a position.
    scale: float = 1.0  # The turned dimensions are multiplied by this.
    axes: tuple[int, ...] = ()  # The axis that each pair goes by. Without any, images are as text.


@attrs.frozen
class QueryGrowth:
    """Multiplies the queries at position p by ``1 + rate * log(1 + p // period)``."""

    rate: float
    period: int


@attrs.frozen(kw_only=True, cache_hash=True)
class Attention:
    """A mixer in which each group of query heads attends to the keys and values of one KV head.

    Attributes:
        qkv: Gives the queries, then the keys, then the values.
        is_gated: Whether each query head is followed by a gate of the same size. The head's result
            is multiplied by the gate's sigmoid.
        keys_from: An earlier layer whose keys and values this one reads. It then has none of its
            own, and *qkv* gives only queries.
        sinks: For each query head, the score of one more position, whose value is zero.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # The scores are multiplied by this before the softmax.
    window: int | None  # How many positions a token sees, its own included. None means all.
    rope: Rope
    input_norm: RmsNorm
    qkv: Linear
    output: Linear
    output_norm: RmsNorm | None = None
    query_norm: RmsNorm | None = None  # These three apply to each head by itself, before RoPE.
    key_norm: RmsNorm | None = None
    value_norm: RmsNorm | None = None
    query_growth: QueryGrowth | None = None
    is_gated: bool = False
    keys_from: Attention | None = None
    sinks: Parameter | None = None

    @property
    def group_size(self) -> int:
        """The number of query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def weights(self) -> tuple[Weight, ...]:
        of_heads = self.query_norm, self.key_norm, self.value_norm, self.sinks
        return _present(self.input_norm, self.qkv, *of_heads, self.output, self.output_norm)


@attrs.frozen(kw_only=True, cache_hash=True)
class DeltaNet:
    """A recurrent mixer, the Gated DeltaNet. Each head remembers a matrix from keys to values.

    Queries, keys and values first go through a short convolution over positions, and SiLU. Queries
    and keys are scaled to a length of 1. Then each token changes each head's matrix ``M``::

        M *= exp(-exp(log_rates) * softplus(a + rate_biases))
        M += outer(key, sigmoid(b) * (value - key @ M))

    The head's result is ``head_norm(query @ M / sqrt(key_dim)) * silu(z)``. So the layer's share of
    a state is its matrices, and the last inputs of its convolution.

    Attributes:
        num_key_heads: Neighbouring value heads share the queries and keys of one of these.
        key_heads_take_turns: Whether value head i has key head ``i % num_key_heads`` instead.
        projection: Gives queries, keys, values and z, and then one b and one a for each value head.
        convolution: ``[channels, 1, taps]``, where the last tap is for the token itself.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    input_norm: RmsNorm
    projection: Linear
    convolution: Parameter
    log_rates: Parameter
    rate_biases: Parameter
    head_norm: RmsNorm
    output: Linear
    output_norm: None = None
    key_heads_take_turns: bool = False

    @property
    def key_heads(self) -> list[int]:
        """For each value head, the key head whose queries and keys it has."""
        turns = [number % self.num_key_heads for number in range(self.num_heads)]
        return turns if self.key_heads_take_turns else sorted(turns)

    @property
    def num_channels(self) -> int:
        """The size of a token's queries, keys and values together."""
        return self.convolution.shape[0]

    @property
    def num_taps(self) -> int:
        return self.convolution.shape[-1]

    @property
    def weights(self) -> tuple[Weight, ...]:
        own = self.convolution, self.log_rates, self.rate_biases, self.head_norm
        return self.input_norm, self.projection, *own, self.output


@attrs.frozen(kw_only=True, cache_hash=True)
class GatedMlp:
    """A feed-forward that computes ``down(activation(gate(x)) * up(x))``."""

    size: int
    activation: Activation
    input_norm: RmsNorm
    gate_up: Linear
    down: Linear
    output_norm: RmsNorm | None = None

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.input_norm, self.gate_up, self.down, self.output_norm)


@attrs.frozen(kw_only=True, cache_hash=True)
class Experts:
    """A feed-forward in which a router chooses a few of many MLPs for each token.

    Its result is the weighted sum of the chosen experts' results, plus that of the shared one.

    Attributes:
        input_norm: The router reads the stream through this, and each MLP through its own.
        router: Gives a score for each expert. Their softmax gives the experts' weights. If it has
            one more output, the shared expert's weight is the sigmoid of that, and otherwise 1.
        normalizes: Whether the softmax is over the chosen experts alone.
        expert_scales: Each expert's weight is multiplied by its entry here.
        routed: All the experts as one MLP. Its ``output_norm`` applies to their weighted sum.
        shared: An expert that every token goes through.
    """

    input_norm: RmsNorm
    router: Linear
    num_chosen: int
    normalizes: bool
    routed: GatedMlp
    expert_scales: Parameter | None = None
    shared: GatedMlp | None = None
    output_norm: RmsNorm | None = None

    @property
    def num_experts(self) -> int:
        return self.routed.down.num_experts

    @property
    def weighs_shared(self) -> bool:
        return self.router.outputs > self.num_experts

    @property
    def weights(self) -> tuple[Weight, ...]:
        mlps = *self.routed.weights, *(self.shared.weights if self.shared else ())
        return _present(self.input_norm, self.router, self.expert_scales, *mlps, self.output_norm)


@attrs.frozen(kw_only=True, cache_hash=True)
class LayerEmbedding:
    """A sublayer that reminds a layer of the token: ``down(activation(gate(x)) * embedding)``.

    The embedding is this layer's piece of what the model's `LayerEmbeddings` give.
    """

    start: int  # Where that piece starts.
    size: int
    activation: Activation
    gate: Linear
    down: Linear
    output_norm: RmsNorm
    input_norm: None = None

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.gate, self.down, self.output_norm


# Back ends match on these kinds, so mypy names each place that a new one has to be added to.
Mixer: TypeAlias = Attention | DeltaNet
FeedForward: TypeAlias = GatedMlp | Experts
Sublayer: TypeAlias = Mixer | FeedForward | LayerEmbedding


@attrs.frozen
class Layer:
    """One layer of a decoder. A request that leaves is dropped between two of these."""

    mixer: Mixer
    feed_forward: FeedForward
    embedding: LayerEmbedding | None = None
    scale: Parameter | None = None  # One number, by which the stream is multiplied at the end.

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.mixer, self.feed_forward, *filter(None, [self.embedding])

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(*(it for each in self.sublayers for it in each.weights), self.scale)


def _present(*weights: Weight | None) -> tuple[Weight, ...]:
    return tuple(filter(None, weights))

"""A whole model, in the terms that all back ends share."""

from __future__ import annotations

import functools
from typing import TypeVar

import attrs

from triolet.model._spec._layers import Attention, DeltaNet, Experts, Layer, Sublayer
from triolet.model._spec._weights import Linear, Parameter, RmsNorm, Shapes, Weight

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class LayerEmbeddings:
    """Gives each token one more embedding for every layer, all side by side.

    They are ``norm(projection(x)) + table[token] * table_scale``, where x is the token's ordinary
    embedding. The norm applies to each layer's piece by itself.
    """

    table: Linear
    table_scale: float
    projection: Linear
    norm: RmsNorm


@attrs.frozen(kw_only=True)
class Architecture:
    """A decoder: an embedding, a stack of layers, and a head that gives the logits."""

    vocab_size: int
    max_context: int
    hidden_size: int
    embedding: Linear  # A token selects one of its rows, so it is never multiplied.
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    head: Linear  # It is equal to the embedding where the two are tied.
    layer_embeddings: LayerEmbeddings | None = None
    update_scale: float = 1  # Whatever a sublayer adds to the stream is multiplied by this.
    logit_cap: float | None = None  # The logits become ``cap * tanh(logits / cap)``.

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """Every sublayer, in the order in which they run."""
        return tuple(each for layer in self.layers for each in layer.sublayers)

    def sublayers_of(self, kind: type[T]) -> tuple[T, ...]:
        return tuple(each for each in self.sublayers if isinstance(each, kind))

    @property
    def attentions(self) -> tuple[Attention, ...]:
        """The mixers that keep keys and values, in the order in which a block holds them."""
        return tuple(each for each in self.sublayers_of(Attention) if each.keys_from is None)

    @functools.cached_property
    def has_axes(self) -> bool:
        """Whether its RoPE has three axes, so that an image shifts the positions after it."""
        return any(each.rope.axes for each in self.sublayers_of(Attention))

    @property
    def last_remembering(self) -> Sublayer:
        """The last mixer that keeps anything. After it, only positions that are drawn at matter."""
        remembering = {*self.attentions, *self.sublayers_of(DeltaNet)}
        return next(each for each in reversed(self.sublayers) if each in remembering)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight once, the embedding and the head included."""
        inner = [weight for layer in self.layers for weight in layer.weights]
        if extra := self.layer_embeddings:
            inner += extra.table, extra.projection, extra.norm
        return tuple(dict.fromkeys((self.embedding, *inner, self.final_norm, self.head)))

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(each for each in self.weights if isinstance(each, Linear))

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return tuple(each for each in self.weights if isinstance(each, RmsNorm))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.weights if isinstance(each, Parameter))

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""
        products = sum(
            it.outputs * it.inputs * _times_used(it, each)
            for each in self.sublayers
            for it in each.weights
            if isinstance(it, Linear)
        )
        per_position = sum(2 * it.num_heads * it.head_dim for it in self.sublayers_of(Attention))
        return max(1, products // per_position)

    def tensor_shapes(self) -> Shapes:
        """Yield the name and shape of every tensor that a checkpoint must hold, once."""
        yield from dict(each for weight in self.weights for each in weight.tensor_shapes()).items()


def _times_used(linear: Linear, sublayer: Sublayer) -> int:
    return min(linear.num_experts, sublayer.num_chosen) if isinstance(sublayer, Experts) else 1

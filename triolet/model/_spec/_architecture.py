"""A whole model, in the terms that all back ends share."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from triolet.model._spec._layers import Attention, Layer, Linear, RmsNorm, Sublayer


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

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """Every mixer and feed-forward, in the order in which they run."""
        return tuple(each for layer in self.layers for each in (layer.mixer, layer.feed_forward))

    @property
    def attentions(self) -> tuple[Attention, ...]:
        """The mixers that keep keys and values, in the order in which a block holds them."""
        return tuple(each for each in self.sublayers if isinstance(each, Attention))

    @property
    def linears(self) -> tuple[Linear, ...]:
        """Every matrix once, the embedding and the head included."""
        inner = (linear for sublayer in self.sublayers for linear in sublayer.linears)
        return tuple(dict.fromkeys((self.embedding, *inner, self.head)))

    @property
    def norms(self) -> tuple[RmsNorm, ...]:
        return *(norm for sublayer in self.sublayers for norm in sublayer.norms), self.final_norm

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""
        products = sum(it.outputs * it.inputs for each in self.sublayers for it in each.linears)
        per_position = sum(2 * each.num_heads * each.head_dim for each in self.attentions)
        return max(1, products // per_position)

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of every tensor that a checkpoint must hold, once."""
        for linear in self.linears:
            for module, outputs in linear.parts:
                yield f"{module}.weight", (outputs, linear.inputs)
                if linear.bias:
                    yield f"{module}.bias", (outputs,)
        for norm in self.norms:
            yield f"{norm.module}.weight", (norm.size,)

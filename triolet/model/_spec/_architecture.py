"""A model in the terms that all back ends share. `_families` reads it from a ``config.json``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import attrs


@attrs.frozen
class Linear:
    """One matrix product, whose weight is several of the checkpoint's stacked by rows."""

    parts: tuple[tuple[str, int], ...]  # Each module's name, and its number of outputs.
    inputs: int
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@attrs.frozen
class Rope:
    """With n frequencies, it turns a head's dimensions i and n + i, and leaves those from 2n on."""

    frequencies: tuple[float, ...] = ()  # Radians a position.
    scale: float = 1.0  # Of the turned dimensions.


@attrs.frozen(kw_only=True)
class Layer:
    """Where a decoder layer's weights are in the checkpoint, and how it attends."""

    attention_norm: str
    qkv: Linear
    output: Linear
    mlp_norm: str
    gate_up: Linear
    down: Linear
    rope: Rope
    window: int | None = None  # How many positions a token sees, its own included.
    head_norms: tuple[str, str] | None = None  # Of each query and key head, before RoPE.
    post_norms: tuple[str, str] | None = (
        None  # Of attention's and the MLP's results, before adding.
    )

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.output, self.gate_up, self.down


@attrs.frozen(kw_only=True)
class Architecture:
    """A pre-norm decoder with rotary positions, grouped-query attention and a gated MLP."""

    vocab_size: int
    max_context: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    norm_offset: float  # Added to every norm's stored weight.
    activation: Literal["silu", "gelu"]  # GELU is the tanh approximation.
    attention_scale: float
    embedding_scale: float
    embedding: Linear  # Read by rows, not multiplied.
    layers: tuple[Layer, ...]
    final_norm: str
    head: Linear  # Equal to the embedding where the two are tied.

    @property
    def linears(self) -> tuple[Linear, ...]:
        """A step's matrix products, in order."""
        return *(linear for layer in self.layers for linear in layer.linears), self.head

    @property
    def norm_sizes(self) -> dict[str, int]:
        """Every norm's weight, with its length."""
        sizes = dict.fromkeys(self.norms, self.hidden_size)
        for layer in self.layers:
            sizes |= dict.fromkeys(layer.post_norms or (), self.hidden_size)
            sizes |= dict.fromkeys(layer.head_norms or (), self.head_dim)
        return sizes

    @property
    def norms(self) -> tuple[str, ...]:
        """The weights of the norms before a step's matrix products, in order."""
        pairs = ((layer.attention_norm, layer.mlp_norm) for layer in self.layers)
        return *(name for pair in pairs for name in pair), self.final_norm

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""
        products = sum(linear.outputs * linear.inputs for linear in self.layers[0].linears)
        return max(1, products // (2 * self.num_heads * self.head_dim))

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every tensor that the checkpoint must hold, once."""
        for linear in dict.fromkeys((self.embedding, *self.linears)):
            for module, outputs in linear.parts:
                yield f"{module}.weight", (outputs, linear.inputs)
                if linear.bias:
                    yield f"{module}.bias", (outputs,)
        for name, size in self.norm_sizes.items():
            yield name, (size,)

"""What a checkpoint's ``config.json`` says of the model, in terms that all back ends share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError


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
class Layer:
    """Where a decoder layer's weights are in the checkpoint."""

    attention_norm: str
    qkv: Linear
    output: Linear
    mlp_norm: str
    gate_up: Linear
    down: Linear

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
    rope_frequencies: tuple[float, ...]  # Radians a position, for each pair of dimensions.
    embedding: Linear  # Read by rows, not multiplied.
    layers: tuple[Layer, ...]
    final_norm: str
    head: Linear  # Equal to the embedding where the two are tied.

    @property
    def linears(self) -> tuple[Linear, ...]:
        """A step's matrix products, in order."""
        return *(linear for layer in self.layers for linear in layer.linears), self.head

    @property
    def norms(self) -> tuple[str, ...]:
        """The weights of a step's norms, in order."""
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
        for name in self.norms:
            yield name, (self.hidden_size,)


def describe(config: Mapping[str, Any]) -> Architecture:
    """Read a ``config.json``.

    Raises:
        StartupError: If it describes a model that no back end would compute correctly.
    """
    family = config.get("model_type")
    if family != "llama":
        raise StartupError(
            f"the architecture {family!r} is not supported; choose a model whose config.json has "
            'the model_type "llama"'
        )
    if config.get("quantization_config"):
        raise StartupError(
            "the checkpoint is already quantized; use the original one, with --quantize int8 "
            "to make it smaller"
        )
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise StartupError(f"the activation {activation!r} is not supported; choose another model")
    try:
        return _describe_llama(config)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}; restore the model's own file") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StartupError(f"config.json is wrong: {error}; restore the model's own file") from None


def _describe_llama(config: Mapping[str, Any]) -> Architecture:
    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {value!r}, not a positive integer")
        return value

    vocab, hidden, mlp = count("vocab_size"), count("hidden_size"), count("intermediate_size")
    heads = count("num_attention_heads")
    kv_heads, head_dim = count("num_key_value_heads", heads), count("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads} heads of size {head_dim} can't share {kv_heads} rotary KV heads")
    queries, keys = heads * head_dim, kv_heads * head_dim

    def layer(prefix: str) -> Layer:
        def attention(inputs: int, **outputs: int) -> Linear:
            parts = tuple((f"{prefix}.self_attn.{name}", size) for name, size in outputs.items())
            return Linear(parts, inputs, bool(config.get("attention_bias")))

        def feed_forward(inputs: int, **outputs: int) -> Linear:
            parts = tuple((f"{prefix}.mlp.{name}", size) for name, size in outputs.items())
            return Linear(parts, inputs, bool(config.get("mlp_bias")))

        return Layer(
            attention_norm=f"{prefix}.input_layernorm.weight",
            qkv=attention(hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            output=attention(queries, o_proj=hidden),
            mlp_norm=f"{prefix}.post_attention_layernorm.weight",
            gate_up=feed_forward(hidden, gate_proj=mlp, up_proj=mlp),
            down=feed_forward(mlp, down_proj=hidden),
        )

    embedding = Linear((("model.embed_tokens", vocab),), hidden)
    tied = config.get("tie_word_embeddings")
    return Architecture(
        vocab_size=vocab,
        max_context=count("max_position_embeddings", 2048),
        hidden_size=hidden,
        mlp_size=mlp,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        rope_frequencies=tuple(_rope_frequencies(config, head_dim).tolist()),
        embedding=embedding,
        layers=tuple(layer(f"model.layers.{i}") for i in range(count("num_hidden_layers"))),
        final_norm="model.norm.weight",
        head=embedding if tied else Linear((("lm_head", vocab),), hidden),
    )


def _rope_frequencies(config: Mapping[str, Any], head_dim: int) -> NDArray[np.float64]:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor is not supported; choose another model")
    frequencies = float(rope.get("rope_theta", 10_000)) ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(rope["factor"])
        case "llama3":  # Slows the long waves, keeps the short ones, and blends those between.
            turns = frequencies * float(rope["original_max_position_embeddings"]) / math.tau
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return frequencies * (kept + (1 - kept) / float(rope["factor"]))
        case kind:
            raise StartupError(f"the RoPE scaling {kind!r} is not supported; choose another model")

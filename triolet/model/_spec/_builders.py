"""The vocabulary in which families are written. With no options, these functions make Llama."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._config import Config
from triolet.model._spec._layers import (
    Activation,
    Attention,
    FeedForward,
    GatedMlp,
    Layer,
    Linear,
    Mixer,
    RmsNorm,
    Rope,
)
from triolet.model._spec._rope import make_rope, served_context

T = TypeVar("T")

ByLayer = Callable[[int], T]
"""A function from a layer's number, which starts at 0, to something about that layer."""

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}


def decoder(
    config: Config,
    *,
    mixer: ByLayer[Mixer],
    feed_forward: ByLayer[FeedForward],
    norm_offset: float = 0,
    embedding_scale: float = 1,
) -> Architecture:
    """Stack the layers between an embedding and a head."""
    vocab_size, hidden_size = config.count("vocab_size"), config.count("hidden_size")
    numbers = range(config.count("num_hidden_layers"))
    embedding = Linear((("model.embed_tokens", vocab_size),), hidden_size)
    head = Linear((("lm_head", vocab_size),), hidden_size)
    return Architecture(
        vocab_size=vocab_size,
        max_context=served_context(config),
        hidden_size=hidden_size,
        embedding=embedding,
        embedding_scale=embedding_scale,
        layers=tuple(Layer(mixer(number), feed_forward(number)) for number in numbers),
        final_norm=_norm(config, "model.norm", hidden_size, norm_offset),
        head=embedding if config.get("tie_word_embeddings") else head,
    )


def attention(
    config: Config,
    *,
    slides: ByLayer[bool] = lambda number: False,
    rope: ByLayer[Rope] | None = None,
    scale: float | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    fused: bool = False,
    head_norms: bool = False,
    output_norm: str | None = None,
    norm_offset: float = 0,
) -> ByLayer[Attention]:
    """Describe each layer's attention.

    Args:
        slides: Whether a layer sees only the config's ``sliding_window``.
        rope: A layer's rotary positions, if they are not those of `read_rope`.
        scale: What scores are multiplied by, if it is not ``head_dim ** -0.5``.
        fused: Whether queries, keys and values are stored as one matrix.
        output_norm: The name of the norm that the result goes through, if there is one.
    """
    hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
    num_kv_heads, head_dim = config.count("num_key_value_heads", num_heads), _head_dim(config)
    if num_heads % num_kv_heads or head_dim % 2:
        raise ValueError(
            f"{num_heads} heads of size {head_dim} can't share {num_kv_heads} rotary KV heads"
        )
    queries, keys = num_heads * head_dim, num_kv_heads * head_dim
    parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    if fused:
        parts = {"qkv_proj": sum(parts.values())}

    def describe(number: int) -> Attention:
        def norm(name: str, size: int = hidden_size) -> RmsNorm:
            return _norm(config, f"model.layers.{number}.{name}", size, norm_offset)

        module = f"model.layers.{number}.self_attn"
        of_heads = norm("self_attn.q_norm", head_dim), norm("self_attn.k_norm", head_dim)
        return Attention(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            window=config.count("sliding_window") if slides(number) else None,
            rope=rope(number) if rope else read_rope(config),
            input_norm=norm("input_layernorm"),
            qkv=_linear(module, parts, hidden_size, qkv_bias),
            head_norms=of_heads if head_norms else None,
            output=_linear(module, {"o_proj": hidden_size}, queries, output_bias),
            output_norm=norm(output_norm) if output_norm else None,
        )

    return describe


def gated_mlp(
    config: Config,
    *,
    activation_key: str = "hidden_act",
    bias: bool = False,
    fused: bool = False,
    input_norm: str = "post_attention_layernorm",
    output_norm: str | None = None,
    norm_offset: float = 0,
) -> ByLayer[GatedMlp]:
    """Describe each layer's MLP. With *fused*, the gate and the up projection are one matrix."""
    hidden_size, size = config.count("hidden_size"), config.count("intermediate_size")
    parts = {"gate_up_proj": 2 * size} if fused else {"gate_proj": size, "up_proj": size}
    activation = config.values.get(activation_key, "silu")
    if activation not in _ACTIVATIONS:
        raise StartupError(f"the activation {activation!r} is not supported; choose another model")

    def describe(number: int) -> GatedMlp:
        def norm(name: str) -> RmsNorm:
            return _norm(config, f"model.layers.{number}.{name}", hidden_size, norm_offset)

        module = f"model.layers.{number}.mlp"
        return GatedMlp(
            size=size,
            activation=_ACTIVATIONS[activation],
            input_norm=norm(input_norm),
            gate_up=_linear(module, parts, hidden_size, bias),
            down=_linear(module, {"down_proj": hidden_size}, size, bias),
            output_norm=norm(output_norm) if output_norm else None,
        )

    return describe


def sliding_layers(config: Config, *, otherwise: ByLayer[bool]) -> ByLayer[bool]:
    """Read from ``layer_types`` which layers slide. For older configs, *otherwise* says so."""
    if not (kinds := config.get("layer_types")):
        return otherwise
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"the layer type {kind!r} is not supported; choose another model")
    return lambda number: bool(kinds[number] == "sliding_attention")


def read_rope(config: Config, *, may_be_partial: bool = False) -> Rope:
    """Read the rotary positions. If *may_be_partial*, they may leave a part of each head alone."""
    return make_rope(config, _head_dim(config), may_be_partial)


def _head_dim(config: Config) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", usual)


def _norm(config: Config, module: str, size: int, offset: float) -> RmsNorm:
    epsilon = config.with_defaults(rms_norm_eps=1e-6).number("rms_norm_eps")
    return RmsNorm(module, size, epsilon, offset)


def _linear(parent: str, parts: dict[str, int], inputs: int, bias: bool) -> Linear:
    return Linear(tuple((f"{parent}.{name}", size) for name, size in parts.items()), inputs, bias)

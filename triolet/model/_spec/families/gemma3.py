"""This family is Gemma 3, by itself or as the text part of a model that also sees images."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import (
    attention,
    decoder,
    gated_mlp,
    read_activation,
    read_rope,
    sliding_layers,
)
from triolet.model._spec._config import Config

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000,
    "tie_word_embeddings": True,
}


def gemma3(config: Config) -> Architecture:
    """The text part has a config of its own, but the outer one says whether the head is tied."""
    is_tied = config.values.get("tie_word_embeddings", True)
    return gemma3_text(config.section("text_config").with_values(tie_word_embeddings=is_tied))


def gemma3_text(config: Config) -> Architecture:
    """In Gemma 3, five local layers, which have a window and their own RoPE, precede a global one.

    Each sublayer has a norm on both sides, and all norms are stored as offsets from 1.
    """
    config = config.with_defaults(**_DEFAULTS)
    period, ropes = config.count("sliding_window_pattern", 6), config.section("rope_parameters")
    is_local = sliding_layers(config, otherwise=lambda number: (number + 1) % period != 0)
    local = config.with_values(
        rope_parameters=ropes.get("sliding_attention"),
        rope_theta=config.get("rope_local_base_freq"),
        rope_scaling=None,
    )
    config = config.with_values(rope_parameters=ropes.get("full_attention"))
    bias = bool(config.get("attention_bias"))
    mixer = attention(
        config,
        slides=is_local,
        rope=lambda number: read_rope(local if is_local(number) else config),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        output_norm="post_attention_layernorm",
        norm_offset=1,
    )
    mlp = gated_mlp(
        config,
        activation=read_activation(config, "hidden_activation"),
        input_norm="pre_feedforward_layernorm",
        output_norm="post_feedforward_layernorm",
        norm_offset=1,
    )
    scale = config.count("hidden_size") ** 0.5
    return decoder(config, mixer=mixer, feed_forward=mlp, norm_offset=1, embedding_scale=scale)

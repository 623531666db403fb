"""This family is Qwen3.5, a hybrid: three recurrent layers come before each one with attention."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import (
    ByLayer,
    attention,
    decoder,
    delta_net,
    experts,
    gated_mlp,
    read_rope,
    special_layers,
    text_part,
)
from triolet.model._spec._config import Config
from triolet.model._spec._layers import FeedForward
from triolet.model._spec._rope import with_axes

_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def qwen3_5(config: Config) -> Architecture:
    return qwen3_5_text(text_part(config))


def qwen3_5_moe(config: Config) -> Architecture:
    return qwen3_5_moe_text(text_part(config))


def qwen3_5_text(config: Config) -> Architecture:
    return _hybrid(config.with_defaults(num_key_value_heads=4), gated_mlp(config, norm_offset=1))


def qwen3_5_moe_text(config: Config) -> Architecture:
    """Beside the experts that the router chooses, there is one that all tokens share."""
    config = config.with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    shared = gated_mlp(
        config,
        module="mlp.shared_expert",
        size_key="shared_expert_intermediate_size",
        norm_offset=1,
    )
    mixture = experts(config, size_key="moe_intermediate_size", shared=shared, norm_offset=1)
    return _hybrid(config, mixture)


def _hybrid(config: Config, feed_forward: ByLayer[FeedForward]) -> Architecture:
    """Its attention is Qwen3's with a gate, and its norms are stored as offsets from 1."""
    config = config.with_defaults(**_DEFAULTS)
    period, bias = config.count("full_attention_interval", 4), bool(config.get("attention_bias"))
    recurs = special_layers(
        config, "linear_attention", otherwise=lambda number: (number + 1) % period != 0
    )
    recurrent = delta_net(config, norm_offset=1)
    gated = attention(
        config,
        rope=lambda number: with_axes(
            read_rope(config, may_be_partial=True), config, by_turns=True
        ),
        gated=True,
        head_norms=True,
        qkv_bias=bias,
        output_bias=bias,
        norm_offset=1,
    )
    return decoder(
        config,
        mixer=lambda number: recurrent(number) if recurs(number) else gated(number),
        feed_forward=feed_forward,
        norm_offset=1,
    )

"""This family is Qwen2 and Qwen2.5, with or without a vision tower, and Qwen3."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import (
    ByLayer,
    attention,
    decoder,
    experts,
    gated_mlp,
    read_rope,
    sliding_layers,
)
from triolet.model._spec._config import Config
from triolet.model._spec._layers import FeedForward
from triolet.model._spec._rope import with_axes

_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_VL_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "mrope_section": [16, 24, 24],
}


def qwen2(config: Config) -> Architecture:
    """Qwen2 is Llama with biases on its queries, keys and values."""
    config = config.with_defaults(**_DEFAULTS)
    mixer = attention(config, slides=_slides(config), qkv_bias=True)
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config))


def qwen2_vl(config: Config) -> Architecture:
    """The text part of Qwen2-VL and Qwen2.5-VL is Qwen2 with three axes to its RoPE.

    They were published with its keys at the top of the config, and are now saved with a section.
    """
    text = config.section("text_config") if config.get("text_config") else config
    is_tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    text = text.with_values(tie_word_embeddings=is_tied).with_defaults(**_VL_DEFAULTS)
    rope = with_axes(read_rope(text), text, by_turns=False)
    mixer = attention(text, slides=_slides(text), rope=lambda number: rope, qkv_bias=True)
    return decoder(text, mixer=mixer, feed_forward=gated_mlp(text))


def qwen3(config: Config) -> Architecture:
    """Qwen3 norms each head's queries and keys, and its biases are optional again."""
    config = config.with_defaults(**_DEFAULTS, head_dim=128)
    bias = bool(config.get("attention_bias"))
    mixer = attention(
        config, slides=_slides(config), head_norms=True, qkv_bias=bias, output_bias=bias
    )
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config))


def qwen3_moe(config: Config) -> Architecture:
    """This is Qwen3 with a mixture of experts in place of the MLP, in all layers or in some."""
    config = config.with_defaults(
        **_DEFAULTS | {"num_key_value_heads": 4}, num_experts=128, num_experts_per_tok=8
    )
    bias, normalizes = bool(config.get("attention_bias")), bool(config.get("norm_topk_prob"))
    mixer = attention(
        config,
        slides=lambda number: _has_window(config),
        head_norms=True,
        qkv_bias=bias,
        output_bias=bias,
    )

    def feed_forward(number: int) -> FeedForward:
        is_listed = number in (config.get("mlp_only_layers") or ())
        if is_listed or (number + 1) % config.count("decoder_sparse_step", 1):
            return gated_mlp(config)(number)
        return experts(config, size_key="moe_intermediate_size", normalizes=normalizes)(number)

    return decoder(config, mixer=mixer, feed_forward=feed_forward)


def _has_window(config: Config) -> bool:
    return bool(config.get("use_sliding_window") and config.get("sliding_window"))


def _slides(config: Config) -> ByLayer[bool]:
    """If the window is in use at all, the layers from ``max_window_layers`` on have it."""
    has_window, first = _has_window(config), config.get("max_window_layers")
    return sliding_layers(config, otherwise=lambda number: has_window and number >= first)

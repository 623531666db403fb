"""This family is Qwen2, Qwen2.5 and the models of Qwen3 that have no experts."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import ByLayer, attention, decoder, gated_mlp, sliding_layers
from triolet.model._spec._config import Config

_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def qwen2(config: Config) -> Architecture:
    """Qwen2 is Llama with biases on its queries, keys and values."""
    config = config.with_defaults(**_DEFAULTS)
    mixer = attention(config, slides=_slides(config), qkv_bias=True)
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config))


def qwen3(config: Config) -> Architecture:
    """Qwen3 norms each head's queries and keys, and its biases are optional again."""
    config = config.with_defaults(**_DEFAULTS, head_dim=128)
    bias = bool(config.get("attention_bias"))
    mixer = attention(
        config, slides=_slides(config), head_norms=True, qkv_bias=bias, output_bias=bias
    )
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config))


def _slides(config: Config) -> ByLayer[bool]:
    """If the window is in use at all, the layers from ``max_window_layers`` on have it."""
    has_window = bool(config.get("use_sliding_window") and config.get("sliding_window"))
    first = config.get("max_window_layers")
    return sliding_layers(config, otherwise=lambda number: has_window and number >= first)

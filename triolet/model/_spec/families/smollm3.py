"""This family is SmolLM3. The earlier SmolLM models are Llamas."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import attention, decoder, gated_mlp, read_rope, sliding_layers
from triolet.model._spec._config import Config
from triolet.model._spec._layers import Rope


def smollm3(config: Config) -> Architecture:
    """SmolLM3 is Llama with no RoPE in every fourth layer. Those layers may have a window."""
    config = config.with_defaults(
        max_position_embeddings=32_768,
        num_key_value_heads=4,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )

    def rotates(number: int) -> bool:
        if listed := config.get("no_rope_layers"):  # Despite its name, 1 means a layer with RoPE.
            return bool(listed[number])
        return (number + 1) % config.count("no_rope_layer_interval", 4) != 0

    has_window = bool(config.get("use_sliding_window") and config.get("sliding_window"))
    bias = bool(config.get("attention_bias"))
    mixer = attention(
        config,
        slides=sliding_layers(config, otherwise=lambda number: has_window and not rotates(number)),
        rope=lambda number: read_rope(config) if rotates(number) else Rope(),
        qkv_bias=bias,
        output_bias=bias,
    )
    mlp = gated_mlp(config, bias=bool(config.get("mlp_bias")))
    return decoder(config, mixer=mixer, feed_forward=mlp)

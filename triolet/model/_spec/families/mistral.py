"""This family is Mistral's models of text that have no experts."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import attention, decoder, gated_mlp, sliding_layers
from triolet.model._spec._config import Config


def mistral(config: Config) -> Architecture:
    """Mistral is Llama with a sliding window, which its later releases set to null."""
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    slides = sliding_layers(config, otherwise=lambda number: bool(config.get("sliding_window")))
    return decoder(config, mixer=attention(config, slides=slides), feed_forward=gated_mlp(config))

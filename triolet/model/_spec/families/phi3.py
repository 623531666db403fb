"""This family is Phi-3 and Phi-4."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import attention, decoder, gated_mlp, read_rope
from triolet.model._spec._config import Config


def phi3(config: Config) -> Architecture:
    """Phi-3 is Mistral with fused matrices, and its RoPE may turn only a part of each head."""
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    mixer = attention(
        config,
        slides=lambda number: bool(config.get("sliding_window")),
        rope=lambda number: read_rope(config, may_be_partial=True),
        fused=True,
    )
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config, fused=True))

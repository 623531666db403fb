"""This family is IBM's Granite 3, with experts or without."""

import attrs

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import ByLayer, attention, decoder, experts, gated_mlp
from triolet.model._spec._config import Config
from triolet.model._spec._layers import FeedForward

_DEFAULTS = {
    "max_position_embeddings": 2048,
    "embedding_multiplier": 1,
    "attention_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


def granite(config: Config) -> Architecture:
    return _with_multipliers(config, gated_mlp(config, bias=bool(config.get("mlp_bias"))))


def granite_moe(config: Config) -> Architecture:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    return _with_multipliers(config, experts(config))


def _with_multipliers(config: Config, feed_forward: ByLayer[FeedForward]) -> Architecture:
    """Granite is Llama with a factor on its embeddings, scores, updates and logits."""
    config = config.with_defaults(**_DEFAULTS)
    bias, scale = bool(config.get("attention_bias")), config.number("attention_multiplier")
    model = decoder(
        config,
        mixer=attention(config, scale=scale, qkv_bias=bias, output_bias=bias),
        feed_forward=feed_forward,
        embedding_scale=config.number("embedding_multiplier"),
    )
    return attrs.evolve(
        model,
        update_scale=config.number("residual_multiplier"),
        final_norm=attrs.evolve(model.final_norm, scale=1 / config.number("logits_scaling")),
    )

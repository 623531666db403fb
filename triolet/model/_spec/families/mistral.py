"""This family is Mistral, Mixtral, Ministral 3 and Mistral Small 3."""

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import (
    attention,
    decoder,
    experts,
    gated_mlp,
    sliding_layers,
    text_part,
)
from triolet.model._spec._config import Config
from triolet.model._spec._rope import read_query_growth

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Config) -> Architecture:
    """Mistral is Llama with a sliding window, which its later releases set to null."""
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    slides = sliding_layers(config, otherwise=lambda number: bool(config.get("sliding_window")))
    return decoder(config, mixer=attention(config, slides=slides), feed_forward=gated_mlp(config))


def mixtral(config: Config) -> Architecture:
    """Mixtral is Mistral with a mixture of experts in place of the MLP."""
    config = config.with_defaults(
        max_position_embeddings=131_072,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_experts=8,
        num_experts_per_tok=2,
    )
    mixer = attention(config, slides=lambda number: bool(config.get("sliding_window")))
    return decoder(config, mixer=mixer, feed_forward=experts(config))


def ministral3(config: Config) -> Architecture:
    """Ministral 3 stretches its RoPE, and makes its queries larger as the text gets longer."""
    config = config.with_defaults(
        max_position_embeddings=262_144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5
    )
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = config.with_values(rope_parameters=_MINISTRAL_ROPE)
    mixer = attention(
        config,
        slides=lambda number: bool(config.get("sliding_window")),
        query_growth=read_query_growth(config),
    )
    return decoder(config, mixer=mixer, feed_forward=gated_mlp(config))


def mistral3(config: Config) -> Architecture:
    """Mistral Small 3 and Ministral 3 are published with a vision tower beside the text part."""
    text = text_part(config)
    name = text.get("model_type") or "mistral"
    if (family := {"mistral": mistral, "ministral3": ministral3}.get(name)) is None:
        raise StartupError(f"the text part {name!r} is not supported; choose another model")
    return family(text)

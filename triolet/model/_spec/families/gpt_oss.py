"""This family is OpenAI's gpt-oss."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import attention, decoder, experts, sliding_layers
from triolet.model._spec._config import Config
from triolet.model._spec._layers import ClampedSwish

_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150_000,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
}
_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> Architecture:
    """Every other layer has a short window, and each head has a sink to attend to in vain.

    Its experts and its router have biases.
    """
    config = config.with_defaults(**_DEFAULTS)
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = config.with_values(rope_parameters=_ROPE)
    bias = bool(config.get("attention_bias"))
    slides = sliding_layers(config, otherwise=lambda number: number % 2 == 0)
    activation = ClampedSwish(config.number("swiglu_alpha"), config.number("swiglu_limit"))
    return decoder(
        config,
        mixer=attention(config, slides=slides, sinks=True, qkv_bias=bias, output_bias=bias),
        feed_forward=experts(config, activation=activation, bias=True),
    )

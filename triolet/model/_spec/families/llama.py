"""This family is Llama and the models that share its shape, such as SmolLM2."""

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders import attention, decoder, gated_mlp
from triolet.model._spec._config import Config


def llama(config: Config) -> Architecture:
    """Llama is the decoder that the other families differ from. Its biases are optional."""
    config = config.with_defaults(max_position_embeddings=2048)
    bias = bool(config.get("attention_bias"))
    return decoder(
        config,
        mixer=attention(config, qkv_bias=bias, output_bias=bias),
        feed_forward=gated_mlp(config, bias=bool(config.get("mlp_bias"))),
    )

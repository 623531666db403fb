"""Describes a whole model, given its layers."""

from __future__ import annotations

from triolet.model._spec._architecture import Architecture
from triolet.model._spec._builders._parts import ByLayer, rms_norm
from triolet.model._spec._config import Config
from triolet.model._spec._layers import Attention, FeedForward, Layer, Mixer
from triolet.model._spec._rope import served_context
from triolet.model._spec._weights import Linear


def decoder(
    config: Config,
    *,
    mixer: ByLayer[Mixer],
    feed_forward: ByLayer[FeedForward],
    norm_offset: float = 0,
    embedding_scale: float = 1,
) -> Architecture:
    """Stack the layers between an embedding and a head."""
    vocab_size, hidden_size = config.count("vocab_size"), config.count("hidden_size")
    numbers = range(config.count("num_hidden_layers"))
    layers = tuple(Layer(mixer(number), feed_forward(number)) for number in numbers)
    if not any(isinstance(layer.mixer, Attention) for layer in layers):
        raise ValueError("none of its layers has attention")
    embedding = Linear((("model.embed_tokens", vocab_size),), hidden_size)
    head = Linear((("lm_head", vocab_size),), hidden_size)
    return Architecture(
        vocab_size=vocab_size,
        max_context=served_context(config),
        hidden_size=hidden_size,
        embedding=embedding,
        embedding_scale=embedding_scale,
        layers=layers,
        final_norm=rms_norm(config, "model.norm", offset=norm_offset),
        head=embedding if config.get("tie_word_embeddings") else head,
    )


def text_part(config: Config) -> Config:
    """Return the config of the text part of a model that also sees or hears.

    If the outer config says whether the head is tied, that counts.
    """
    text, key = config.section("text_config"), "tie_word_embeddings"
    return text.with_values(**{key: config.get(key)}) if key in config.values else text

"""This family is Gemma 4, by itself or as the text part of a model that also sees and hears."""

from __future__ import annotations

import functools

import attrs

from triolet.model._spec._architecture import Architecture, LayerEmbeddings
from triolet.model._spec._builders import (
    ByLayer,
    attention,
    decoder,
    experts,
    gated_mlp,
    linear,
    read_activation,
    rms_norm,
    sliding_layers,
    text_part,
)
from triolet.model._spec._config import Config
from triolet.model._spec._layers import Attention, FeedForward, LayerEmbedding
from triolet.model._spec._weights import Parameter

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "tie_word_embeddings": True,
}
_ROPES = {
    "sliding_attention": {"rope_theta": 10_000},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def gemma4(config: Config) -> Architecture:
    return gemma4_text(text_part(config))


def gemma4_unified(config: Config) -> Architecture:
    return gemma4_unified_text(text_part(config))


def gemma4_unified_text(config: Config) -> Architecture:
    """The models that have no towers have no embeddings for their layers either."""
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return gemma4_text(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def gemma4_text(config: Config) -> Architecture:
    """Gemma 4 has Gemma 3's local and global layers, and scales the stream after each of them."""
    config = config.with_defaults(**_DEFAULTS)
    model = decoder(
        config,
        mixer=_attention(config),
        feed_forward=functools.partial(_feed_forward, config),
        embedding_scale=config.count("hidden_size") ** 0.5,
    )
    has_embeddings = bool(config.get("hidden_size_per_layer_input"))
    layers = tuple(
        attrs.evolve(
            layer,
            embedding=_layer_embedding(config, number) if has_embeddings else None,
            scale=Parameter(f"model.layers.{number}.layer_scalar", (1,)),
        )
        for number, layer in enumerate(model.layers)
    )
    cap = "final_logit_softcapping"
    return attrs.evolve(
        model,
        layers=layers,
        layer_embeddings=_layer_embeddings(config) if has_embeddings else None,
        logit_cap=config.number(cap) if config.get(cap) else None,
    )


def _attention(config: Config) -> ByLayer[Attention]:
    """Global layers have larger heads, and may take their values from the keys' own projection.

    The last layers may read the keys and values of the latest layer of their kind that has any.
    """
    listed = sliding_layers(config, otherwise=lambda number: (number + 1) % 6 != 0)
    last, bias = config.count("num_hidden_layers") - 1, bool(config.get("attention_bias"))

    def is_local(number: int) -> bool:
        return listed(number) and number != last

    def describe(number: int) -> Attention:
        own = attention(
            _config_of_layer(config, number, is_local(number)),
            slides=is_local,
            scale=1,
            qkv_bias=bias,
            output_bias=bias,
            head_norms=True,
            output_norm="post_attention_layernorm",
        )(number)
        queries, keys, values = own.qkv.parts
        if number >= (first := _first_sharing(config)):
            alike = [each for each in range(first) if is_local(each) == is_local(number)]
            if not alike:
                raise ValueError(f"layer {number} has no earlier one whose keys it could share")
            qkv = attrs.evolve(own.qkv, parts=(queries,))
            return attrs.evolve(own, qkv=qkv, key_norm=None, keys_from=describe(alike[-1]))
        if config.get("attention_k_eq_v") and not is_local(number):
            values = keys
        qkv = attrs.evolve(own.qkv, parts=(queries, keys, values))
        return attrs.evolve(own, qkv=qkv, value_norm=rms_norm(config, None, own.head_dim))

    return describe


def _config_of_layer(config: Config, number: int, is_local: bool) -> Config:
    """Newer configs list what differs in each layer, and older ones say it of global layers."""
    own: dict[str, object] = {}
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config").values
        own = {int(key): values for key, values in listed.items()}.get(number, {})
    elif not is_local:
        own["head_dim"] = config.count("global_head_dim")
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    ropes = config.section("rope_parameters").values or _ROPES
    rope = ropes["sliding_attention" if is_local else "full_attention"]
    return config.with_values(**own, rope_parameters=rope)


def _first_sharing(config: Config) -> int:
    return config.count("num_hidden_layers") - int(config.get("num_kv_shared_layers") or 0)


def _feed_forward(config: Config, number: int) -> FeedForward:
    """With experts, the usual MLP is the shared one, and each of the two has norms of its own."""
    if config.get("use_double_wide_mlp") and number >= _first_sharing(config):
        config = config.with_values(intermediate_size=2 * config.count("intermediate_size"))
    activation = read_activation(config, "hidden_activation")
    before, after = "pre_feedforward_layernorm", "post_feedforward_layernorm"
    mlp = functools.partial(gated_mlp, config, activation=activation, input_norm=before)
    if not config.get("enable_moe_block"):
        return mlp(output_norm=after)(number)

    mixture = experts(
        config,
        module="experts",
        size_key="moe_intermediate_size",
        chosen_key="top_k_experts",
        activation=activation,
        input_norm=f"{before}_2",
        sum_norm=f"{after}_2",
    )(number)
    layer, size = f"model.layers.{number}", config.count("hidden_size")
    plain = rms_norm(config, None)
    return attrs.evolve(
        mixture,
        input_norm=attrs.evolve(plain, weight=f"{layer}.router.scale", scale=size**-0.5),
        router=linear(f"{layer}.router", {"proj": mixture.num_experts}, size),
        expert_scales=Parameter(f"{layer}.router.per_expert_scale", (mixture.num_experts,)),
        shared=mlp(output_norm=f"{after}_1")(number),
        output_norm=rms_norm(config, f"{layer}.{after}"),
    )


def _layer_embedding(config: Config, number: int) -> LayerEmbedding:
    hidden_size, size = config.count("hidden_size"), config.count("hidden_size_per_layer_input")
    layer = f"model.layers.{number}"
    return LayerEmbedding(
        start=number * size,
        size=size,
        activation=read_activation(config, "hidden_activation"),
        gate=linear(layer, {"per_layer_input_gate": size}, hidden_size),
        down=linear(layer, {"per_layer_projection": hidden_size}, size),
        output_norm=rms_norm(config, f"{layer}.post_per_layer_input_norm"),
    )


def _layer_embeddings(config: Config) -> LayerEmbeddings:
    """The two terms are averaged as vectors are, so each is divided by the root of 2."""
    hidden_size, size = config.count("hidden_size"), config.count("hidden_size_per_layer_input")
    width, num_rows = (
        config.count("num_hidden_layers") * size,
        config.count("vocab_size_per_layer_input"),
    )
    if num_rows < config.count("vocab_size"):
        raise ValueError(f"only {num_rows} of its tokens have embeddings for the layers")
    norm = rms_norm(config, "model.per_layer_projection_norm", size)
    return LayerEmbeddings(
        table=linear("model", {"embed_tokens_per_layer": num_rows}, width),
        table_scale=(size / 2) ** 0.5,
        projection=linear("model", {"per_layer_model_projection": width}, hidden_size),
        # The projection is divided by the root of the hidden size, which only the epsilon feels.
        norm=attrs.evolve(norm, epsilon=norm.epsilon * hidden_size, scale=0.5**0.5),
    )

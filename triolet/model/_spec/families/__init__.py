"""Reads a ``config.json``. A family is a few lines on how it differs from Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture, Layer, Linear, Rope
from triolet.model._spec._rope import context_range, make_rope

Config = Mapping[str, Any]


@attrs.frozen(kw_only=True)
class Family:
    defaults: Config  # For what a config may leave out.
    # Whether a layer has the sliding window, for configs without ``layer_types``.
    slides: Callable[[Config, int], object] = lambda config, number: False
    rotates: Callable[[Config, int], object] = lambda config, number: True
    has_qkv_bias: bool = False
    has_head_norms: bool = False
    has_fused_weights: bool = False
    # Norms after attention and the MLP too, stored as offsets from 1, and scaled embeddings.
    is_gemma: bool = False


def _qwen_slides(config: Config, number: int) -> object:
    return config.get("use_sliding_window") and number >= config.get("max_window_layers", 28)


def _smollm_rotates(config: Config, number: int) -> object:
    listed = config.get("no_rope_layers")  # Despite its name, it has 1 for a layer with RoPE.
    return listed[number] if listed else (number + 1) % config.get("no_rope_layer_interval", 4)


_COMMON = {"rope_theta": 10_000, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096}
FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        defaults={"max_position_embeddings": 131_072, "sliding_window": 4096},
        slides=lambda config, number: True,
    ),
    "qwen2": Family(defaults=_QWEN, slides=_qwen_slides, has_qkv_bias=True),
    "qwen3": Family(defaults=_QWEN | {"head_dim": 128}, slides=_qwen_slides, has_head_norms=True),
    "phi3": Family(
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        slides=lambda config, number: True,
        has_fused_weights=True,
    ),
    "smollm3": Family(
        defaults={
            "max_position_embeddings": 32_768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        slides=lambda config, n: (
            config.get("use_sliding_window") and not _smollm_rotates(config, n)
        ),
        rotates=_smollm_rotates,
    ),
    "gemma3_text": Family(
        defaults={
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 10_000,
            "tie_word_embeddings": True,
        },
        slides=lambda config, number: (number + 1) % config.get("sliding_window_pattern", 6),
        has_head_norms=True,
        is_gemma=True,
    ),
}
_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def describe(config: Config, max_context: int | None = None) -> Architecture:
    """Describe the model, for a context of *max_context* or else its own.

    Raises:
        StartupError: If it is a model that no back end would compute correctly.
    """
    if config.get("quantization_config"):
        raise StartupError(
            "the checkpoint is already quantized; use the original one, with --quantize int8 "
            "to make it smaller"
        )
    name, root = str(config.get("model_type")), ""
    if name == "gemma3" and isinstance(text := config.get("text_config"), dict):
        name, root, config = "gemma3_text", "language_model.", text  # Beside a vision tower.
    if name not in FAMILIES:
        raise StartupError(
            f"the architecture {name!r} is not supported; choose a model whose config.json has "
            f"one of these as its model_type: {', '.join(FAMILIES)}"
        )
    for key in filter(config.get, _UNSUPPORTED):
        raise StartupError(f"the model's {key} is not supported; choose another model")
    try:
        family = FAMILIES[name]
        return _describe(family, {**_COMMON, **family.defaults, **config}, root, max_context)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}; restore the model's own file") from None
    except (TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
        raise StartupError(f"config.json is wrong: {error}; restore the model's own file") from None


def _describe(family: Family, config: Config, root: str, max_context: int | None) -> Architecture:
    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {value!r}, not a positive integer")
        return value

    vocab, hidden, mlp = count("vocab_size"), count("hidden_size"), count("intermediate_size")
    heads = count("num_attention_heads")
    kv_heads, head_dim = count("num_key_value_heads", heads), count("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads} heads of size {head_dim} can't share {kv_heads} rotary KV heads")
    queries, keys = heads * head_dim, kv_heads * head_dim
    activation = config.get("hidden_activation") or config["hidden_act"]
    if activation not in _ACTIVATIONS:
        raise StartupError(f"the activation {activation!r} is not supported; choose another model")
    count("max_position_embeddings")
    usual, longest = context_range(_rope_parameters(config, is_sliding=False))
    if (context := max_context or usual) > longest:
        raise StartupError(
            f"--max-context is {context}, but the model was made for at most {longest} tokens; "
            "lower it or leave it out"
        )

    def layer(number: int) -> Layer:
        prefix = f"{root}model.layers.{number}"

        def linear(module: str, inputs: int, bias: object, fused: str = "", **sizes: int) -> Linear:
            if fused and family.has_fused_weights:
                sizes = {fused: sum(sizes.values())}
            parts = tuple((f"{prefix}.{module}.{name}", size) for name, size in sizes.items())
            return Linear(parts, inputs, bool(bias))

        def norms(first: str, second: str) -> tuple[str, str]:
            return f"{prefix}.{first}.weight", f"{prefix}.{second}.weight"

        bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        kinds = config.get("layer_types")
        is_sliding = (
            kinds[number] == "sliding_attention" if kinds else family.slides(config, number)
        )
        rope = make_rope(_rope_parameters(config, is_sliding=bool(is_sliding)), head_dim, context)
        # What is the norm before the MLP in Llama is, by the same name, another one in Gemma.
        after = norms("post_attention_layernorm", "post_feedforward_layernorm")
        before = norms("input_layernorm", "pre_feedforward_layernorm")
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            attention_norm=before[0],
            qkv=linear("self_attn", hidden, bias or family.has_qkv_bias, "qkv_proj", **qkv),
            output=linear("self_attn", queries, bias, o_proj=hidden),
            mlp_norm=before[1] if family.is_gemma else after[0],
            gate_up=linear("mlp", hidden, mlp_bias, "gate_up_proj", gate_proj=mlp, up_proj=mlp),
            down=linear("mlp", mlp, mlp_bias, down_proj=hidden),
            rope=rope if family.rotates(config, number) else Rope(),
            window=count("sliding_window") if is_sliding and config.get("sliding_window") else None,
            head_norms=norms("self_attn.q_norm", "self_attn.k_norm")
            if family.has_head_norms
            else None,
            post_norms=after if family.is_gemma else None,
        )

    embedding = Linear(((f"{root}model.embed_tokens", vocab),), hidden)
    tied = config.get("tie_word_embeddings")
    return Architecture(
        vocab_size=vocab,
        max_context=context,
        hidden_size=hidden,
        mlp_size=mlp,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=float(config["rms_norm_eps"]),
        norm_offset=float(family.is_gemma),
        activation=_ACTIVATIONS[activation],
        attention_scale=float(config.get("query_pre_attn_scalar", head_dim) ** -0.5),
        embedding_scale=hidden**0.5 if family.is_gemma else 1.0,
        embedding=embedding,
        layers=tuple(map(layer, range(count("num_hidden_layers")))),
        final_norm=f"{root}model.norm.weight",
        head=embedding if tied else Linear(((f"{root}lm_head", vocab),), hidden),
    )


def _rope_parameters(config: Config, *, is_sliding: bool) -> Config:
    """Newer configs have them in one place, by the kind of layer if that matters."""
    parameters: Any = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    parameters = parameters.get("sliding_attention" if is_sliding else "full_attention", parameters)
    if is_sliding and "rope_local_base_freq" in config:
        scaling = (
            {} if "rope_theta" in parameters else {"rope_theta": config["rope_local_base_freq"]}
        )
    return {**config, **parameters, **scaling}

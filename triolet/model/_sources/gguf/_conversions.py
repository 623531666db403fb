"""What llama.cpp's converter does for each of GGUF's architectures, beyond what it does for all.

Each function is given the config so far, and returns the entries to add to it or replace.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from gguf import Keys

from triolet.model._sources.gguf._settings import Settings, without_nulls

# The `gguf` package lags behind the converter, and lacks these.
_ROPE_PATTERN = "{arch}.attention.rope_pattern"
_RECURRENT_LAYERS = "{arch}.attention.recurrent_layers"


def _llama(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF calls Mistral and Mixtral Llamas, and only a window or experts set them apart."""
    window = settings.get(Keys.Attention.SLIDING_WINDOW, int)
    if mixture := _experts(settings):
        return {"model_type": "mixtral", "sliding_window": window, **mixture}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _mistral3(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """Mistral Small 3 is Ministral 3 with none of these settings."""
    more = {
        "mscale": 1,
        "mscale_all_dim": settings.get(Keys.Rope.SCALING_YARN_LOG_MUL, float),
        "llama_4_scaling_beta": settings.get(Keys.Attention.TEMPERATURE_SCALE, float),
    }
    return {
        "model_type": "ministral3",
        "sliding_window": settings.get(Keys.Attention.SLIDING_WINDOW, int),
        "rope_scaling": config["rope_scaling"] | more,
    }


def _granite(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    if settings.get(Keys.Rope.SCALING_FINETUNED, bool) is False:  # It means this only here.
        raise settings.metadata.unsupported("a Granite without RoPE")
    mixture, scale = _experts(settings), settings.get(Keys.Attention.SCALE, float)
    return {
        "model_type": "granitemoe" if mixture else "granite",
        "attention_multiplier": scale or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get(Keys.LLM.EMBEDDING_SCALE, float),
        "residual_multiplier": settings.get(Keys.LLM.RESIDUAL_SCALE, float),
        "logits_scaling": settings.get(Keys.LLM.LOGIT_SCALE, float),
        **mixture,
    }


def _qwen3_moe(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The file doesn't say that the chosen experts' weights add up to 1, as they all do so far."""
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **_experts(settings)}


def _qwen3_5(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The converter puts the value heads of a recurrent layer in an order of its own.

    That order is kept, since quantized columns can't be moved.
    """
    mixture, num_heads = _experts(settings), settings.count(Keys.SSM.TIME_STEP_RANK)
    recurs = settings.by_layer(_RECURRENT_LAYERS, bool, config["num_hidden_layers"])
    shared_size = settings.get(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, int)
    return {
        "model_type": "qwen3_5_moe_text" if mixture else "qwen3_5_text",
        "layer_types": _layer_types("linear_attention", recurs),
        "full_attention_interval": settings.get(Keys.LLM.FULL_ATTENTION_INTERVAL, int),
        "linear_conv_kernel_dim": settings.count(Keys.SSM.CONV_KERNEL),
        "linear_num_key_heads": settings.count(Keys.SSM.GROUP_COUNT),
        "linear_key_head_dim": settings.count(Keys.SSM.STATE_SIZE),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": settings.count(Keys.SSM.INNER_SIZE) // num_heads,
        "linear_key_heads_take_turns": True,
        "shared_expert_intermediate_size": shared_size,
        **mixture,
    }


def _gpt_oss(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "gpt_oss",
        "rope_scaling": {"truncate": False} | config["rope_scaling"],  # Older files don't say.
        **_sliding(settings, config, 2),
        **_experts(settings),
    }


def _phi3(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"sliding_window": settings.get(Keys.Attention.SLIDING_WINDOW, int)}


def _smollm3(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": settings.by_layer(_ROPE_PATTERN, bool, config["num_hidden_layers"])}


def _gemma3(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The file doesn't say how scores are scaled. Only the 27B, with 62 layers, is unusual."""
    is_27b = config["num_hidden_layers"] == 62
    share = config["hidden_size"] // config["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": share if is_27b else config["head_dim"],
        "rope_local_base_freq": settings.get(Keys.Rope.FREQ_BASE_SWA, float),
        **_sliding(settings, config, 6),
    }


def _gemma4(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The usual keys describe the global layers, and the local ones have keys of their own."""
    num_layers, sliding = config["num_hidden_layers"], _sliding(settings, config, 6)
    is_local = [kind == "sliding_attention" for kind in sliding["layer_types"]]
    local_dim = settings.count(Keys.Attention.KEY_LENGTH_SWA)
    if settings.get(Keys.Rope.DIMENSION_COUNT_SWA, int) not in (None, local_dim):
        raise settings.metadata.unsupported("a RoPE that turns only a part of each local head")
    kv_heads = settings.counts(Keys.Attention.HEAD_COUNT_KV, num_layers)
    sizes = settings.counts(Keys.LLM.FEED_FORWARD_LENGTH, num_layers)
    first_global = f"blk.{[*is_local[:-1], False].index(False)}"
    with_values = (f"{first_global}.attn_{name}.weight" for name in ("v", "qkv"))
    local_rope = {"rope_theta": settings.get(Keys.Rope.FREQ_BASE_SWA, float) or 10_000}
    mixture = _experts(settings)
    return {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(number): {"num_key_value_heads": count} | ({"head_dim": local_dim} if local else {})
            for number, (count, local) in enumerate(zip(kv_heads, is_local, strict=True))
        },
        "rope_scaling": None,
        "rope_parameters": {
            "sliding_attention": local_rope,
            "full_attention": config["rope_scaling"],
        },
        "attention_k_eq_v": not any(name in settings.tensors for name in with_values),
        "num_kv_shared_layers": settings.get(Keys.Attention.SHARED_KV_LAYERS, int),
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": settings.get(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, int) or 0,
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": settings.get(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, float),
        "enable_moe_block": bool(mixture),
        "top_k_experts": mixture.get("num_experts_per_tok"),
        **sliding,
        **mixture,
    }


def _experts(settings: Settings) -> dict[str, Any]:
    """Return nothing for a dense model. Families have two names for the number of experts."""
    size = settings.get(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH, int)
    if not (count := settings.get(Keys.LLM.EXPERT_COUNT, int)):
        return {}
    return without_nulls(
        {
            "num_experts": count,
            "num_local_experts": count,
            "num_experts_per_tok": settings.count(Keys.LLM.EXPERT_USED_COUNT),
            "moe_intermediate_size": size,
        }
    )


def _sliding(settings: Settings, config: Mapping[str, Any], usual_period: int) -> dict[str, Any]:
    """A file lists the layers that slide, or says that the last of every few doesn't."""
    window, num_layers = (
        settings.get(Keys.Attention.SLIDING_WINDOW, int),
        config["num_hidden_layers"],
    )
    slides = settings.by_layer(Keys.Attention.SLIDING_WINDOW_PATTERN, bool, num_layers)
    if slides is None:
        period = settings.get(Keys.Attention.SLIDING_WINDOW_PATTERN, int) or usual_period
        slides = [bool(window and (number + 1) % period) for number in range(num_layers)]
    return {"sliding_window": window, "layer_types": _layer_types("sliding_attention", slides)}


def _layer_types(special: str, switches: list[bool] | None) -> list[str]:
    return [special if switch else "full_attention" for switch in switches or []]


@attrs.frozen
class Conversion:
    """Says how to read one of GGUF's architectures.

    Attributes:
        interleaves: Whether the converter reordered the rows of each query head and key head, so
            that the two dimensions that RoPE turns together are neighbours.
        feed_forward_norm: What the file calls the norm before a feed-forward.
        has_sizes_by_layer: Whether *read_more* reads the number of KV heads and the MLP's size.
    """

    read_more: Callable[[Settings, Mapping[str, Any]], dict[str, Any]] = lambda *_: {}
    interleaves: bool = False
    feed_forward_norm: str = "ffn_norm"
    has_sizes_by_layer: bool = False


CONVERSIONS = {
    "llama": Conversion(_llama, interleaves=True),
    "mistral3": Conversion(_mistral3, interleaves=True),
    "qwen2": Conversion(),
    "qwen3": Conversion(),
    "qwen3moe": Conversion(_qwen3_moe),
    "qwen35": Conversion(_qwen3_5, feed_forward_norm="post_attention_norm"),
    "qwen35moe": Conversion(_qwen3_5, feed_forward_norm="post_attention_norm"),
    "phi3": Conversion(_phi3),
    "smollm3": Conversion(_smollm3, interleaves=True),
    "gemma3": Conversion(_gemma3),
    "gemma4": Conversion(_gemma4, has_sizes_by_layer=True),
    "granite": Conversion(_granite, interleaves=True),
    "granitemoe": Conversion(_granite, interleaves=True),
    "gpt-oss": Conversion(_gpt_oss, feed_forward_norm="post_attention_norm"),
}
"""By the name of the architecture, which is the ``model_type`` unless ``read_more`` gives one."""

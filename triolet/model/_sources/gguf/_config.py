"""Turns a GGUF file's metadata back into the ``config.json`` that the converter started from.

So a family is described once, and knows nothing of GGUF.
"""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from gguf import Keys

from triolet._errors import StartupError
from triolet.model._sources.gguf._conversions import CONVERSIONS, Conversion
from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._sources.gguf._roles import EMBEDDING, HEAD
from triolet.model._sources.gguf._settings import Settings, without_nulls
from triolet.model._sources.gguf._shards import Shards
from triolet.model._sources.gguf._tensors import ROPE_TENSORS, read_rows

_logger = logging.getLogger("triolet")

_YARN_TRUNCATE = "{arch}.rope.scaling.yarn_truncate"
_OLDER_SCALING_FACTOR = "{arch}.rope.scale_linear"
# These settings say nothing that the tensors and the other settings don't, or only about images.
_REDUNDANT = (
    Keys.LLM.VOCAB_SIZE,
    Keys.Attention.VALUE_LENGTH,
    Keys.Attention.VALUE_LENGTH_SWA,
    Keys.Rope.SCALING_FINETUNED,
    Keys.Rope.DIMENSION_SECTIONS,
)
# A model can't do without these, unless they are 0.
_ESSENTIAL = (
    Keys.LLM.EXPERT_COUNT,
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING,
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
)
_STOPPED = 1e30  # The converter divides a frequency by this to keep its pair from turning.


def read_config(shards: Shards) -> tuple[dict[str, Any], Conversion]:
    """Return the model's config, and what the converter did to a model of its architecture."""
    metadata = shards.metadata
    settings = Settings(metadata, _read_architecture(metadata), shards.tensors)
    conversion = CONVERSIONS[settings.name]
    if (embedding := shards.tensors.get(f"{EMBEDDING}.weight")) is None:
        raise metadata.damaged(f"it lacks the tensor {EMBEDDING}.weight")
    hidden_size = settings.count(Keys.LLM.EMBEDDING_LENGTH)
    num_heads = settings.count(Keys.Attention.HEAD_COUNT)
    head_dim = settings.get(Keys.Attention.KEY_LENGTH, int) or max(1, hidden_size // num_heads)
    if (num_layers := settings.count(Keys.LLM.BLOCK_COUNT)) > len(shards.tensors):
        raise metadata.damaged(f"it has too few tensors for its {num_layers} layers")
    # The last layers may be for guessing further tokens, which we don't do.
    num_layers -= max(0, settings.get(Keys.LLM.NEXTN_PREDICT_LAYERS, int) or 0)
    if num_layers < 1:
        raise metadata.damaged("all its layers are for guessing further tokens")
    config = {
        "model_type": settings.name,
        "vocab_size": embedding.shape[0],
        "max_position_embeddings": settings.count(Keys.LLM.CONTEXT_LENGTH),
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "head_dim": head_dim,
        "rms_norm_eps": metadata.require(settings.key(Keys.Attention.LAYERNORM_RMS_EPS), float),
        "tie_word_embeddings": f"{HEAD}.weight" not in shards.tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in shards.tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in shards.tensors,
        **_read_rope(settings, shards, head_dim),
    }
    if not conversion.has_sizes_by_layer:
        config["num_key_value_heads"] = settings.get(Keys.Attention.HEAD_COUNT_KV, int) or num_heads
        config["intermediate_size"] = settings.get(Keys.LLM.FEED_FORWARD_LENGTH, int)
    config |= conversion.read_more(settings, config)
    _check_unread(settings)
    return without_nulls(config), conversion


def _check_unread(settings: Settings) -> None:
    """Refuse or report the settings that nothing has read for this architecture."""
    metadata = settings.metadata
    if settings.get(Keys.Attention.CAUSAL, bool) is False:
        raise metadata.unsupported("attention that is not causal")
    unread = {*metadata.unread(f"{settings.name}.")} - {*map(settings.key, _REDUNDANT)}
    for key in unread.intersection(map(settings.key, _ESSENTIAL)):
        if metadata.get(key, float):
            raise metadata.unsupported(key)
        unread.remove(key)
    if unread:
        _logger.warning(
            "%s has settings that are not supported, and they are ignored: %s",
            metadata.path,
            ", ".join(sorted(unread)),
        )


def _read_architecture(metadata: Metadata) -> str:
    kind = metadata.get(Keys.General.TYPE, str) or "model"
    if kind == "mmproj" or metadata.get(Keys.General.ARCHITECTURE, str) == "clip":
        raise StartupError(
            f"{metadata.path} is an mmproj, which has only the part of a model that sees images "
            "or hears sound; name the language model's own .gguf file"
        )
    if kind != "model":
        raise StartupError(
            f"{metadata.path} is not a model, but of the type {kind!r}; name a model's .gguf file"
        )
    if (name := metadata.require(Keys.General.ARCHITECTURE, str)) not in CONVERSIONS:
        remedy = f"choose a GGUF file that has one of these: {', '.join(CONVERSIONS)}"
        raise metadata.unsupported(f"the architecture {name!r}", remedy)
    return name


def _read_rope(settings: Settings, shards: Shards, head_dim: int) -> dict[str, Any]:
    size = settings.get(Keys.Rope.DIMENSION_COUNT, int) or head_dim
    factor = settings.get(Keys.Rope.SCALING_FACTOR, float)
    factor = factor or settings.get(_OLDER_SCALING_FACTOR, float)
    kind = settings.get(Keys.Rope.SCALING_TYPE, str) or "linear"
    is_plain = kind == "none" or (kind in ("linear", "yarn") and not factor)
    scaling: dict[str, Any] = {"rope_type": "default" if is_plain else kind, "factor": factor}
    if kind == "yarn":
        scaling["beta_fast"] = settings.get(Keys.Rope.SCALING_YARN_BETA_FAST, float)
        scaling["beta_slow"] = settings.get(Keys.Rope.SCALING_YARN_BETA_SLOW, float)
        scaling["truncate"] = settings.get(_YARN_TRUNCATE, bool)
    for name in ROPE_TENSORS.keys() & shards.tensors.keys():
        scaling[ROPE_TENSORS[name]] = _read_divisors(shards, name, size // 2)
    if "long_factor" in scaling:
        scaling["attention_factor"] = settings.get(Keys.Rope.SCALING_ATTN_FACTOR, float)
    return {
        "rope_theta": settings.get(Keys.Rope.FREQ_BASE, float) or 10_000,
        # The product with `head_dim` is rounded down, so the half keeps it from falling short.
        "partial_rotary_factor": 1 if size == head_dim else (size + 0.5) / head_dim,
        "original_max_position_embeddings": settings.get(Keys.Rope.SCALING_ORIG_CTX_LEN, int),
        "rope_scaling": without_nulls(scaling),
    }


def _read_divisors(shards: Shards, name: str, count: int) -> list[float]:
    entry = shards.tensors[name]
    if entry.shape == (count,) and entry.format.name == "F32":
        values = entry.format.widen(read_rows(entry, range(count))).ravel()
        if np.all(values > 0):
            return list(np.where(values < _STOPPED, values, np.inf).tolist())
    raise shards.metadata.damaged(f"its {name} must be {count} positive numbers in float32")

"""Turns a GGUF file's metadata back into the ``config.json`` that the converter started from.

So a family is described once, and knows nothing of GGUF.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np
from gguf import Keys

from triolet._errors import StartupError
from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._sources.gguf._shards import Shards
from triolet.model._sources.gguf._tensors import EMBEDDING, HEAD, ROPE_TENSORS, read_rows

_logger = logging.getLogger("triolet")

T = TypeVar("T")

_ROPE_PATTERN = "{arch}.attention.rope_pattern"
_YARN_TRUNCATE = "{arch}.rope.scaling.yarn_truncate"
_OLDER_SCALING_FACTOR = "{arch}.rope.scale_linear"
# These settings say nothing that the tensors and the other settings don't.
_REDUNDANT = (Keys.LLM.VOCAB_SIZE, Keys.Attention.VALUE_LENGTH, Keys.Rope.SCALING_FINETUNED)


@attrs.frozen
class _Settings:
    """The metadata under one architecture's name, which a key has as ``{arch}``."""

    metadata: Metadata
    name: str

    def key(self, pattern: str) -> str:
        return pattern.format(arch=self.name)

    def get(self, pattern: str, kind: type[T]) -> T | None:
        return self.metadata.get(self.key(pattern), kind)

    def count(self, pattern: str) -> int:
        if (value := self.metadata.require(self.key(pattern), int)) < 1:
            raise self.metadata.damaged(f"its {self.key(pattern)} is {value}")
        return value

    def by_layer(self, pattern: str) -> list[bool] | None:
        """Return a list that has a switch for each layer, if the key holds a list."""
        key = self.key(pattern)
        return self.metadata.require_list(key, bool) if self.metadata.is_list(key) else None


def _llama(settings: _Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF calls Mistral a Llama, and only a window sets the two apart."""
    window = settings.get(Keys.Attention.SLIDING_WINDOW, int)
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _phi3(settings: _Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"sliding_window": settings.get(Keys.Attention.SLIDING_WINDOW, int)}


def _smollm3(settings: _Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": settings.by_layer(_ROPE_PATTERN)}


def _gemma3(settings: _Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The file doesn't say how scores are scaled. Only the 27B, with 62 layers, is unusual."""
    is_27b = config["num_hidden_layers"] == 62
    share = config["hidden_size"] // config["num_attention_heads"]
    window = settings.get(Keys.Attention.SLIDING_WINDOW, int)
    slides = settings.by_layer(Keys.Attention.SLIDING_WINDOW_PATTERN)
    period = None if slides else settings.get(Keys.Attention.SLIDING_WINDOW_PATTERN, int)
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": share if is_27b else config["head_dim"],
        "rope_local_base_freq": settings.get(Keys.Rope.FREQ_BASE_SWA, float),
        "sliding_window": window,
        "sliding_window_pattern": period if window else 1,
        "layer_types": slides and [f"{'sliding' if it else 'full'}_attention" for it in slides],
    }


@attrs.frozen
class Conversion:
    """What the converter does for one of GGUF's architectures, beyond what it does for all."""

    interleaves: bool = False  # `GgufSource` says what this means.
    read_more: Callable[[_Settings, Mapping[str, Any]], dict[str, Any]] = lambda *_: {}


CONVERSIONS = {
    "llama": Conversion(interleaves=True, read_more=_llama),
    "qwen2": Conversion(),
    "qwen3": Conversion(),
    "phi3": Conversion(read_more=_phi3),
    "smollm3": Conversion(interleaves=True, read_more=_smollm3),
    "gemma3": Conversion(read_more=_gemma3),
}
"""By the name of the architecture, which is the ``model_type`` unless ``read_more`` gives one."""


def read_config(shards: Shards) -> tuple[dict[str, Any], Conversion]:
    """Return the model's config, and what the converter did to a model of its architecture."""
    metadata = shards.metadata
    settings = _Settings(metadata, _read_architecture(metadata))
    conversion = CONVERSIONS[settings.name]
    if settings.get(Keys.LLM.EXPERT_COUNT, int):
        raise metadata.unsupported("a mixture of experts")
    if (embedding := shards.tensors.get(f"{EMBEDDING}.weight")) is None:
        raise metadata.damaged(f"it lacks the tensor {EMBEDDING}.weight")
    hidden_size = settings.count(Keys.LLM.EMBEDDING_LENGTH)
    num_heads = settings.count(Keys.Attention.HEAD_COUNT)
    head_dim = settings.get(Keys.Attention.KEY_LENGTH, int) or max(1, hidden_size // num_heads)
    if (num_layers := settings.count(Keys.LLM.BLOCK_COUNT)) > len(shards.tensors):
        raise metadata.damaged(f"it has too few tensors for its {num_layers} layers")
    config = {
        "model_type": settings.name,
        "vocab_size": embedding.shape[0],
        "max_position_embeddings": settings.count(Keys.LLM.CONTEXT_LENGTH),
        "hidden_size": hidden_size,
        "intermediate_size": settings.count(Keys.LLM.FEED_FORWARD_LENGTH),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get(Keys.Attention.HEAD_COUNT_KV, int) or num_heads,
        "head_dim": head_dim,
        "rms_norm_eps": metadata.require(settings.key(Keys.Attention.LAYERNORM_RMS_EPS), float),
        "tie_word_embeddings": f"{HEAD}.weight" not in shards.tensors,
        "attention_bias": "blk.0.attn_q.bias" in shards.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in shards.tensors,
        "attn_logit_softcapping": settings.get(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, float),
        "final_logit_softcapping": settings.get(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, float),
        "use_bidirectional_attention": settings.get(Keys.Attention.CAUSAL, bool) is False,
        **_read_rope(settings, shards, head_dim),
    }
    config |= conversion.read_more(settings, config)
    if ignored := {*metadata.unread(f"{settings.name}.")} - {*map(settings.key, _REDUNDANT)}:
        _logger.warning(
            "%s has settings that are not supported, and they are ignored: %s",
            metadata.path,
            ", ".join(sorted(ignored)),
        )
    return _without_nulls(config), conversion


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


def _read_rope(settings: _Settings, shards: Shards, head_dim: int) -> dict[str, Any]:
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
        "partial_rotary_factor": None if size == head_dim else (size + 0.5) / head_dim,
        "original_max_position_embeddings": settings.get(Keys.Rope.SCALING_ORIG_CTX_LEN, int),
        "rope_scaling": _without_nulls(scaling),
    }


def _read_divisors(shards: Shards, name: str, count: int) -> list[float]:
    entry = shards.tensors[name]
    if entry.shape == (count,) and entry.format.name == "F32":
        values = entry.format.widen(read_rows(entry, range(count))).ravel()
        if np.all(values > 0):
            return list(values.tolist())
    raise shards.metadata.damaged(f"its {name} must be {count} positive numbers in float32")


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}

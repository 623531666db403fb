"""A family is a function from a ``config.json`` to an `Architecture`, and knows no back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._config import Config
from triolet.model._spec.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    idefics3,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)

FAMILIES: Mapping[str, Callable[[Config], Architecture]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "ministral3": mistral.ministral3,
    "mistral3": mistral.mistral3,
    "qwen2": qwen.qwen2,
    "qwen2_vl": qwen.qwen2_vl,
    "qwen2_5_vl": qwen.qwen2_vl,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "phi3": phi3.phi3,
    "smollm3": smollm3.smollm3,
    "idefics3": idefics3.idefics3,
    "smolvlm": idefics3.idefics3,
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3_text,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified": gemma4.gemma4_unified,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "gpt_oss": gpt_oss.gpt_oss,
}
"""The family for each ``model_type``."""


def describe(
    values: Mapping[str, Any], max_context: int | None = None, origin: str = "config.json"
) -> Architecture:
    """Describe the model that has this config, for a context of *max_context* or else its own.

    Args:
        origin: What an error calls the place that the config came from.

    Raises:
        StartupError: If it is a model that no back end would compute correctly.
    """
    config, name = Config(values, max_context), str(values.get("model_type"))
    if name not in FAMILIES:
        raise StartupError(
            f"the architecture {name!r} is not supported by this back end, which runs "
            f"{', '.join(FAMILIES)}; leave out --backend, and transformers will be tried"
        )
    try:
        return _unless_incomplete(FAMILIES[name](config), config)
    except KeyError as error:
        raise StartupError(f"{origin} lacks {error}; restore the model's own file") from None
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        raise StartupError(f"{origin} is wrong: {error}; restore the model's own file") from None


def _unless_incomplete(model: Architecture, config: Config) -> Architecture:
    """Refuse a model whose config asks for something that its family has left out."""
    left_out = ["attn_logit_softcapping", *["final_logit_softcapping"] * (model.logit_cap is None)]
    for part in config, config.section("text_config"):
        sees_ahead = part.get("use_bidirectional_attention") not in (None, False, "vision")
        if sees_ahead or part.get("is_causal") is False:
            raise StartupError(
                "the model is not causal, so it can't generate; choose another model"
            )
        if key := next(filter(part.get, left_out), None):
            raise StartupError(f"the model's {key} is not supported; choose another model")
    return model

"""A family is a function from a ``config.json`` to an `Architecture`, and knows no back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from triolet._errors import StartupError
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._config import Config
from triolet.model._spec.families import gemma3, llama, mistral, phi3, qwen, smollm3

FAMILIES: Mapping[str, Callable[[Config], Architecture]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "phi3": phi3.phi3,
    "smollm3": smollm3.smollm3,
    "gemma3": gemma3.gemma3,
    "gemma3_text": gemma3.gemma3_text,
}
"""The family for each ``model_type``."""

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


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
    if config.get("quantization_config"):
        raise StartupError(
            "the checkpoint is already quantized; use the original one, with --quantize int8 "
            "to make it smaller"
        )
    if name not in FAMILIES:
        raise StartupError(
            f"the architecture {name!r} is not supported; choose a model whose config.json has "
            f"one of these as its model_type: {', '.join(FAMILIES)}"
        )
    try:
        for key in _UNSUPPORTED:
            if config.get(key) or config.section("text_config").get(key):
                raise StartupError(f"the model's {key} is not supported; choose another model")
        return FAMILIES[name](config)
    except KeyError as error:
        raise StartupError(f"{origin} lacks {error}; restore the model's own file") from None
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        raise StartupError(f"{origin} is wrong: {error}; restore the model's own file") from None

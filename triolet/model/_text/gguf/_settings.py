"""Reads the chat templates of a GGUF file, and the sampling that its makers recommend."""

from __future__ import annotations

import logging
from typing import Any

from gguf import Keys

from triolet.model._sources.gguf._metadata import Metadata

_logger = logging.getLogger("triolet")

# These settings would change a reply in llama.cpp, unless they are 0.
_OTHER_SAMPLERS = (Keys.General.SAMPLING_XTC_PROBABILITY, Keys.General.SAMPLING_MIROSTAT)
_SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"


def read_templates(metadata: Metadata) -> dict[str, str]:
    """Return the templates that serve chats, by their names."""
    keys = {
        "default": Keys.Tokenizer.CHAT_TEMPLATE,
        "tool_use": Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="tool_use"),
    }
    return {name: source for name, key in keys.items() if (source := metadata.get(key, str))}


def read_default_options(metadata: Metadata) -> dict[str, Any]:
    """Return the sampling in the runtime's terms."""
    options = {
        "temperature": metadata.get(Keys.General.SAMPLING_TEMP, float),
        "top_p": metadata.get(Keys.General.SAMPLING_TOP_P, float),
        "top_k": metadata.get(Keys.General.SAMPLING_TOP_K, int),
        "min_p": metadata.get(Keys.General.SAMPLING_MIN_P, float),
        "repetition_penalty": metadata.get(Keys.General.SAMPLING_PENALTY_REPEAT, float),
    }
    ignored = [key for key in _OTHER_SAMPLERS if metadata.get(key, float)]
    for prefix in Keys.General.SAMPLING_SEQUENCE, Keys.General.SAMPLING_PENALTY_LAST_N:
        ignored += metadata.unread(prefix)
    for key in *ignored, *metadata.unread(_SUPPRESS_TOKENS):
        _logger.warning("%s in %s is not supported, and is ignored", key, metadata.path)
    return {name: value for name, value in options.items() if value is not None}

"""Reads a checkpoint's tokenizer, chat template and sampling defaults from its files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from triolet._errors import StartupError
from triolet.model._text._template import ChatTemplate
from triolet.model._text._tokenizer import Tokenizer


def load_tokenizer(
    folder: Path, vocab_size: int, end_tokens: frozenset[int], template: str | None = None
) -> Tokenizer:
    """With *template*, a file's path or Jinja source, use that in place of the model's own."""
    file = folder / "tokenizer.json"
    try:
        inner = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(
            f"can't read {file}: {error}; download the model again, or save its tokenizer there"
        ) from None
    inner.no_truncation()
    inner.no_padding()
    config = _read_json(folder / "special_tokens_map.json") | _read_json(
        folder / "tokenizer_config.json"
    )
    end = config.get("eos_token")
    end_token = inner.token_to_id(end["content"] if isinstance(end, dict) else end or "")
    if end_token is not None:
        end_tokens |= {end_token}
    return Tokenizer(inner, load_template(folder, config, template), vocab_size, end_tokens)


def load_default_options(folder: Path) -> dict[str, Any]:
    """The sampling that the model's makers recommend, in the runtime's terms."""
    config = _read_json(folder / "generation_config.json")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    options = {name: config.get(name) for name in names} | {
        "max_tokens": config.get("max_new_tokens")
    }
    if config.get("do_sample") is False:
        options["temperature"] = 0
    return {name: value for name, value in options.items() if value is not None}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"can't read {file}: {error}; download the model again") from None


def load_template(
    folder: Path, config: Mapping[str, Any], override: str | None
) -> ChatTemplate | None:
    file = folder / "chat_template.jinja"
    if override is not None:
        source: Any = override if "{{" in override or "{%" in override else _read(Path(override))
    else:
        source = _read(file) if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        return None
    special_tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    return ChatTemplate(source, special_tokens)


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read the chat template {file}: {error}") from None

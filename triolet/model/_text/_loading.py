"""Reads a checkpoint's tokenizer, chat template and sampling defaults as ``transformers`` does."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from triolet._errors import StartupError
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._files import read_optional_json
from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._text._tokenizer import Tokenizer
from triolet.model._text.templates._images import Placeholder

_logger = logging.getLogger("triolet")

_USUAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These settings would change a reply in `transformers`, unless they have the value given here.
_UNSUPPORTED_OPTIONS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "typical_p": 1,
}
_NO_DEFAULT = "{{ raise_exception('the model has templates by name, but no default one') }}"


def load_text(
    checkpoint: Checkpoint, template: str | None, placeholder: Placeholder | None = None
) -> tuple[Tokenizer, dict[str, Any]]:
    """Return a model's tokenizer, and the options that its makers recommend."""
    folder, vocab_size = checkpoint.folder, checkpoint.outline.vocab_size
    if checkpoint.gguf_metadata is not None:
        return _load_gguf_text(checkpoint.gguf_metadata, vocab_size, template)
    tokenizer = load_tokenizer(folder, vocab_size, checkpoint.end_tokens, template, placeholder)
    return tokenizer, load_default_options(folder)


def load_tokenizer(
    folder: Path,
    vocab_size: int,
    end_tokens: frozenset[int],
    template: str | None = None,
    placeholder: Placeholder | None = None,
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
    config = _read_tokenizer_config(folder)
    try:
        named = _named_tokens(config)
        _add_missing_tokens(inner, folder, config, named)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise StartupError(
            f"the tokenizer's files in {folder} don't agree: {error}; restore the model's own files"
        ) from None
    if "eos_token" in named and (end := inner.token_to_id(named["eos_token"].content)) is not None:
        end_tokens |= {end}
    end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
    source = _find_template(folder, config) if template is None else _read_override(template)
    spellings = {name: token.content for name, token in named.items()}
    return Tokenizer(inner, source, spellings, vocab_size, end_tokens, placeholder)


def load_default_options(folder: Path) -> dict[str, Any]:
    """Return the sampling that the model's makers recommend, in the runtime's terms."""
    config = read_optional_json(folder / "generation_config.json")
    options = {name: config.get(name) for name in _SAMPLING_OPTIONS}
    options["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        options["temperature"] = 0
    for name, neutral in _UNSUPPORTED_OPTIONS.items():
        if config.get(name) and config[name] != neutral:
            _logger.warning("%s in generation_config.json is not supported, and is ignored", name)
    return {name: value for name, value in options.items() if value is not None}


def _load_gguf_text(
    metadata: Metadata, vocab_size: int, template: str | None
) -> tuple[Tokenizer, dict[str, Any]]:
    # Imported here, so that other models start without the `gguf` package.
    from triolet.model._text.gguf._settings import read_default_options, read_templates
    from triolet.model._text.gguf._tokenizer import build_tokenizer, find_end_tokens

    inner, named = build_tokenizer(metadata)
    end_tokens = frozenset(token for token in find_end_tokens(inner, named) if token < vocab_size)
    source = None if template is None else _read_override(template)
    if source is None and (found := read_templates(metadata)):
        source = _as_one_source(found, f"the chat template in {metadata.path}")
    return Tokenizer(inner, source, named, vocab_size, end_tokens), read_default_options(metadata)


def _read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_optional_json(folder / "tokenizer_config.json")
    older = read_optional_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" not in config:
        return config | older
    # For such a config `transformers` ignores the older file, but its classes have defaults.
    return {name: older[name] for name in ("bos_token", "eos_token") if name in older} | config


def _named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """Return the control tokens that a template may use by name, such as ``bos_token``."""
    # The usual ones come first, since a token that is new gets the next free id.
    entries: dict[str, Any] = dict.fromkeys(f"{name}_token" for name in _USUAL_TOKENS)
    entries |= {name: entry for name, entry in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        entries |= extra
    return {
        name: _read_token(entry, special=True)
        for name, entry in entries.items()
        if entry and isinstance(entry, str | dict)  # Others are switches, such as `add_bos_token`.
    }


def _add_missing_tokens(
    inner: tokenizers.Tokenizer,
    folder: Path,
    config: Mapping[str, Any],
    named: Mapping[str, AddedToken],
) -> None:
    """Add the tokens that the files beside ``tokenizer.json`` have and that it lacks."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    unnamed = [_read_token(entry, special=True) for entry in extra if isinstance(extra, list)]
    controls = {token.content: token for token in (*named.values(), *unnamed)}
    if "added_tokens_decoder" in config:
        entries = config["added_tokens_decoder"].items()
        listed = {int(index): _read_token(entry) for index, entry in entries}
    else:
        entries = read_optional_json(folder / "added_tokens.json").items()
        listed = {index: controls.get(text) or AddedToken(text) for text, index in entries}
        listed |= inner.get_added_tokens_decoder()

    named_texts = {token.content for token in named.values()}
    for token in listed.values():
        token.special |= token.content in named_texts
    present = inner.get_added_tokens_decoder()
    # Tokens that are new get the next free ids, and those that are present take the listed flags.
    inner.add_tokens(
        [token for index, token in sorted(listed.items()) if token != present.get(index)]
    )
    for index, token in listed.items():
        if (actual := inner.token_to_id(token.content)) != index:
            raise ValueError(f"{token.content!r} is listed as token {index}, but would be {actual}")
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_tokens([token for text, token in controls.items() if text not in added])


def _read_token(entry: Any, **overrides: bool) -> AddedToken:
    """A token is written as its text, or as an object with its text and some flags."""
    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    flags = {name: entry[name] for name in _TOKEN_FLAGS if name in entry}
    return AddedToken(entry["content"], **flags | overrides)


def _find_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Return the model's own template, from the first of the places that has one."""
    in_config = config.get("chat_template")
    in_json = read_optional_json(folder / "chat_template.json").get("chat_template")
    in_processor = read_optional_json(folder / "processor_config.json").get("chat_template")
    in_file = _read_templates(folder, default="chat_template.jinja")
    in_folder = _read_templates(
        folder / "additional_chat_templates", default="default.jinja", tool_use="tool_use.jinja"
    )
    places: Iterable[Any] = in_file | in_folder, in_config, in_json
    # A model that also sees images is prompted by its processor, which looks in another order.
    if any((folder / f"{kind}_config.json").exists() for kind in ("processor", "preprocessor")):
        places = in_processor, in_json, in_folder | in_file, in_config
    found = next(filter(None, places), None)
    return None if found is None else _as_one_source(found, f"the chat template in {folder}")


def _read_templates(folder: Path, **files: str) -> dict[str, str]:
    """Read those of the files that exist, and return them by their templates' names."""
    return {name: _read_text(folder / it) for name, it in files.items() if (folder / it).exists()}


def _read_override(value: str) -> str:
    """Read ``--chat-template``: a template, a JSON object that has one, or a file with either."""
    is_text = _has_jinja(value)
    found: Any = value if is_text else _read_text(Path(value))
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        found = json.loads(found)["chat_template"]
    return _as_one_source(found, "--chat-template" if is_text else f"the chat template {value}")


def _as_one_source(found: Any, where: str) -> str:
    """Check a template, or several that have names, and return the Jinja source that serves chats.

    Of several, ``tool_use`` serves a chat that has tools, and ``default`` all others.
    """
    with suppress(TypeError, KeyError):
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
    named = found if isinstance(found, dict) else {"default": found}
    default = named.get("default", _NO_DEFAULT)
    for source in default, named.get("tool_use", default):
        if not (isinstance(source, str) and _has_jinja(source)):
            raise StartupError(
                f"{where} has no Jinja in it, so a prompt would have none of the messages; give "
                "--chat-template a Jinja file, or a JSON file with a chat_template"
            )
    if "tool_use" not in named:
        return str(default)
    # Jinja drops one newline from the end of a template, and a + keeps the spaces before a tag.
    with_tools, without = (source.removesuffix("\n") for source in (named["tool_use"], default))
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without}{{%+ endif %}}"


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read the chat template {file}: {error}") from None

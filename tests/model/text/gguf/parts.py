"""Shorthands for a tokenizer that is made from a few values of metadata."""

from pathlib import Path

from triolet.model._sources.gguf._metadata import Metadata, StoredList
from triolet.model._text.gguf._tokenizer import build_tokenizer


def prefixed(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def build(values):
    stored = {k: StoredList(v.copy) if isinstance(v, list) else v for k, v in values.items()}
    return build_tokenizer(Metadata(Path("model.gguf"), stored))[0]

"""Tells an embedding model or a rerank model from one that generates text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from triolet._errors import StartupError
from triolet.model._sources._files import ModelFiles, unreadable

Purpose: TypeAlias = Literal["embedding", "rerank"]


class NotADecoderError(StartupError):
    """The checkpoint is sound, but it is an encoder's."""

    def __init__(self, name: str, purpose: Purpose) -> None:
        super().__init__(f"{name} can't generate text; it is a model for --{purpose}-model")
        self.purpose = purpose


def find_purpose(files: ModelFiles, config: Mapping[str, Any]) -> Purpose | None:
    """Say which kind of encoder a checkpoint declares itself to be, if any."""
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "rerank"
    is_pooled = any(kind.endswith(".Pooling") for kind, _ in list_modules(files))
    return "embedding" if is_pooled else None


def list_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Return the class and the folder of each sentence-transformers module that a model has."""
    if not files.fetch("modules.json"):
        return []
    path = files.folder / "modules.json"
    try:
        return [(str(each["type"]), str(each["path"])) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, error) from None
    except (TypeError, KeyError):
        raise unreadable(path, "it must list modules, each with a type and a path") from None

"""Finds the pictures that a person names, and makes parts of a message from them."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from triolet._errors import TrioletError
from triolet._units import format_size
from triolet.runtime._images._parts import MAX_FILE_BYTES, as_json_part


def find_paths(typed: str) -> list[Path]:
    """Read a path as it stands, or paths as terminals paste them: quoted, escaped or as URLs."""
    whole = _as_path(typed)
    if not os.path.exists(whole):
        with suppress(ValueError):  # It has an apostrophe that is no quote.
            paths = [_as_path(word) for word in shlex.split(typed)]
            if len(paths) == 1 or os.path.exists(paths[0]):
                return paths
    return [whole]


def read_image(path: Path) -> dict[str, Any]:
    """The file is read now, so the chat keeps its picture whatever becomes of the file."""
    from triolet.model._encoders.vision._formats import READABLE, identify  # It imports Pillow.

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TrioletError(f"can't read {path}: {error.strerror}") from None
    if (kind := identify(data)) is None or kind.open is None:
        what = f"a file of the type {kind.name}" if kind else "not an image"
        raise TrioletError(f"{path} is {what}; attach one of {READABLE}")
    if len(data) > MAX_FILE_BYTES:
        raise TrioletError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}; scale it down")
    return as_json_part(data, f"image/{kind.name.lower()}")


def _as_path(word: str) -> Path:
    is_url = word.startswith("file:///")
    return Path(unquote(urlsplit(word).path) if is_url else os.path.expanduser(word))

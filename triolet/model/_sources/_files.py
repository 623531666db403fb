"""Finds a model's files by name, and reports those that can't be read."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet._errors import StartupError


class ModelFiles(Protocol):
    """A place that has a model's files: a folder, or a repository on the hub."""

    @property
    def folder(self) -> Path:
        """The folder on this machine where the files are once they have been fetched."""

    def fetch(self, name: str) -> bool:
        """Make sure that the file is in the folder, or return False if the model has none."""


@attrs.frozen
class LocalFiles:
    """A folder that the user named, so there is nothing to download."""

    folder: Path

    def fetch(self, name: str) -> bool:
        return (self.folder / name).exists()


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, error) from None
    if not isinstance(content, dict):
        raise unreadable(path, "it is not a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, which is empty if the model has no such file."""
    # A link whose target is gone means a damaged download, and not an absent file.
    return read_json(path) if os.path.lexists(path) else {}


def read_bytes(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    """Read a part of a file. It is not mapped, since a mapping's pages count as resident memory."""
    data = np.empty(size, np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.data) != size:
                raise OSError("it ends early")
    except OSError as error:
        raise unreadable(path, error) from None
    return data


def unreadable(path: Path, cause: object) -> StartupError:
    """Make the error for a file that is missing or damaged."""
    if isinstance(cause, FileNotFoundError):
        return StartupError(
            f"{path} is missing; name a complete checkpoint, with a config.json and weights in "
            "the safetensors format, or a .gguf file"
        )
    return StartupError(f"can't read {path} ({cause}); delete it and download or export it again")

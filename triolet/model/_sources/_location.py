"""Works out what a model's name means: a folder, a GGUF file, or a repository on the hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from triolet._errors import StartupError
from triolet.model._sources._files import LocalFiles, ModelFiles
from triolet.model._sources.safetensors._source import has_weights

_WITH_QUANT = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")


def locate(name: str, revision: str | None) -> ModelFiles | Path:
    """Return where a checkpoint's files are, or else the path of a model's first GGUF file."""
    path = Path(name).expanduser()
    if name and os.path.exists(path):
        kind = "folder" if path.is_dir() else "file"
        if revision is not None:
            raise StartupError(f"--revision is for a model on the hub, but {name} is a {kind}")
        return LocalFiles(path) if path.is_dir() else path
    match = _WITH_QUANT.fullmatch(name)
    if match is None and name.endswith(".gguf"):
        raise StartupError(
            f"{path} is missing; name a .gguf file on this machine, or one on the hub as "
            "owner/repo:Q4_K_M"
        )
    # Imported here, since the hub's library is slow to import.
    from triolet.model._sources._hub import HubFiles
    from triolet.model._sources.gguf._hub import fetch_gguf

    model, quant = match.groups() if match else (name, None)
    revision = revision or "main"
    return fetch_gguf(model, quant, revision) or HubFiles(
        model, revision, "config.json", has_weights
    )

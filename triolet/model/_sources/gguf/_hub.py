"""Finds one quantization in a repository on the hub, and downloads only its files."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from triolet._errors import StartupError
from triolet.model._sources import _hub
from triolet.model._sources.gguf._names import label, list_models, list_shards, select
from triolet.model._sources.safetensors._source import ENTRY_FILES

DEFAULT_QUANT = "Q4_K_M"
_LISTING_SECONDS = 10


def fetch_gguf(model: str, quant: str | None, revision: str) -> Path | None:
    """Return the path of the first file in the hub's cache, once all of the shards are there.

    With no *quant*, return None unless the repository has GGUF files and no safetensors.
    """
    snapshot, wanted = _hub.find_snapshot(model, revision), quant or DEFAULT_QUANT
    local = None
    if snapshot is not None:
        here = {
            path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
        }
        if quant is None and _has_safetensors(here):
            return None
        revision, found = snapshot.name, select(list_models(here), wanted)
        if len(found) == 1 and here.issuperset(list_shards(found[0])):
            local = snapshot / found[0]
            if quant or all(_hub.is_known_absent(snapshot, name) for name in ENTRY_FILES):
                return local
    try:
        seconds = _hub.PROBE_SECONDS if local else _LISTING_SECONDS
        names = _hub.list_files(model, revision, seconds)
    except StartupError as error:
        if local:
            _hub.warn_of_local_copy(model, error.__cause__ or error)
        elif quant:
            raise
        return local  # Without one, the search for safetensors goes on, and reports its own cause.
    if quant is None and (_has_safetensors(names) or not list_models(names)):
        return None
    shards = list_shards(_choose(model, names, wanted))
    files = _hub.HubFiles(model, revision, shards[0], has_weights=lambda folder: False)
    for name in shards:
        if not files.fetch(name):
            raise StartupError(f"{model} lacks the shard {name}; choose another quantization")
    if not _has_safetensors(names):
        for name in ENTRY_FILES:  # So the next start needs no network, even without a *quant*.
            _hub.remember_absence(files.folder, name)
    return files.folder / shards[0]


def _choose(model: str, names: Collection[str], quant: str) -> str:
    models = list_models(names)
    found = select(models, quant)
    if len(found) == 1:
        return found[0]
    if not models:
        raise StartupError(f"{model} has no GGUF file of a language model; leave out :{quant}")
    choices = ", ".join(label(name, models) for name in found or models)
    cause = f"several files for {quant}" if found else f"no {quant}"
    raise StartupError(f"{model} has {cause}; put one of these after {model}: {choices}")


def _has_safetensors(names: Collection[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)

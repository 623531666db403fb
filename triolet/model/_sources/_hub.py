"""Files from the Hugging Face hub. Its cache is asked first, so a second start needs no network."""

from __future__ import annotations

import logging
from pathlib import Path

from triolet._errors import StartupError

_logger = logging.getLogger("triolet")


class HubFiles:
    """The files of one commit of a model on the hub."""

    def __init__(self, model: str) -> None:
        found = _look_up(model, "config.json", "main") or _download(model, "config.json", "main")
        if not isinstance(found, str):
            raise StartupError(
                f"{model} has no config.json; name a model in the Transformers format"
            )
        self._model, self.folder = model, Path(found).parent

    def fetch(self, name: str) -> bool:
        if _look_up(self._model, name, self.folder.name) is None:
            try:
                _download(self._model, name, self.folder.name)
            except _UnreachableError:
                has_index = (self.folder / f"{name}.index.json").exists()
                if name.endswith(".safetensors") and not has_index:
                    raise
                # Another program may have filled the cache, and not have asked for this file.
                _logger.debug("could not ask the hub whether %s has %s", self._model, name)
        return (self.folder / name).exists()


class _UnreachableError(StartupError):
    """The hub gave no answer."""


def _look_up(model: str, file: str, revision: str) -> object:
    """Return the cached file's path, a marker if it is known to be absent, or else None."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(model, file, revision=revision)
    except ValueError:
        raise StartupError(
            f"{model!r} is neither a folder nor the name of a model on the hub; give a folder "
            "with a config.json, or a name like HuggingFaceTB/SmolLM2-360M-Instruct"
        ) from None


def _download(model: str, file: str, revision: str) -> str | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, file, revision=revision)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated; accept its terms on the hub, then set HF_TOKEN or run "
            "`hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub; check the name, and set "
            "HF_TOKEN if the model is private"
        ) from None
    except Exception as error:  # The library lets its HTTP client's own errors through.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise _UnreachableError(
            f"can't download {file} of {model} ({cause}); check the name, the network and the "
            "free disk space, or give a folder"
        ) from None

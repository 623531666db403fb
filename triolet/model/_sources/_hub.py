"""Fetches a model's files from the Hugging Face hub, unless the hub's local cache has them.

All files come from one commit. The cache also remembers which files a commit lacks, so a model
that has started once needs no network.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from triolet._errors import StartupError

_logger = logging.getLogger("triolet")

_CONFIG = "config.json"
_PROBE_SECONDS = 2  # A model that is already here waits no longer than this for the hub.


class HubFiles:
    """The files of one commit of a model on the hub.

    A file is absent only if the hub says so, and any other failure is an error. The exception is
    a model that is already here when the hub as a whole doesn't serve us. It starts as it is.

    Args:
        revision: A branch, a tag or a commit. One that the cache knows is not looked up again.
        has_weights: Says whether a folder already holds all of the model's weights.
    """

    def __init__(self, model: str, revision: str, has_weights: Callable[[Path], bool]) -> None:
        self._model = model
        config = _look_up(model, _CONFIG, revision) or _download(model, _CONFIG, revision)
        if not isinstance(config, str):
            raise StartupError(f"{model} has no {_CONFIG}; name a model in the Transformers format")
        self.folder = Path(config).parent
        self._commit = self.folder.name
        self._was_downloaded = has_weights(self.folder)
        self._hub_answers: bool | None = None  # It is asked only if the cache leaves a doubt.

    def fetch(self, name: str) -> bool:
        if _look_up(self._model, name, self._commit) is None and self._may_download():
            path = _download(self._model, name, self._commit)
            if path is None:
                self._remember_absence(name)
            elif Path(path) != self.folder / name:
                raise StartupError(
                    f"the hub sent {name} of {self._model} from another commit than "
                    f"{self._commit}; check HF_ENDPOINT and any proxy, or give a folder"
                )
        return (self.folder / name).exists()

    def _may_download(self) -> bool:
        if self._hub_answers is None:
            self._hub_answers = not self._was_downloaded or self._probe()
        return self._hub_answers

    def _probe(self) -> bool:
        """Ask once about a file that exists. A download would retry for half a minute."""
        url = huggingface_hub.hf_hub_url(self._model, _CONFIG, revision=self._commit)
        try:
            metadata = huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
            if metadata.commit_hash is None:
                raise OSError("what answered is not a hub")
        except Exception as error:  # The library lets its HTTP client's own errors through.
            _logger.warning(
                "starting from the local copy of %s, without knowing if the hub has more files "
                "for it (%s)",
                self._model,
                _first_line(error),
            )
            return False
        return True

    def _remember_absence(self, name: str) -> None:
        """Note in the cache what the library notes only if a 404 has the hub's own headers.

        Mirrors leave those out, and would be asked again at every start. A mirror may also lack
        a whole model for a time, so it is believed for good only once it has sent the weights.
        """
        if self._was_downloaded:
            marker = self.folder.parents[1] / ".no_exist" / self._commit / name
            with contextlib.suppress(OSError):  # The cache may be read-only.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def _look_up(model: str, name: str, revision: str) -> object:
    """Return the cached file's path, a marker if it is known to be absent, or else None."""
    try:
        return huggingface_hub.try_to_load_from_cache(model, name, revision=revision)
    except ValueError:
        raise StartupError(
            f"{model!r} is neither a folder nor the name of a model on the hub; give a folder "
            "with a config.json, or a name like HuggingFaceTB/SmolLM2-360M-Instruct"
        ) from None


def _download(model: str, name: str, revision: str) -> str | None:
    """Return the file's path in the cache, or None if the hub says that there is no such file."""
    try:
        return huggingface_hub.hf_hub_download(model, name, revision=revision)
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
    except errors.RevisionNotFoundError:
        raise StartupError(
            f"{model} has no branch, tag or commit {revision!r}; check --revision"
        ) from None
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The library lets its HTTP client's own errors through.
        cause = error.__cause__ or error
        if name != _CONFIG and _is_not_found(cause):  # A mirror's 404 doesn't say what is missing.
            return None
        raise StartupError(
            f"can't download {name} of {model} ({_first_line(cause)}); check the name, the network "
            "and the free disk space, or give a folder"
        ) from None


def _is_not_found(error: BaseException) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

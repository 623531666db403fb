"""Fetches a model's files from the Hugging Face hub, unless the hub's local cache has them.

All files come from one commit. The cache also remembers which files a commit lacks, so a model
that has started once needs no network.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from triolet._errors import StartupError
from triolet.model._sources._downloads import choose_progress_bar

_logger = logging.getLogger("triolet")

PROBE_SECONDS = 2  # A model that is already here waits no longer than this for the hub.
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubFiles:
    """The files of one commit of a model on the hub.

    A file is absent only if the hub says so, and any other failure is an error. The exception is
    a model that is already here when the hub as a whole doesn't serve us. It starts as it is.

    Args:
        revision: A branch, a tag or a commit. One that the cache knows is not looked up again.
        anchor: A file that the model must have. It is fetched first, and settles the commit.
        has_weights: Says whether a folder already holds all of the model's weights.
    """

    def __init__(
        self, model: str, revision: str, anchor: str, has_weights: Callable[[Path], bool]
    ) -> None:
        self._model, self._anchor = model, anchor
        path = _look_up(model, anchor, revision) or _download(
            model, anchor, revision, is_anchor=True
        )
        if not isinstance(path, str):
            raise StartupError(
                f"{model} has no {anchor}; name a model in the Transformers format, or GGUF "
                f"files as in {model}:Q4_K_M"
            )
        self.folder = Path(path).parents[anchor.count("/")]
        self._commit = self.folder.name
        self._was_downloaded = has_weights(self.folder)
        self._hub_answers: bool | None = None  # It is asked only if the cache leaves a doubt.

    def fetch(self, name: str) -> bool:
        if _look_up(self._model, name, self._commit) is None and self._may_download():
            path = _download(self._model, name, self._commit)
            if path is None:
                # A mirror may lack a whole model for a time, so it is believed for good only once
                # it has sent the weights.
                if self._was_downloaded:
                    remember_absence(self.folder, name)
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
        url = huggingface_hub.hf_hub_url(self._model, self._anchor, revision=self._commit)
        try:
            metadata = huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)
            if metadata.commit_hash is None:
                raise OSError("what answered is not a hub")
        except Exception as error:  # The library lets its HTTP client's own errors through.
            warn_of_local_copy(self._model, error)
            return False
        return True


def find_snapshot(model: str, revision: str) -> Path | None:
    """Return the cache's folder for the commit that *revision* names, if the cache has one."""
    cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    with contextlib.suppress(OSError, ValueError):
        revision = (cache / "refs" / revision).read_text()
    folder = cache / "snapshots" / revision
    return folder if _COMMIT.fullmatch(revision) and os.path.isdir(folder) else None


def list_files(model: str, revision: str, seconds: float) -> list[str]:
    """Ask the hub, once, for the names of a model's files."""
    try:
        api = huggingface_hub.HfApi()
        files = api.model_info(model, revision=revision, timeout=seconds).siblings
    except Exception as error:  # The library lets its HTTP client's own errors through.
        raise _explain(error, model, revision, "list the files") from error
    return [file.rfilename for file in files or ()]


def remember_absence(snapshot: Path, name: str) -> None:
    """Note in the cache what the library notes only if a 404 has the hub's own headers.

    Mirrors leave those out, and would be asked again at every start.
    """
    marker = _absence_marker(snapshot, name)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_known_absent(snapshot: Path, name: str) -> bool:
    return _absence_marker(snapshot, name).exists()


def warn_of_local_copy(model: str, cause: BaseException) -> None:
    _logger.warning(
        "starting from the local copy of %s, without knowing if the hub has more files for it (%s)",
        model,
        _first_line(cause),
    )


def _absence_marker(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _look_up(model: str, name: str, revision: str) -> object:
    """Return the cached file's path, a marker if it is known to be absent, or else None."""
    try:
        return huggingface_hub.try_to_load_from_cache(model, name, revision=revision)
    except ValueError:
        raise StartupError(
            f"{model!r} is neither a folder nor the name of a model on the hub; give a folder "
            "with a config.json, a .gguf file, or a name like HuggingFaceTB/SmolLM2-360M-Instruct"
        ) from None


def _download(model: str, name: str, revision: str, *, is_anchor: bool = False) -> str | None:
    """Return the file's path in the cache, or None if the hub says that there is no such file."""
    try:
        bar = choose_progress_bar(model, name)
        return huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=bar)
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The library lets its HTTP client's own errors through.
        if not is_anchor and _is_bare_not_found(error):
            return None
        raise _explain(error, model, revision, f"download {name}") from None


def _explain(error: Exception, model: str, revision: str, action: str) -> StartupError:
    match error:
        case errors.GatedRepoError():
            return StartupError(
                f"{model} is gated; accept its terms on the hub, then set HF_TOKEN or run "
                "`hf auth login`"
            )
        case errors.RepositoryNotFoundError():
            return StartupError(
                f"{model} is neither a folder nor a model on the hub; check the name, and set "
                "HF_TOKEN if the model is private"
            )
        case errors.RevisionNotFoundError():
            return StartupError(
                f"{model} has no branch, tag or commit {revision!r}; check --revision"
            )
    return StartupError(
        f"can't {action} of {model} ({_first_line(error.__cause__ or error)}); check the name, "
        "the network and the free disk space, or give a folder"
    )


def _is_bare_not_found(error: Exception) -> bool:
    """A mirror's 404 doesn't say what is missing."""
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    cause = error.__cause__ or error
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

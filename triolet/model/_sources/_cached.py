"""Lists and deletes the models in the hub's local cache, without using the network."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import attrs
import huggingface_hub
from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo

from triolet._errors import StartupError
from triolet.model._sources.gguf._names import label, list_models, list_shards, select

_logger = logging.getLogger("triolet")


@attrs.frozen(kw_only=True)
class CachedModel:
    """One revision of a repository, or one quantization in it."""

    name: str  # As `triolet serve` takes it.
    revision: str  # As ``--revision`` takes it.
    path: Path  # Its folder, or its first GGUF file.
    size: int


def list_cached() -> list[CachedModel]:
    cache = _scan()
    for damage in cache.warnings:
        _logger.warning("left out a damaged part of the cache: %s", damage)
    found = (
        model
        for repo in cache.repos
        if repo.repo_type == "model"
        for revision in repo.revisions
        for model in _models_in(repo.repo_id, revision)
    )
    return sorted(found, key=lambda model: (model.name.lower(), model.revision))


def delete_cached(name: str, revision: str | None) -> int:
    """Delete ``owner/repo`` or only its ``:QUANT``, and return how many bytes that freed.

    Args:
        revision: A branch, a tag or a commit, or None for all that the cache has.

    Raises:
        StartupError: If the cache has no such model, or it can't be deleted.
    """
    cache, (repo_id, has_quant, quant) = _scan(), name.partition(":")
    repos = [it for it in cache.repos if (it.repo_type, it.repo_id) == ("model", repo_id)]
    folder = Path(
        huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")])
    )
    if not repos and folder.is_dir():  # The library leaves a damaged repository out.
        if has_quant or revision is not None:
            raise StartupError(f"{folder} is damaged; delete all of it with `triolet rm {repo_id}`")
        return _delete_folder(folder)
    revisions = [each for repo in repos for each in _matching_revisions(repo, revision)]
    files = [file for each in revisions for file in _files_of_quant(each, quant)]
    if not (files if has_quant else revisions):
        wanted = name if revision is None else f"{name} at revision {revision}"
        raise StartupError(f"the hub's cache has no {wanted}; `triolet list` shows what it has")
    # The library finds a revision by its commit alone, which a copy of the repository shares.
    cache = dataclasses.replace(cache, repos=frozenset(repos))
    commits = [each.commit_hash for each in revisions]
    plan = cache.delete_files(*files) if has_quant else cache.delete_revisions(*commits)
    try:
        plan.execute()
    except OSError as error:
        raise StartupError(f"can't delete {name}: {error}") from None
    if any(path.exists() for path in plan.repos | plan.snapshots):  # The library only warns.
        raise StartupError(f"can't delete {name}; check the permissions of {repos[0].repo_path}")
    return plan.expected_freed_size


def _delete_folder(folder: Path) -> int:
    try:
        size = sum(file.lstat().st_size for file in folder.glob("blobs/*"))
        shutil.rmtree(folder)
    except OSError as error:
        raise StartupError(f"can't delete {folder}: {error}") from None
    return size


def _scan() -> HFCacheInfo:
    try:
        return huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE)
    except huggingface_hub.errors.CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read the hub's cache: {error}") from None


def _models_in(repo_id: str, revision: CachedRevisionInfo) -> Iterator[CachedModel]:
    files, folder = _files_by_name(revision), revision.snapshot_path
    ref = "main" if "main" in revision.refs else min(revision.refs, default=revision.commit_hash)
    firsts = list_models(files)
    for first in firsts:
        size = sum(files.pop(it).size_on_disk for it in list_shards(first) if it in files)
        name = f"{repo_id}:{label(first, firsts)}"
        yield CachedModel(name=name, revision=ref, path=folder / first, size=size)
    if any(name.endswith(".safetensors") or not firsts for name in files):
        size = sum(file.size_on_disk for file in files.values())
        yield CachedModel(name=repo_id, revision=ref, path=folder, size=size)


def _matching_revisions(repo: CachedRepoInfo, wanted: str | None) -> list[CachedRevisionInfo]:
    return [it for it in repo.revisions if wanted in (None, it.commit_hash, *it.refs)]


def _files_of_quant(revision: CachedRevisionInfo, quant: str) -> list[CachedFileInfo]:
    files = _files_by_name(revision)
    models = list_models(files)
    found = select(models, quant) if quant else []
    if len(found) > 1:
        choices = ", ".join(label(name, models) for name in found)
        raise StartupError(f"there are several files for {quant}; name one of these: {choices}")
    return [files[name] for first in found for name in list_shards(first) if name in files]


def _files_by_name(revision: CachedRevisionInfo) -> dict[str, CachedFileInfo]:
    folder = revision.snapshot_path
    return {file.file_path.relative_to(folder).as_posix(): file for file in revision.files}

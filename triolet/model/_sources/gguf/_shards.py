"""Gathers the tensors of a model that may be split over several GGUF files."""

from __future__ import annotations

from pathlib import Path

import attrs
from gguf import Keys

from triolet._errors import StartupError
from triolet.model._sources.gguf._header import TensorEntry, read_header
from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._sources.gguf._names import list_shards


@attrs.frozen
class Shards:
    """All the files of one model. Only the first has the model's metadata."""

    paths: list[Path]
    metadata: Metadata
    tensors: dict[str, TensorEntry]


def read_shards(first: Path) -> Shards:
    """Read the header of a file, and those of the shards that follow it."""
    header = read_header(first)
    metadata, entries = header.metadata, list(header.tensors)
    index, count = _position(metadata)
    paths = [first.with_name(name) for name in list_shards(first.name)] if count > 1 else [first]
    if index:
        named = f", {paths[0].name}" if paths[0] != first else ""
        raise StartupError(f"{first} is shard {index + 1} of {count}; name the first one{named}")
    if len(paths) != count or paths[0] != first:
        raise StartupError(
            f"{first} is the first of {count} shards, which are found by their names; make its "
            f"name end in -00001-of-{count:05}.gguf, and number the others likewise"
        )
    for index, path in enumerate(paths[1:], start=1):
        if not path.exists():
            raise StartupError(f"{path} is missing; put all {count} shards in one folder")
        header = read_header(path)
        if _position(header.metadata) != (index, count):
            raise header.metadata.damaged(f"it is not shard {index + 1} of {count}")
        entries += header.tensors
    if (listed := metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, int)) not in (
        None,
        len(entries),
    ):
        raise metadata.damaged(f"its shards have {len(entries)} tensors, and should have {listed}")
    tensors: dict[str, TensorEntry] = {}
    for entry in entries:
        if tensors.setdefault(entry.name, entry) is not entry:
            raise metadata.damaged(f"the model has the tensor {entry.name!r} twice")
    return Shards(paths, metadata, tensors)


def _position(metadata: Metadata) -> tuple[int, int]:
    """Return a shard's index, which starts at 0, and how many shards there are."""
    index = metadata.get(Keys.Split.LLM_KV_SPLIT_NO, int)
    return index or 0, metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, int) or 1

"""What the names of GGUF files say: which shards belong together, and their quantization."""

from __future__ import annotations

import re

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def list_shards(name: str) -> list[str]:
    """Return the names of all the files of a model, in order, given any one of them."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[3]):
        return [name]
    stem, _, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]

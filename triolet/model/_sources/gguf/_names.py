"""What the names of GGUF files say: which shards belong together, and their quantization."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q|B?FP?|[MN][XV]FP)\d\w*", re.IGNORECASE)


def list_shards(name: str) -> list[str]:
    """Return the names of all the files of a model, in order, given any one of them."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[3]):
        return [name]
    stem, _, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def list_models(names: Iterable[str]) -> list[str]:
    """Return the first file of each language model among the files of a repository."""
    firsts = {
        list_shards(name)[0]
        for name in names
        if name.endswith(".gguf") and "mmproj" not in name.lower()
    }
    # Some repositories have one model both whole and in shards.
    twins = {name for name in firsts if _SHARD.sub(r"\1.gguf", name) in firsts - {name}}
    return sorted(firsts - twins)


def select(models: Iterable[str], quant: str) -> list[str]:
    """Return the models that have this quantization, in any case, or that have this very name."""
    # Q4_K is not Q4_K_M, F16 is not BF16, and a mix whose name starts with UD- is another one.
    word = re.compile(rf"(?<![a-z0-9])(?<!ud-){re.escape(quant)}(?!\w)", re.IGNORECASE)
    models = list(models)
    if quant.endswith(".gguf"):
        return [name for name in models if name == quant]
    return [name for name in models if word.search(PurePosixPath(name).name)]


def label(name: str, models: Iterable[str]) -> str:
    """Return what to write after the colon to get this one of the models."""
    found = _QUANT.findall(PurePosixPath(name).name)
    return str(found[-1]) if found and select(models, found[-1]) == [name] else name

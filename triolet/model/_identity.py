"""One hash of everything that decides the bytes of a KV block, except its tokens."""

from __future__ import annotations

import hashlib
import json
import mmap
import platform
import re
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import attrs

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS
from triolet.model._checkpoint import Checkpoint
from triolet.model._load import Compute

# The features that can change arithmetic. The rest differ even between like machines of one cloud.
_VECTOR_FEATURE = re.compile(r"avx|amx|fma|f16c|s?sse|neon|sve|sme|bf16|dotprod|i8mm|fullfp16")


def identify(
    checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
) -> bytes:
    """The same on every machine that would compute the same blocks. *compute* has no "auto"."""
    here = Path(__file__).parent
    facts = {
        "weights": [_hash_weights(path, check_cancelled) for path in checkpoint.weight_files],
        "architecture": attrs.asdict(attrs.evolve(checkpoint.architecture, max_context=0)),
        "compute": [compute.backend, compute.dtype, compute.quantize],
        "source": [hashlib.sha256(p.read_bytes()).hexdigest() for p in sorted(here.rglob("*.py"))],
        "machine": [platform.machine(), *_machine(compute)],
        "layout": [BLOCK_TOKENS, mmap.PAGESIZE, sys.byteorder],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def _hash_weights(path: Path, check_cancelled: Callable[[], None]) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name  # The hub's cache names a large file by its SHA-256.
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 19):
                check_cancelled()
                digest.update(piece)
    except OSError as error:
        raise StartupError(f"can't read {path} ({error})") from None
    return digest.hexdigest()


def _machine(compute: Compute) -> list[str]:
    """The compiler or library that turns the source into arithmetic, and what it runs on."""
    if compute.backend == "cpu":
        from triolet.model._jit import CPU_FEATURES

        return [version("numba"), *sorted(filter(_VECTOR_FEATURE.match, CPU_FEATURES))]
    import torch

    libraries = [torch.__version__]
    if compute.backend == "triton":
        libraries.append(sys.modules["triton"].__version__)
    if compute.device == "cpu":
        return [*libraries, torch.backends.cpu.get_cpu_capability()]
    return [*libraries, torch.cuda.get_device_name(compute.device)]

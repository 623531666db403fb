"""One hash of everything that decides the bytes of a KV block, except its tokens.

Users' stored blocks are found by it, so it must not change for as long as those bytes don't. That
is why it covers what the code computes, and not the code or the versions of libraries.
"""

from __future__ import annotations

import hashlib
import json
import platform
import re
import sys
from array import array
from collections.abc import Callable
from pathlib import Path

from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS, Step
from triolet.model._backends._backend import first_span
from triolet.model._backends._choice import PROVIDERS
from triolet.model._load import LoadedModel
from triolet.model._sources._checkpoint import Checkpoint, Outline

SAMPLE_TOKENS = 2 * BLOCK_TOKENS


def identify(
    checkpoint: Checkpoint, model: LoadedModel, check_cancelled: Callable[[], None]
) -> bytes:
    """Return a hash that is the same on every machine that would compute the same blocks.

    This replaces the model's pool.
    """
    compute, provider = model.compute, PROVIDERS[model.compute.backend]
    facts = {
        "weights": [_hash_weights(path, check_cancelled) for path in checkpoint.source.files],
        "config": checkpoint.config,
        "compute": [provider.name, provider.revision, compute.dtype, compute.quantize],
        "sample": _hash_sample(model, checkpoint.outline),
        "machine": [platform.machine(), *provider.describe_machine(compute.device)],
        "layout": [BLOCK_TOKENS, model.block_bytes, sys.byteorder],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def _hash_sample(model: LoadedModel, outline: Outline) -> str:
    """Hash the blocks of a fixed text, which show their layout and the kernels' rounding."""
    length = min(SAMPLE_TOKENS, outline.max_context)
    tokens = array("i", (7919 * position % outline.vocab_size for position in range(length)))
    span, num_blocks = first_span(tokens, model.blocks_per_state)
    blocks = range(max(num_blocks, SAMPLE_TOKENS // BLOCK_TOKENS))
    data, digest = memoryview(bytearray(model.block_bytes)), hashlib.sha256()
    model.allocate(len(blocks))
    for block in blocks:
        model.write_block(block, data)  # Zeros, for the padding.
    model.run(Step((span,), bytearray(1)))
    for block in blocks:
        model.read_block(block, data)
        digest.update(data)
    return digest.hexdigest()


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

"""Checks at start-up that steps give the logits of the library's plain forward pass."""

from __future__ import annotations

import random
from array import array
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet._protocol import Sampling, Span, Step
from triolet.model._backends.transformers._plug import PluggedModel
from triolet.model._sources._library import RefusedModelError

TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}
"""How far rounding may take a row of logits, as a share of their spread."""

NUM_TRIAL_BLOCKS = 5
# Each text's length and blocks. The two take turns in the pool, and go through it backwards.
_TEXTS = (44, (4, 2, 0)), (20, (3, 1))


def sample_text(length: int, vocab_size: int) -> list[int]:
    return random.Random(length).choices(range(vocab_size), k=length)


def relative_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Return the spread of each row's errors, as a share of the spread of its logits."""
    expected = expected.float()
    return (logits - expected).std(dim=-1) / expected.std(dim=-1).clamp(min=1e-6)


def compare_with_plain_pass(
    model: PluggedModel,
    forward: Callable[[Step], NDArray[np.float32]],
    vocab_size: int,
    check_cancelled: Callable[[], None],
) -> None:
    """Compute two texts together with *forward*, in chunks that end with a single token.

    Raises:
        RefusedModelError: If the logits are not those that the library gives for each text alone.
    """
    texts = [sample_text(min(length, model.context), vocab_size) for length, _ in _TEXTS]
    expected = []
    for text in texts:
        check_cancelled()
        expected.append(model.run_plain(text).cpu())
    cuts = [(0, len(text) // 8, len(text) // 2, len(text) - 1, len(text)) for text in texts]
    errors = []
    for chunk in range(4):
        check_cancelled()
        spans, wanted = [], []
        for text, logits, cut, (_, blocks) in zip(texts, expected, cuts, _TEXTS, strict=True):
            start, stop = cut[chunk : chunk + 2]
            num_draws = stop - start if chunk else 0  # As in the middle of a prompt.
            tokens = array("i", text[:stop])
            spans.append(Span(tokens, start, array("i", blocks), stop, num_draws, Sampling()))
            wanted.append(logits[stop - num_draws : stop])
        computed = forward(Step(tuple(spans), bytearray(len(spans))))[:, :vocab_size]
        if len(computed):
            errors.append(relative_errors(torch.from_numpy(computed), torch.cat(wanted)))
    # Rounding may send a token to another expert, so a few rows may be far off.
    error = float(torch.cat(errors).quantile(0.75))
    if not error <= TOLERANCES[model.dtype]:
        hint = "" if model.dtype == torch.float32 else ", which --dtype float32 may cure"
        raise RefusedModelError(
            "it doesn't match the library's plain forward pass",
            f"logits are off by {error:.1%} of their spread{hint}",
        )

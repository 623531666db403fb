"""Checks that a token whose keys and values are not finite spoils nothing before it."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.model.steps import random_tokens, span, step

BAD_TOKEN, BAD_POSITION = 307, 19
CLEAN = random_tokens(22)
SPOILED = [*CLEAN[:BAD_POSITION], BAD_TOKEN, *CLEAN[BAD_POSITION + 1 :]]


def spoil_embedding(folder, value):
    """The head must not be tied, or every row of logits would have the value in it."""
    tensors = load_file(folder / "model.safetensors")
    assert "lm_head.weight" in tensors
    tensors["model.embed_tokens.weight"][BAD_TOKEN, 5] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_only_later_positions_are_spoiled(logits_of, read_block):
    """The last four positions are drawn at, and the first of them is the last clean one."""
    clean = logits_of(step(span(CLEAN, blocks=[0, 1], draws=4)))
    spoiled = logits_of(step(span(SPOILED, blocks=[2, 3], draws=4)))
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(spoiled[0], clean[0])
    assert np.isnan(spoiled[1:]).all()
    assert read_block(2) == read_block(0)

"""The triton back end's logits and blocks against those of the torch back end."""

import numpy as np
import pytest
import torch

from tests.families import FAMILIES
from tests.model.backends.triton.models import (
    HALF,
    SMALL_MIXTURE,
    TOLERANCES,
    leave_during_the_first_layer,
    open_pair,
    save_checkpoint,
)
from tests.model.patchwork import make_patchwork
from tests.model.spoiled import BAD_TOKEN, assert_only_later_positions_are_spoiled, spoil_embedding
from tests.model.steps import random_tokens, span, step
from triolet.model._backends.triton import _backend
from triolet.model._backends.triton._batch import make_batch, pad_batch

pytestmark = pytest.mark.triton

A, B, C = (random_tokens(400, seed) for seed in range(3))
A_BLOCKS, B_BLOCKS, C_BLOCKS = [7, 2, 19, 11, 5, 23, 0, 14, 9, 21, 3, 16], [12, 1], [22]


def assert_ragged_steps_match(checkpoint, dtype):
    with open_pair(checkpoint, dtype) as pair:

        def part(number, start, end, draws=1):
            tokens, blocks = [(A, A_BLOCKS), (B, B_BLOCKS), (C, C_BLOCKS)][number]
            return pair.with_state(span(tokens[:end], start, blocks, draws), number)

        pair.prefill_by_reference(part(0, 0, 141), part(1, 0, 15))
        mixed = step(part(1, 15, 16), part(0, 141, 146, draws=2), part(2, 0, 2, draws=0))
        assert pair.error(mixed, use_graphs=False) < TOLERANCES[dtype]
        padded = step(part(1, 16, 17), part(0, 146, 148, draws=2))
        assert pair.error(padded) < TOLERANCES[dtype]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches(tmp_path, family):
    assert_ragged_steps_match(save_checkpoint(tmp_path, family), "float32")


def test_layers_of_different_shapes_match():
    checkpoint, _ = make_patchwork()
    assert_ragged_steps_match(checkpoint, "float32")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_nothing_before_it(tmp_path, value):
    folder = spoil_embedding(save_checkpoint(tmp_path, "qwen2", num_key_value_heads=1), value)
    with open_pair(folder) as pair:
        assert_only_later_positions_are_spoiled(pair.logits, pair.block)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_row_fails_alone_among_experts_and_states(tmp_path):
    """The span after the spoiled one has the same tokens up to the bad one."""
    folder = spoil_embedding(save_checkpoint(tmp_path, "qwen3.5-moe", **SMALL_MIXTURE), torch.nan)
    with open_pair(folder) as pair:
        spoiled = pair.with_state(span([*A[:2], BAD_TOKEN, A[3]], 0, [1], draws=3), 0)
        clean = pair.with_state(span(A[:2], 0, [2]), 1)
        logits, [expected] = pair.logits(step(spoiled, clean)), pair.expected(step(clean))
        assert np.isnan(logits[1:3]).all()
        np.testing.assert_allclose(logits[[0, 3]], [expected, expected], atol=1e-4)


@pytest.mark.parametrize(("heads", "head_dim"), [(7, 96), (2, 256), (20, 8)])
def test_odd_groups_and_head_sizes_match_in_half_precision(tmp_path, heads, head_dim):
    shape = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": head_dim}
    shape |= {"hidden_size": 10 * heads, "attention_bias": True, "mlp_bias": True}
    assert_ragged_steps_match(save_checkpoint(tmp_path, "llama3", **shape), HALF)


def test_heads_of_512_take_the_tiles_of_heads_of_256_in_pieces(tmp_path):
    """The chunk is one tile, of which the layer with the larger heads takes 8 tokens at once."""
    shape = {"head_dim": 256, "global_head_dim": 512, "enable_moe_block": False}
    with open_pair(save_checkpoint(tmp_path, "gemma4-moe", **shape), HALF) as pair:
        pair.prefill_by_reference(span(A[:30], 0, A_BLOCKS))
        assert pair.error(step(span(A[:40], 30, A_BLOCKS, draws=4))) < TOLERANCES[HALF]


def split_among(monkeypatch, programs):
    sizes = _backend.StepSizes(step_tokens=32, graphs=(1,), programs=programs)
    monkeypatch.setattr(_backend, "INTERPRETED", sizes)
    monkeypatch.setattr(_backend, "ON_GPU", sizes)


def test_a_sink_counts_once_in_a_context_that_is_split(tmp_path, monkeypatch):
    split_among(monkeypatch, 8)
    with open_pair(save_checkpoint(tmp_path, "gpt-oss")) as pair:
        pair.prefill_by_reference(span(A[:70], 0, A_BLOCKS))
        assert pair.error(step(span(A[:71], 70, A_BLOCKS))) < 1e-4


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("programs", [1, 3, 8])
def test_a_context_may_be_split_any_number_of_ways(tmp_path, monkeypatch, window, programs):
    """The chunk has two tiles. With eight programs, some shares are empty."""
    split_among(monkeypatch, programs)
    shape = {"num_attention_heads": 8, "num_key_value_heads": 1, "num_hidden_layers": 1}
    with open_pair(save_checkpoint(tmp_path, "mistral", sliding_window=window, **shape)) as pair:
        pair.prefill_by_reference(span(A[:170], 0, A_BLOCKS))
        assert pair.error(step(span(A[:179], 170, A_BLOCKS))) < 1e-4
        assert pair.error(step(span(A[:180], 179, A_BLOCKS))) < 1e-4


def test_a_batch_is_padded_with_rows_that_read_nothing():
    spans = span([5, 6, 7], 2, [4]), span([1], 0, [2]), span(range(18), 15, [3, 8, 6], draws=2)
    batch = make_batch(spans, [0, 2], tile_tokens=2)
    pad_batch(batch, 5, spare_block=9)
    assert {name: ids.tolist() for name, ids in batch._asdict().items()} == {
        "tokens": [7, 15, 16, 17, 0],
        "positions": [2, 15, 16, 17, 0],
        "shifts": [0] * 15,
        "slots": [4 * 16 + 2, 3 * 16 + 15, 8 * 16, 8 * 16 + 1, 9 * 16],
        "tiles": [0, 1, 2, 0] + [1, 2, 15, 1] + [3, 1, 17, 1] + [0] * 8,
        "runs": [0] * 30,
        "draws": [0, 0, 2, 3, 0],
        "drafts": [0] * 12,
        "num_rows": [4],
        "tables": [4, 3, 8, 9],
    }


def test_padding_and_spans_that_have_left_write_to_no_block(small_checkpoint):
    with open_pair(small_checkpoint, num_blocks=4) as pair:
        batch = step(span(A[:1], 0, [1]), span(B[:3], 0, [2]))
        batch.left[0] = 1
        pair.logits(batch)
        assert [pair.block(number) == pair.nan for number in range(4)] == [True, True, False, True]


@pytest.mark.parametrize(("leavers", "rows"), [([0], [5, 2, 2, 2]), ([0, 1], [5])])
def test_a_prefill_is_dropped_at_the_next_layer(tmp_path, monkeypatch, leavers, rows):
    """Gemma 4 carries the most from layer to layer. The last span has nothing to compute."""
    batch = step(span(A[:3], 0, [1]), span(B[:2], 0, [2]), span([], draws=0))
    with open_pair(save_checkpoint(tmp_path, "gemma4", num_key_value_heads=1)) as pair:
        expected = pair.expected(batch)
        seen = leave_during_the_first_layer(monkeypatch, batch, leavers)
        logits = pair.logits(batch, use_graphs=False)
        assert seen == rows
        if leavers == [0]:
            torch.testing.assert_close(logits[1], expected[1], atol=1e-4, rtol=0)

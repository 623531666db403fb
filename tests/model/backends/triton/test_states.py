"""The recurrence's states: where they are read and written, and what drafts do to them."""

import attrs
import numpy as np
import pytest

from tests.model.backends.triton.models import (
    HALF,
    SMALL_HYBRID,
    TOLERANCES,
    leave_during_the_first_layer,
    open_pair,
    save_checkpoint,
)
from tests.model.steps import random_tokens, span, step

pytestmark = pytest.mark.triton

A, B = random_tokens(30, seed=0), random_tokens(30, seed=1)


def assert_state_matches(pair, span):
    """The padding is compared too: it must be zeros, and not the NaN that the blocks had."""
    state, expected = np.ones((2, len(span.state.target), len(pair.nan) // 4), np.float32)
    for index, block in enumerate(span.state.target):
        pair.pool.read_block(block, state[index].data)
        pair.reference_pool.read_block(block, expected[index].data)
    np.testing.assert_allclose(state, expected, atol=1e-4, equal_nan=False)


def test_spans_go_on_from_one_snapshot_and_leave_it_as_it_was(hybrid_checkpoint):
    """One is shorter than the convolution's memory, and one is longer than its kernel's tile."""
    with open_pair(hybrid_checkpoint) as pair:
        pair.prefill_by_reference(prompt := pair.with_state(span(A[:16], 0, [5]), 0))
        snapshot = list(map(pair.block, prompt.state.target))
        short = pair.with_state(span(A[:17], 16, [5, 1]), 1, source=0)
        long = pair.with_state(span(A[:16] + B[:9], 16, [5, 2], draws=3), 2, source=0)
        new = pair.with_state(span(B[:1], 0, [3], draws=0), 3)
        assert pair.error(step(short, long, new)) < 1e-4
        for each in short, long, new:
            assert_state_matches(pair, each)
        assert list(map(pair.block, prompt.state.target)) == snapshot


def drafting(pair, slot, length, num_drafted):
    """Make a span that goes on from a prompt of 16 tokens, whose state is in slot 0."""
    plain = span(A[: 17 + length], 16, [5, 6 + slot], draws=1)
    return attrs.evolve(pair.with_state(plain, slot, source=0), num_drafted=num_drafted)


@pytest.mark.parametrize(
    ("drafted", "accepted"),
    [([2], [1]), ([1, 0, 2], [0, 0, 2])],
    ids=["one graph", "layer by layer"],
)
def test_a_state_takes_in_just_the_accepted_tokens(hybrid_checkpoint, drafted, accepted):
    with open_pair(hybrid_checkpoint) as pair:
        pair.prefill_by_reference(pair.with_state(span(A[:16], 0, [5]), 0))
        batch = step(*(drafting(pair, slot, n, n) for slot, n in enumerate(drafted, 1)))
        assert pair.error(batch) < 1e-4
        pair.settle(batch, *([*A[17 : 17 + count], 319] for count in accepted))
        for slot, count in enumerate(accepted, 1):
            pair.expected(step(undrafted := drafting(pair, slot, count, 0)))
            assert_state_matches(pair, undrafted)


def test_a_draft_is_settled_after_another_has_left(hybrid_checkpoint, monkeypatch):
    with open_pair(hybrid_checkpoint) as pair:
        pair.prefill_by_reference(pair.with_state(span(A[:16], 0, [5]), 0))
        batch = step(leaver := drafting(pair, 1, 2, 2), drafting(pair, 2, 1, 1))
        seen = leave_during_the_first_layer(monkeypatch, batch, [0])
        pair.logits(batch, use_graphs=False)
        as_it_left = list(map(pair.block, leaver.state.target))
        pair.settle(batch, A[17:], A[17:])
        assert seen == [5, 2, 2]
        assert list(map(pair.block, leaver.state.target)) == as_it_left
        pair.expected(step(undrafted := drafting(pair, 2, 1, 0)))
        assert_state_matches(pair, undrafted)


def test_a_head_that_several_programs_share_matches_in_half_precision(tmp_path):
    shape = SMALL_HYBRID | {"linear_key_head_dim": 128, "linear_value_head_dim": 40}
    shape |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    with open_pair(save_checkpoint(tmp_path, "qwen3.5", **shape), HALF) as pair:
        pair.prefill_by_reference(pair.with_state(span(A[:20]), 0))
        for start, end in (20, 22), (22, 23):
            assert pair.error(step(pair.with_state(span(A[:end], start), 0))) < TOLERANCES[HALF]


def test_key_heads_may_take_turns_as_they_do_in_gguf(tmp_path):
    shape = SMALL_HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    folder = save_checkpoint(tmp_path, "qwen3.5", linear_key_heads_take_turns=True, **shape)
    with open_pair(folder) as pair:
        assert pair.reference.architecture.layers[0].mixer.key_heads == [0, 1, 0, 1]
        assert pair.error(step(pair.with_state(span(A[:2]), 0))) < 1e-4


def test_blocks_keep_nothing_of_what_they_held_before(hybrid_checkpoint):
    """They held NaN, of which neither a block's padding nor a state's may keep a word."""
    with open_pair(hybrid_checkpoint) as pair:
        pair.logits(step(first := pair.with_state(span(range(16)), 0)))
        assert not any(b"\xff" * 4 in pair.block(block) for block in (0, *first.state.target))

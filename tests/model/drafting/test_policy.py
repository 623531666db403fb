"""What the policy makes of the times that it is told."""

import math

import pytest

from triolet._protocol import Sampling
from triolet.model._drafting._policy import MEMORY, DraftPolicy, StepCost


def test_a_line_is_fitted_to_the_times():
    cost = StepCost()
    for rows in [1, 3, 8, 5] * MEMORY:
        cost.observe(rows, 20 + 3 * rows)
    assert cost.seconds(12) == pytest.approx(56, rel=0.03)
    assert cost.seconds(6) == pytest.approx(38, rel=0.01)


def test_steps_of_one_size_leave_a_row_a_small_cost():
    cost = StepCost()
    for _ in range(MEMORY):
        cost.observe(3, 20)
    assert 0 < cost.seconds(4) - cost.seconds(3) < 2


def test_one_stalled_step_barely_moves_the_line():
    cost = StepCost()
    for rows in [1, 3, 8, 5] * MEMORY:
        cost.observe(rows, 20 + 3 * rows)
    cost.observe(8, 5000)
    assert cost.seconds(8) == pytest.approx(44, rel=0.05)


def length_of_draft(*, guess=0.1, row=0.03, tile=1, hit_rate=0.75, confidence=0.7, num_replies=1):
    """The served model computes *tile* rows at a time, and takes as long for fewer."""
    policy = DraftPolicy()
    for rows in [1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 6, 12] * MEMORY:
        policy.checking.observe(rows, 1 + row * tile * math.ceil(rows / tile))
        policy.guessing.observe(rows, guess)
    drafts = [policy.new_draft(11, hit_rate, Sampling()) for _ in range(num_replies)]
    growing = policy.begin(drafts, num_replies)
    while growing:
        for draft in growing:
            draft.add(0, confidence)
        growing = policy.worth_extending(growing, sum(1 + len(each.tokens) for each in drafts))
    return len(drafts[0].tokens)


@pytest.mark.parametrize(
    "worse", [{"guess": 0.4}, {"row": 0.5}, {"hit_rate": 0.25}, {"confidence": 0.2}], ids=str
)
def test_a_draft_is_shorter_where_it_is_dearer_or_less_likely(worse):
    assert 0 < length_of_draft(**worse) < length_of_draft() < 11


@pytest.mark.parametrize("tile", [4, 6])
def test_a_draft_fills_the_rows_that_the_kernels_compute_together(tile):
    assert length_of_draft(guess=0.05, row=0.15, tile=tile) == tile - 1


def test_a_dear_row_is_drafted_for_the_sake_of_the_cheap_ones_after_it():
    assert length_of_draft(guess=0.01, row=0.15, tile=4, hit_rate=0.95, confidence=1) > 4


def test_rows_that_cost_as_much_as_real_ones_are_not_drafted():
    assert length_of_draft(row=1) > 0
    assert length_of_draft(row=1, num_replies=4) == 0


def test_confidence_counts_for_what_it_has_been_worth():
    policy, greedy = DraftPolicy(), Sampling(temperature=0)

    def guess(sampling):
        draft = policy.new_draft(11, 0.7, sampling)
        draft.add(1, 0.9)
        return draft

    for _ in range(MEMORY):
        guess(Sampling()).learn([2])
    assert guess(Sampling()).chance < 0.2
    assert guess(greedy).chance > 0.9

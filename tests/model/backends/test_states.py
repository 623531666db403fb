"""What a step does to the states of a model with recurrent layers."""

import attrs
import numpy as np
import pytest

from tests.families import save_family
from tests.model.steps import (
    all_logits,
    block_bytes,
    greedy,
    loaded,
    poison,
    random_tokens,
    span,
    step,
    with_state,
)

PROMPT = random_tokens(21)


@pytest.fixture(scope="module", params=["torch", "cpu"])
def shared_model(request, tmp_path_factory):
    save_family("qwen3.5", folder := tmp_path_factory.mktemp("hybrid"))
    with loaded(folder, 256, backend=request.param, device="cpu") as model:
        yield model


@pytest.fixture
def model(shared_model):
    poison(shared_model)
    return shared_model


def assert_same(model, logits, expected):
    """The cpu back end promises every bit."""
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(
        logits, expected, rtol=0, atol=0 if "cpu back" in model.description else 1e-4
    )


def test_spans_may_start_from_one_state_and_leave_it_as_it_is(model):
    prefix, endings = random_tokens(32), [random_tokens(n, seed=n) for n in (1, 9)]
    expected = [all_logits(model, prefix + ending)[-1] for ending in endings]
    first = with_state(model, span(prefix, draws=0))
    model.run(step(first))
    before = [block_bytes(model, block) for block in first.state.target]
    forks = [
        with_state(model, span(prefix + ending, 32, [0, 1, 5 + i]), slot=1 + i, source=0)
        for i, ending in enumerate(endings)
    ]
    assert_same(model, model.logits(step(*forks)), expected)
    assert [block_bytes(model, block) for block in first.state.target] == before


def test_a_state_survives_being_copied_block_by_block(model):
    expected = all_logits(model, PROMPT)[-1:]
    model.run(step(first := with_state(model, span(PROMPT[:16], draws=0))))
    rest = with_state(model, span(PROMPT, 16), slot=1)
    for source, target in zip(first.state.target, rest.state.source, strict=True):
        model.write_block(target, memoryview(block_bytes(model, source)))
    assert_same(model, model.logits(step(rest)), expected)


@pytest.mark.parametrize("source", [None, 2], ids=["in-place", "from-a-snapshot"])
@pytest.mark.parametrize("num_right", [(0, 4), (2, 0), (4, 1), (3, 3)])
def test_only_the_right_part_of_a_draft_reaches_the_state(model, num_right, source):
    """Two replies draft four tokens each. After the first wrong one, the rest are right again."""
    text = PROMPT + greedy(model, PROMPT, 7)
    expected, known, drafting = all_logits(model, text), len(PROMPT), []
    for i, count in enumerate(num_right):
        start = with_state(
            model, span(PROMPT[:-1], 0, 4 * i, draws=0), i if source is None else source
        )
        model.run(step(start))
        guessed = [token + (n == count) for n, token in enumerate(text[known : known + 4])]
        plain = attrs.evolve(span(PROMPT + guessed, known - 1, 4 * i, draws=5), num_drafted=4)
        drafting.append(with_state(model, plain, i, source))
    for result, count in zip(model.run(step(*drafting)), num_right, strict=True):
        assert list(result.tokens[: count + 1]) == text[known : known + count + 1]
    going_on = [
        with_state(model, span(text[: known + count + 1], known + count, 4 * i), i)
        for i, count in enumerate(num_right)
    ]
    assert_same(model, model.logits(step(*going_on)), expected[[known + n for n in num_right]])


def test_a_span_that_is_empty_or_has_left_touches_no_state(model):
    expected = all_logits(model, PROMPT)[-1:]
    poison(model)
    leaver = with_state(model, span(PROMPT, blocks=4, draws=0), slot=1)
    batch = step(span([], draws=0), leaver, with_state(model, span(PROMPT)))
    batch.left[1] = 1
    assert_same(model, model.logits(batch), expected)
    assert all(set(block_bytes(model, block)) == {0xFF} for block in leaver.state.target)


def test_blocks_keep_nothing_of_what_they_held_before(model):
    """A tier would store it. The first span starts a state, and the second leaves a snapshot."""
    first = with_state(model, span(PROMPT[:9], draws=0))
    second = with_state(model, span(PROMPT[:16], 9, draws=0), slot=1, source=0)
    used, contents = [0, *first.state.target, *second.state.target], []
    for filler in b"\x00", b"\xff":
        for block in used:
            model.write_block(block, memoryview(filler * model.block_bytes))
        model.run(step(first))
        model.run(step(second))
        contents.append([block_bytes(model, block) for block in used])
    assert [old == new for old, new in zip(*contents, strict=True)] == [True] * len(used)


def test_nan_in_a_state_fails_that_span_alone(model):
    expected = all_logits(model, PROMPT)[-1].argmax()
    spoiled = with_state(model, span(PROMPT, start=20), slot=1)
    for block in spoiled.state.source:
        model.write_block(block, np.full(model.block_bytes // 4, np.nan, np.float32).data.cast("B"))
    bad, good = model.run(step(spoiled, with_state(model, span(PROMPT, blocks=4))))
    assert "NaN" in bad.error
    assert (list(good.tokens), good.error) == ([expected], None)

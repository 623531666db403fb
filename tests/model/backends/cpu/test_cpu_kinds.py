"""Experts, recurrent layers and shared keys give the same bits, however a step is made up."""

import itertools
import random
import threading

import attrs
import numpy as np
import pytest

from tests.families import save_family
from tests.model.reference import reference_logits
from tests.model.steps import all_logits, loaded, poison, random_tokens, span, step, with_state
from triolet.model._native._dot_products import _int8_instruction

NUM_BLOCKS = 400


@pytest.fixture(
    scope="module", params=["qwen3.5", "qwen3.5-moe", "gpt-oss", "gemma4", "gemma4-moe"]
)
def folder(request, tmp_path_factory):
    save_family(request.param, folder := tmp_path_factory.mktemp("kinds"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with loaded(folder, NUM_BLOCKS, backend="cpu", threads=2) as model:
        yield model


def test_chunking_changes_no_bit(model):
    """In one step of 512 tokens, an expert has more rows than one work item takes."""
    tokens = random_tokens(512)
    expected = all_logits(model, tokens)
    assert np.isfinite(expected).all()
    for chunk in 1, 2, 3, 17:
        poison(model)
        np.testing.assert_array_equal(all_logits(model, tokens[:100], chunk), expected[:100])
    whole = model.logits(step(with_state(model, span(tokens, draws=3))))
    np.testing.assert_array_equal(whole, expected[-3:])


@pytest.mark.parametrize(("threads", "quantize"), [(1, None), (5, None), (2, "int8")])
def test_company_and_threads_change_no_bit(folder, threads, quantize):
    chance = random.Random(threads)
    texts = [random_tokens(chance.randrange(1, 120), seed) for seed in range(6)]
    with loaded(folder, NUM_BLOCKS, backend="cpu", quantize=quantize, threads=2) as model:
        expected = [all_logits(model, text) for text in texts]
    done = [0] * len(texts)
    with loaded(folder, NUM_BLOCKS, backend="cpu", quantize=quantize, threads=threads) as model:
        while waiting := [i for i, text in enumerate(texts) if done[i] < len(text)]:
            spans, wanted = [], []
            for i in chance.sample(waiting, chance.randint(1, len(waiting))):
                end = min(done[i] + chance.choice([1, 1, 2, 9, 50]), len(texts[i]))
                draws = chance.randint(0, min(3, end - done[i]))
                spans.append(with_state(model, span(texts[i][:end], done[i], 8 * i, draws), i))
                wanted.append(expected[i][end - draws : end])
                done[i] = end
            np.testing.assert_array_equal(model.logits(step(*spans)), np.concatenate(wanted))


def test_int8_stays_close_to_the_reference(folder):
    """The median leaves out the positions at which rounding swapped two experts.

    AVX2 rounds inputs about twice as coarsely as other instructions do.
    """
    tokens = random_tokens(100)
    expected = reference_logits(folder, tokens)
    with loaded(folder, backend="cpu", quantize="int8") as model:
        errors = np.linalg.norm(all_logits(model, tokens) - expected, axis=1)
    tolerance = 0.2 if _int8_instruction() == "avx2" else 0.1
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < tolerance


def test_leaving_at_any_moment_changes_no_bit_for_the_others(model):
    tokens = random_tokens(150)
    expected = all_logits(model, tokens)[-2:]
    for turn, leavers in enumerate(itertools.islice(itertools.cycle([[0], [2, 0]]), 40)):
        spans = (span(tokens[: 150 - 50 * (i != 1)], 0, 10 * i, 2) for i in range(3))
        batch = step(*(with_state(model, each, i) for i, each in enumerate(spans)))
        timers = [threading.Timer(turn * 1e-4, batch.left.__setitem__, (i, 1)) for i in leavers]
        for timer in timers:
            timer.start()
        logits = model.logits(batch)
        for timer in timers:
            timer.join()
        np.testing.assert_array_equal(logits[2:4], expected)


def test_nan_in_one_span_reaches_no_other_through_a_shared_expert_or_tile(model):
    tokens = random_tokens(20)
    expected = all_logits(model, tokens)[-1]
    poison(model)
    spoiled = with_state(model, span(tokens, start=12, blocks=4), slot=1)
    logits = model.logits(step(spoiled, with_state(model, span(tokens))))
    assert np.isnan(logits[0]).all()
    np.testing.assert_array_equal(logits[1], expected)


def test_a_step_that_would_overrun_a_state_is_refused(tmp_path):
    save_family("qwen3.5", tmp_path)
    with loaded(tmp_path, backend="cpu") as model:
        right = with_state(model, span([1] * 14))
        short = attrs.evolve(right.state, target=right.state.target[1:])
        for change in {"state": None}, {"state": short}, {"num_drafted": 13}:
            with pytest.raises(ValueError, match="step"):
                model.run(step(attrs.evolve(right, **change)))

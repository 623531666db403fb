"""The cpu back end on small models. `test_cpu_targets.py` repeats these for other CPUs."""

import itertools
import random
import threading

import numpy as np
import pytest

from tests.checkpoints import make_tiny_checkpoint
from tests.model.reference import reference_logits
from tests.model.spoiled import assert_only_later_positions_are_spoiled, spoil_embedding
from tests.model.steps import (
    ODD_CONFIG,
    all_logits,
    block_bytes,
    loaded,
    poison,
    random_tokens,
    span,
    step,
)


@pytest.fixture(scope="module", params=[None, "int8"], ids=["bf16", "int8"])
def quantize(request):
    return request.param


@pytest.fixture(scope="module")
def shared_model(odd_checkpoint, quantize):
    with loaded(odd_checkpoint, 256, backend="cpu", quantize=quantize, threads=2) as model:
        yield model


@pytest.fixture
def model(shared_model):
    poison(shared_model)
    return shared_model


def assert_close_to_torch(model, folder, tokens):
    expected = reference_logits(folder, tokens)
    errors = np.linalg.norm(all_logits(model, tokens) - expected, axis=1)
    errors /= np.linalg.norm(expected, axis=1)
    tolerance = 0.06 if "int8" in model.description else 0.02
    assert errors.mean() < tolerance
    assert errors.max() < 4 * tolerance


def test_odd_shapes_match_the_reference(model, odd_checkpoint):
    assert_close_to_torch(model, odd_checkpoint, random_tokens(600))


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 6, "intermediate_size": 3, "num_hidden_layers": 1, "head_dim": 2},
        {"hidden_size": 128, "num_key_value_heads": 2, "head_dim": 128},
        {"hidden_size": 64, "num_attention_heads": 50, "head_dim": 48},
    ],
    ids=["smaller-than-a-vector", "no-sharing", "fifty-heads-share-one"],
)
def test_extreme_shapes_match_the_reference(config, quantize, tmp_path):
    folder = make_tiny_checkpoint(tmp_path, vocab_size=300, **config)
    with loaded(folder, backend="cpu", quantize=quantize) as model:
        assert_close_to_torch(model, folder, random_tokens(70))


def test_chunking_changes_no_bit(model):
    tokens = random_tokens(530)
    expected = all_logits(model, tokens)
    assert np.isfinite(expected).all()
    for chunk in 1, 2, 3, 5, 7, 16, 17, 63:
        poison(model)
        np.testing.assert_array_equal(all_logits(model, tokens, chunk), expected)
    poison(model)
    whole = model.logits(step(span(tokens[:512], draws=3)))
    np.testing.assert_array_equal(whole, expected[509:512])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_company_threads_and_blocks_change_no_bit(threads, model, odd_checkpoint, quantize):
    """Sequences advance by random amounts, in random company, through scattered blocks."""
    chance = random.Random(threads)
    texts = [random_tokens(chance.randrange(1, 300), seed) for seed in range(10)]
    expected = [all_logits(model, text) for text in texts]
    places, done = chance.sample(range(200), 200), [0] * len(texts)
    with loaded(odd_checkpoint, 200, backend="cpu", quantize=quantize, threads=threads) as other:
        while waiting := [i for i, text in enumerate(texts) if done[i] < len(text)]:
            spans, wanted = [], []
            for i in chance.sample(waiting, chance.randint(1, len(waiting))):
                end = min(done[i] + chance.choice([1, 1, 2, 9, 50]), len(texts[i]))
                draws = chance.randint(0, min(3, end - done[i]))
                spans.append(span(texts[i][:end], done[i], places[20 * i : 20 * i + 20], draws))
                wanted.append(expected[i][end - draws : end])
                done[i] = end
            np.testing.assert_array_equal(other.logits(step(*spans)), np.concatenate(wanted))


@pytest.mark.parametrize("threads", [4, 7, 30])
def test_more_threads_than_kv_heads_change_no_bit(threads, model, odd_checkpoint, quantize):
    """The five query heads of each KV head are divided into two, three and five parts."""
    tokens = random_tokens(40)
    with loaded(odd_checkpoint, backend="cpu", quantize=quantize, threads=threads) as other:
        for chunk in 1, 4:
            np.testing.assert_array_equal(
                all_logits(other, tokens, chunk), all_logits(model, tokens)
            )


def test_a_prefix_from_anothers_blocks_changes_no_bit(model):
    shared, mine = random_tokens(48, seed=1), random_tokens(9, seed=2)
    expected = all_logits(model, shared + mine, blocks=20)[-1:]
    model.run(step(span(shared + random_tokens(30, seed=3), draws=0)))
    block = memoryview(bytearray(model.block_bytes))
    model.read_block(2, block)
    model.write_block(40, block)
    cached = model.logits(step(span(shared + mine, start=48, blocks=[0, 1, 40, 41])))
    np.testing.assert_array_equal(cached, expected)


def test_a_span_that_left_is_not_computed(model):
    tokens, block = random_tokens(20), memoryview(bytearray(model.block_bytes))
    batch = step(span(tokens, blocks=4, draws=2), span(tokens))
    batch.left[0] = 1
    logits = model.logits(batch)
    model.read_block(4, block)
    assert set(block) == {0xFF}
    np.testing.assert_array_equal(logits[2], all_logits(model, tokens)[-1])


def test_leaving_at_any_moment_changes_no_bit_for_the_others(model):
    tokens = random_tokens(200)
    expected = all_logits(model, tokens)[-2:]
    for turn, leavers in enumerate(itertools.islice(itertools.cycle([[0], [2, 0], [0, 1, 2]]), 90)):
        batch = step(*(span(tokens[: 200 - 50 * (i != 1)], 0, 20 * i, 2) for i in range(3)))
        timers = [threading.Timer(turn * 5e-5, batch.left.__setitem__, (i, 1)) for i in leavers]
        for timer in timers:
            timer.start()
        logits = model.logits(batch)
        for timer in timers:
            timer.join()
        if 1 not in leavers:
            np.testing.assert_array_equal(logits[2:4], expected)


def test_reading_a_block_that_was_never_computed_fails_that_span_alone(model):
    tokens = random_tokens(20)
    bad, good = model.run(step(span(tokens, start=19), span(tokens, blocks=4)))
    assert "NaN" in bad.error
    assert (good.tokens, good.error) == ([all_logits(model, tokens)[-1].argmax()], None)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_nothing_before_it(value, quantize, tmp_path):
    folder = spoil_embedding(make_tiny_checkpoint(tmp_path, **ODD_CONFIG), value)
    with loaded(folder, backend="cpu", quantize=quantize) as model:
        assert_only_later_positions_are_spoiled(model.logits, lambda it: block_bytes(model, it))


@pytest.mark.parametrize(
    "wrong",
    [
        span([333]),
        span([-1]),
        span([1], blocks=[256]),
        span([1] * 17, blocks=[0]),
        span([1] * 513),
        span([1] * 65, draws=65),
        span([1, 2], start=1, draws=2),
        span([1], start=-1),
    ],
)
def test_a_step_out_of_bounds_is_refused(model, wrong):
    with pytest.raises(ValueError, match="step"):
        model.run(step(wrong))

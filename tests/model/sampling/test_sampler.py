import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.model.steps import span, step
from triolet._protocol import Sampling, ScoreRequest
from triolet.model._sampling._host import HostSampler

VOCAB, PADDED = 700, 704
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCAB).astype(np.float32)
FAVOURITES = np.argsort(-LOGITS).tolist()
PROMPT, REPLY = FAVOURITES[:2], [FAVOURITES[1], FAVOURITES[2], FAVOURITES[2], FAVOURITES[-1]]


def results(logits, *spans):
    padded = np.full((sum(it.num_draws for it in spans), PADDED), np.nan, np.float32)
    padded[:, :VOCAB] = logits
    return HostSampler(VOCAB).draw(step(*spans), padded)


def draw(logits, *spans):
    return [token for result in results(logits, *spans) for token in result.tokens]


def after_reply(sampling, mask=None):
    return span(PROMPT + REPLY, sampling=sampling, num_prompt_tokens=len(PROMPT), mask=mask)


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(VOCAB), tokens), bitorder="little").tobytes()


def probabilities(how, allowed):
    """The textbook way, with a sort."""
    logits, counts = LOGITS.astype(float), np.bincount(REPLY, minlength=VOCAB)
    for token, amount in how.logit_bias:
        logits[token] += amount
    for token in set(PROMPT + REPLY):
        logits[token] *= how.repetition_penalty ** -np.sign(logits[token])
    logits -= counts * how.frequency_penalty + (counts > 0) * how.presence_penalty
    p = np.exp((logits - logits.max()) / how.temperature) * np.isin(np.arange(VOCAB), allowed)
    order = np.argsort(-p)
    p[order[how.top_k or VOCAB :]] = 0
    p[order[np.cumsum(p[order]) - p[order] >= how.top_p * p.sum()]] = 0
    p[p < how.min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    ("how", "allowed"),
    [
        (Sampling(), None),
        (Sampling(temperature=3), None),
        (Sampling(temperature=0.7, top_p=0.9), None),
        (Sampling(temperature=2, top_p=0.2), None),
        (Sampling(top_k=7), None),
        (Sampling(temperature=2, top_k=30, top_p=0.6), None),
        (Sampling(min_p=0.1), None),
        (Sampling(top_p=0.7, min_p=0.05), None),
        (Sampling(top_p=0.5, min_p=0.6), None),
        (Sampling(repetition_penalty=1.3, logit_bias=((FAVOURITES[0], 1.0), (5, 6.0))), None),
        (Sampling(presence_penalty=0.7, frequency_penalty=-0.9), None),
        (Sampling(top_k=5), FAVOURITES[3:300:7]),
    ],
)
def test_draws_follow_the_distribution(how, allowed):
    expected, count = probabilities(how, allowed or range(VOCAB)), 6000
    mask = allowed and mask_of(allowed)
    spans = [after_reply(attrs.evolve(how, seed=seed), mask) for seed in range(count)]
    seen = np.bincount(draw(LOGITS, *spans), minlength=VOCAB)
    assert not seen[expected == 0].any()
    assert (abs(seen - count * expected) <= 4.5 * np.sqrt(count * expected) + 2).all()
    assert abs(np.cumsum(seen / count - expected)).max() < 0.03


def test_a_draw_depends_on_seed_and_position_and_nothing_else():
    how, tokens = Sampling(seed=2**64 - 1, temperature=2, frequency_penalty=1.0), FAVOURITES[:40]
    one_by_one = [draw(LOGITS, span(tokens[:end], sampling=how))[0] for end in range(1, 41)]
    together = draw(LOGITS, after_reply(how), span(tokens, draws=40, sampling=how))[1:]
    assert together == one_by_one
    assert len(set(together)) > 20
    assert draw(LOGITS, span(tokens, draws=40, sampling=attrs.evolve(how, seed=1))) != together


def test_greedy_ties_go_to_the_lowest_id():
    logits = np.zeros(VOCAB)
    logits[[699, 300, 290]] = 1
    assert draw(logits, span([0])) == [290]


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-45}, {"temperature": 5e-324}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_settings_are_greedy(extreme):
    drawn = draw(LOGITS, span([0] * 50, draws=50, sampling=Sampling(**extreme)))
    assert set(drawn) == {FAVOURITES[0]}


@given(
    how=st.builds(
        Sampling,
        temperature=st.floats(0, 1e308),
        top_k=st.integers(0, VOCAB),
        top_p=st.floats(0, 1),
        min_p=st.floats(0, 1),
        seed=st.integers(0, 2**64 - 1),
        presence_penalty=st.floats(-2, 2),
        frequency_penalty=st.floats(-2, 2),
        repetition_penalty=st.floats(5e-324, 1e308),
    ),
    scale=st.sampled_from([0, 1e-30, 1, 1e30]),
    allowed=st.lists(st.sampled_from([0, VOCAB - 1, *PROMPT, *REPLY]), min_size=1),
)
def test_any_settings_draw_an_allowed_token(how, scale, allowed):
    assert 0 <= draw(LOGITS * scale, after_reply(how))[0] < VOCAB
    assert draw(LOGITS * scale, after_reply(how, mask_of(allowed)))[0] in allowed


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_and_an_empty_mask_fail_their_own_spans(temperature):
    how, logits = Sampling(temperature=temperature), np.tile(LOGITS, (5, 1))
    logits[1, 411] = np.nan
    drafted = attrs.evolve(span([1, 2, 3], draws=3, sampling=how), scoring=ScoreRequest(0, ()))
    cut, masked, good = results(logits, drafted, after_reply(how, mask_of([])), after_reply(how))
    assert (len(cut.tokens), len(cut.scores), masked.tokens) == (1, 1, [])
    assert "NaN" in cut.error
    assert "masked" in masked.error
    assert (good.tokens, good.error) == (draw(LOGITS, after_reply(how)), None)


@pytest.mark.parametrize("token", [PADDED + 5, VOCAB, -1])
def test_a_bias_outside_the_vocabulary_reaches_no_other_row(token):
    stray = after_reply(Sampling(logit_bias=((token, 100.0),)))
    before, bad, after = results(LOGITS, span([0]), stray, span([0]))
    assert "logit_bias" in bad.error
    assert before.tokens == after.tokens == [FAVOURITES[0]]


def test_the_logits_of_a_span_that_left_are_ignored():
    batch, logits = step(span([0]), span([0])), np.zeros((2, PADDED), np.float32)
    batch.left[0], logits[0], logits[1, 9] = 1, np.nan, 1
    assert HostSampler(VOCAB).draw(batch, logits)[1].tokens == [9]


@pytest.mark.parametrize(
    "more", [{}, {"logit_bias": ((FAVOURITES[0], 100.0),)}, {"presence_penalty": -2.0}]
)
def test_no_end_token_is_drawn_too_early_even_inside_a_draft(more):
    end, tokens = FAVOURITES[0], [5, 6, 7, FAVOURITES[0], 8, 9, 10]
    how = Sampling(temperature=0, min_tokens=3, end_tokens=frozenset({end, 3}), **more)
    drafted = draw(LOGITS, span(tokens, draws=5, sampling=how, num_prompt_tokens=3))
    one_by_one = [span(tokens[:size], sampling=how, num_prompt_tokens=3) for size in range(3, 8)]
    assert drafted == draw(LOGITS, *one_by_one) == [FAVOURITES[1]] * 3 + [end] * 2


def test_a_reply_may_end_early_only_if_its_mask_allows_nothing_else():
    how = Sampling(min_tokens=99, end_tokens=frozenset(FAVOURITES[:2]))
    forced, free = mask_of(FAVOURITES[:1]), mask_of([FAVOURITES[0], FAVOURITES[-2]])
    drawn = draw(LOGITS, after_reply(how, forced), after_reply(how, free))
    assert drawn == [FAVOURITES[0], FAVOURITES[-2]]


def test_an_end_token_outside_the_vocabulary_fails_its_own_span():
    stray = after_reply(Sampling(min_tokens=99, end_tokens=frozenset({PADDED + FAVOURITES[0]})))
    bad, after = results(LOGITS, stray, span([0]))
    assert ("end token" in bad.error, after.tokens) == (True, [FAVOURITES[0]])

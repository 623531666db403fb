"""The device's sampler against the host's, which has the same random numbers."""

import attrs
import numpy as np
import pytest
import torch

from tests.model.backends.triton.models import DEVICE
from tests.model.steps import span, step
from triolet._protocol import Sampling, ScoreRequest
from triolet.model._backends.triton import _sampler
from triolet.model._sampling._host import HostSampler

pytestmark = pytest.mark.triton

VOCAB, PADDED = 9001, 9024  # More than one tile.
LOGITS = np.random.default_rng(0).normal(0, 3, VOCAB).astype(np.float32)
LOGITS[[8500, 9000]] = 11, 10
FAVOURITES = np.argsort(-LOGITS).tolist()
PROMPT, REPLY = FAVOURITES[:2], [FAVOURITES[1], FAVOURITES[2], FAVOURITES[2], FAVOURITES[-1]]


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(VOCAB), tokens), bitorder="little").tobytes()


def rows(logits, batch):
    return np.broadcast_to(logits, (sum(it.num_draws for it in batch.spans), VOCAB)).copy()


def device_results(logits, batch):
    sampler = _sampler.DeviceSampler(torch.device(DEVICE), VOCAB, 0)
    return sampler.draw(batch, torch.from_numpy(rows(logits, batch)).to(DEVICE))


def host_results(logits, batch):
    return HostSampler(VOCAB).draw(
        batch, np.pad(rows(logits, batch), [(0, 0), (0, PADDED - VOCAB)])
    )


def on_device(logits, batch):
    return [result.tokens for result in device_results(logits, batch)]


@pytest.mark.parametrize(
    ("how", "allowed"),
    [
        (Sampling(), None),
        (Sampling(temperature=0.7, top_p=0.9), None),
        (Sampling(temperature=2, top_p=0.2), None),
        (Sampling(temperature=9, top_k=7), None),
        (Sampling(temperature=2, top_k=30, top_p=0.6), None),
        (Sampling(temperature=2, top_p=0.7, min_p=0.3), None),
        (Sampling(repetition_penalty=1.3, logit_bias=((FAVOURITES[0], 3.0), (5, 9.0))), None),
        (Sampling(presence_penalty=0.7, frequency_penalty=-0.9), None),
        (Sampling(temperature=0, presence_penalty=-1, frequency_penalty=-2), None),
        (Sampling(min_tokens=3, end_tokens=frozenset(FAVOURITES[:3]), presence_penalty=-1), None),
        (Sampling(top_k=5), FAVOURITES[3:300:7]),
        (Sampling(temperature=5, top_k=50), FAVOURITES[3:6]),
    ],
)
def test_draws_are_those_of_the_host(how, allowed):
    mask = allowed and mask_of(allowed)
    spans = [
        span(PROMPT + REPLY, 0, 0, draws, attrs.evolve(how, seed=seed), len(PROMPT), mask)
        for seed, draws in [(1, 5), (2**64 - 1, 3), (3, 0)]
    ]
    batch = step(span([1]), *spans)
    assert device_results(LOGITS, batch) == host_results(LOGITS, batch)


def test_a_step_may_have_no_draws():
    assert on_device(LOGITS, step(span([1, 2], draws=0))) == [[]]


def test_settings_that_outgrow_the_pinned_buffer_still_apply(monkeypatch):
    monkeypatch.setattr(_sampler, "_SETTINGS_BYTES", 4096)
    how = Sampling(temperature=0, frequency_penalty=0.01)
    batch = step(span(FAVOURITES[:3] * 400, sampling=how))
    assert on_device(LOGITS, batch) == [[FAVOURITES[3]]]


def test_ties_go_to_the_lowest_id_if_greedy_and_stay_together_in_top_k():
    logits = np.zeros(VOCAB, np.float32)
    logits[[8200, 300, 290]] = 1
    batch = step(span([0]), span([0] * 12, draws=12, sampling=Sampling(top_k=2)))
    greedy, sampled = on_device(logits, batch)
    assert (greedy, set(sampled)) == ([290], {290, 300, 8200})


def test_extreme_settings_are_greedy():
    extremes = {"temperature": 5e-324}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}
    batch = step(*(span([0, 0], draws=2, sampling=Sampling(**each)) for each in extremes))
    assert on_device(LOGITS, batch) == [[FAVOURITES[0]] * 2] * 4


def test_scores_are_those_of_the_host():
    def scores(draw):
        how = Sampling(logit_bias=((7, 100.0),))
        first = attrs.evolve(
            span([1, 2, 3], draws=3, sampling=how), scoring=ScoreRequest(3, [2, 3])
        )
        last = attrs.evolve(span([1]), scoring=ScoreRequest(0, []))
        results = draw(LOGITS, step(first, span([1]), last))
        return np.concatenate([score for result in results for score in result.scores])

    np.testing.assert_allclose(scores(device_results), scores(host_results), atol=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_and_an_empty_mask_fail_their_own_spans_unless_those_have_left(temperature):
    how, logits = Sampling(temperature=temperature), LOGITS.copy()
    logits[411] = np.nan
    [masked] = device_results(LOGITS, step(span([0], sampling=how, mask=mask_of([]))))
    assert "masked" in masked.error
    batch, both = step(span([0], sampling=how), span([0])), np.stack([logits, LOGITS])
    bad, good = device_results(both, batch)
    assert ("NaN" in bad.error, good.tokens) == (True, [FAVOURITES[0]])
    batch.left[0] = 1
    gone, good = device_results(both, batch)
    assert (gone.error, good.tokens) == (None, [FAVOURITES[0]])

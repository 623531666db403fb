"""Each layer has its own shapes, and each weight its own format."""

import itertools

import numpy as np
import pytest

from tests.model.patchwork import make_patchwork
from tests.model.steps import all_logits, loaded, random_tokens
from triolet.model._backends.cpu.formats import _choice

TOKENS = random_tokens(300)


@pytest.fixture(scope="module")
def patchwork():
    checkpoint, reference = make_patchwork()
    return checkpoint, reference(TOKENS)


def relative_error(logits, expected):
    return (logits - expected).std() / expected.std()


def test_the_torch_back_end_matches_transformers(patchwork):
    checkpoint, expected = patchwork
    with loaded(checkpoint, backend="torch", device="cpu") as model:
        np.testing.assert_allclose(all_logits(model, TOKENS), expected, atol=2e-4)


def test_the_cpu_back_end_matches_however_the_prompt_is_cut(patchwork):
    checkpoint, expected = patchwork
    with loaded(checkpoint, backend="cpu") as model:
        logits = all_logits(model, TOKENS)
        assert relative_error(logits, expected) < 0.02
        np.testing.assert_array_equal(all_logits(model, TOKENS, chunk=1, blocks=40), logits)


def test_one_model_may_mix_formats(patchwork, monkeypatch):
    checkpoint, expected = patchwork

    def measure(**compute):
        with loaded(checkpoint, backend="cpu", **compute) as model:
            return relative_error(all_logits(model, TOKENS), expected), model.weight_bytes

    def by_turns(checkpoint, quantize):  # Of every three, so that each kind of product gets both.
        formats = itertools.cycle([_choice.INT8, _choice.INT8, _choice.BFLOAT16])
        return {linear: {linear: next(formats)} for linear in checkpoint.architecture.linears}

    plain, quantized = measure(), measure(quantize="int8")
    monkeypatch.setattr(_choice, "choose_formats", by_turns)
    error, weight_bytes = measure()
    assert plain[0] < error < quantized[0] < 0.06
    assert plain[1] > weight_bytes > quantized[1]

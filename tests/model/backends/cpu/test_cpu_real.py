"""The cpu back end on real models."""

import threading

import numpy as np
import pytest
import torch
import transformers

from benchmarks.perplexity import MANUAL, cut_windows, perplexity
from tests.checkpoints import REAL_MODEL
from tests.model.steps import all_logits, loaded, span, step
from triolet.model._sources._checkpoint import open_checkpoint

REAL_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def windows():
    return cut_windows(open_checkpoint(REAL_MODEL), MANUAL, 3)


@pytest.fixture(scope="module")
def bfloat16():
    with loaded(REAL_MODEL, 32, backend="cpu") as model:
        yield model


def test_perplexity_is_close_to_the_reference(bfloat16, windows):
    with loaded(REAL_MODEL, 1, backend="torch", device="cpu") as model:
        reference = perplexity(model, windows)
    with loaded(REAL_MODEL, 1, quantize="int8") as model:
        quantized, quantized_bytes = perplexity(model, windows), model.weight_bytes
    plain = perplexity(bfloat16, windows)
    assert reference < 30
    assert plain == pytest.approx(reference, rel=0.005)
    assert quantized == pytest.approx(plain, rel=0.015)
    assert quantized_bytes < 0.54 * bfloat16.weight_bytes


@torch.inference_mode()
def test_a_real_mixture_of_experts_predicts_what_transformers_does():
    """Whole distributions are compared, so a short text says more than a long one's perplexity."""
    checkpoint = open_checkpoint(REAL_MIXTURE)
    tokens = cut_windows(checkpoint, MANUAL, 3)[1][:256]
    auto = transformers.AutoModelForCausalLM
    theirs = auto.from_pretrained(checkpoint.folder, dtype=torch.float32)(torch.tensor([tokens]))
    expected = theirs.logits[0].log_softmax(1)
    assert -expected[range(255), tokens[1:]].mean() < np.log(30)
    with loaded(checkpoint, 16, backend="cpu") as model:
        ours = torch.from_numpy(all_logits(model, tokens)).log_softmax(1)
    divergences = (expected.exp() * (expected - ours)).sum(1)
    assert divergences.mean() < 0.003  # That would raise the perplexity by 0.3%.


def test_logits_are_identical_alone_chunked_and_in_a_batch(bfloat16, windows):
    tokens = windows[0][:40]
    alone = all_logits(bfloat16, tokens, chunk=1)
    np.testing.assert_array_equal(all_logits(bfloat16, tokens, chunk=13), alone)
    batch = step(span(windows[1][:99], blocks=8, draws=0), span(tokens, blocks=4, draws=40))
    np.testing.assert_array_equal(bfloat16.logits(batch), alone)


@pytest.mark.parametrize("company", [[], [span([5, 6], blocks=31)]], ids=["alone", "in-company"])
def test_a_span_that_leaves_in_mid_step_never_reaches_the_last_layer(bfloat16, windows, company):
    bfloat16.trim([0])
    batch, block = step(span(windows[0][:480]), *company), np.zeros(bfloat16.block_bytes, np.uint8)

    def leave_once_started():
        while not block.any():
            bfloat16.read_block(0, block.data)
        batch.left[0] = 1

    leaver = threading.Thread(target=leave_once_started)
    leaver.start()
    bfloat16.run(batch)
    leaver.join()
    bfloat16.read_block(0, block.data)
    assert not block.reshape(30, -1)[-1].any()

"""The reference back end against `transformers`, on the CPU and on CUDA."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.model.spoiled import assert_only_later_positions_are_spoiled, spoil_embedding
from tests.model.steps import (
    ODD_CONFIG,
    all_logits,
    block_bytes,
    greedy,
    loaded,
    random_tokens,
    span,
    step,
)
from triolet.model._sources._checkpoint import open_checkpoint

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, no_gpu])])
def device(request):
    return request.param


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def test_the_real_model_matches_transformers(device):
    folder = open_checkpoint(REAL_MODEL).folder
    messages = [{"role": "user", "content": "Tell me about the tides, and the moon. " * 8}]
    tokenizer, theirs = AutoTokenizer.from_pretrained(folder), reference(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = theirs(torch.tensor([prompt])).logits[0]
    text = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0].tolist()
    with loaded(folder, 16, backend="torch", dtype="float32", device=device) as model:
        np.testing.assert_allclose(all_logits(model, prompt), expected, atol=1e-3)
        assert prompt + greedy(model, prompt, 24) == text


@pytest.mark.parametrize(
    "config",
    [
        ODD_CONFIG,
        {"vocab_size": 300, "rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
        {"vocab_size": 300, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ],
    ids=["llama3-biases-untied", "rope-parameters", "linear"],
)
def test_variants_of_llama_match_transformers(config, device, tmp_path):
    folder, tokens = make_tiny_checkpoint(tmp_path, **config), random_tokens(300)
    expected = reference(folder)(torch.tensor([tokens])).logits[0]
    with loaded(folder, backend="torch", dtype="float32", device=device) as model:
        np.testing.assert_allclose(all_logits(model, tokens), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shards_with_a_stray_file(dtype, device, odd_checkpoint, tmp_path):
    reference(odd_checkpoint).to(dtype).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    tokens = random_tokens(40)
    expected = reference(tmp_path)(torch.tensor([tokens])).logits[0]
    (tmp_path / "consolidated.safetensors").write_text("not even a checkpoint")
    for computed, tolerance in ("float32", 1e-4), (str(dtype).removeprefix("torch."), 0.15):
        with loaded(tmp_path, backend="torch", dtype=computed, device=device) as model:
            np.testing.assert_allclose(all_logits(model, tokens), expected, atol=tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_nothing_before_it(value, device, tmp_path):
    folder = spoil_embedding(make_tiny_checkpoint(tmp_path, **ODD_CONFIG), value)
    with loaded(folder, backend="torch", device=device) as model:
        assert_only_later_positions_are_spoiled(model.logits, lambda it: block_bytes(model, it))


def test_a_batch_goes_on_without_the_span_that_left(device, odd_checkpoint):
    first, last = random_tokens(20, seed=1), random_tokens(35, seed=2)
    with loaded(odd_checkpoint, backend="torch", device=device, dtype="float32") as model:
        batch = step(
            span(first, draws=2),
            span(first, blocks=4),
            span(first, blocks=8, draws=0),
            span(last, blocks=[30, 12, 21]),
        )
        batch.left[1] = 1
        logits, block = model.logits(batch), memoryview(bytearray(model.block_bytes))
        model.read_block(4, block)
        assert set(block) == {0xFF}
        np.testing.assert_allclose(logits[:2], all_logits(model, first)[-2:], atol=1e-4)
        np.testing.assert_allclose(logits[3], all_logits(model, last)[-1], atol=1e-4)

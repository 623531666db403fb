"""Models of each kind give the library's logits. `benchmarks.fallback_check` tries all types."""

import copy

import numpy as np
import pytest
import transformers
from transformers.models.gpt_neox import modeling_gpt_neox

from tests.families import randomized
from tests.library_models import THRESHOLD, hard_texts, plain_logits, worst_error
from tests.model.backends.transformers.parts import falling_back, save
from tests.model.spoiled import assert_only_later_positions_are_spoiled, spoil_embedding
from tests.model.steps import all_logits, block_bytes, loaded, random_tokens, span, step
from tests.vision_checkpoints import QWEN3_5, QWEN3_5_ROPE, TEXT, VISION_MODELS
from triolet.model._sources._checkpoint import open_checkpoint

KINDS = {
    "learned positions": "gpt2",
    "soft-capping": "gemma2",
    "sinks": "gpt_oss",
    "a window only in the mask, LongRoPE, experts": "phimoe",
    "chunks, positions from the cache's length": "llama4_text",
    "keys larger than values": "deepseek_v3",
    "shared keys, heads that differ by layer": "gemma4_text",
    "layers that run twice": "dory",
    "a mask with room for images": "gemma4_unified",
}
QWEN3_VL_TEXT = TEXT | {
    "head_dim": 12,
    "rope_parameters": QWEN3_5_ROPE | {"partial_rotary_factor": 1},
}
FEW_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
WITH_A_TOWER = {
    "qwen3_vl": QWEN3_5 | {"text_config": QWEN3_VL_TEXT},
    "qwen3_vl_moe": QWEN3_5 | {"text_config": QWEN3_VL_TEXT | FEW_EXPERTS},
    "llava": {key: VISION_MODELS["idefics3"][key] for key in ("text_config", "vision_config")},
}


@pytest.mark.parametrize("model_type", KINDS.values(), ids=KINDS)
def test_logits_match_batched_chunked_and_cached(model_type, tmp_path):
    reference = save(tmp_path, model_type)
    assert worst_error(tmp_path, [plain_logits(reference, text) for text in hard_texts()]) < 1e-3


@pytest.mark.parametrize("model_type", WITH_A_TOWER)
def test_a_model_with_a_tower_that_we_lack_serves_text(model_type, tmp_path, caplog):
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(WITH_A_TOWER[model_type])
    )
    reference = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path)
    tokens = random_tokens(40)
    with loaded(tmp_path, device="cpu") as model:
        assert model.compute.backend == "transformers"
        assert model.weight_bytes < 4 * reference.num_parameters()  # The tower's layers are unread.
        logits = all_logits(model, tokens)
    np.testing.assert_allclose(logits, plain_logits(reference, tokens), atol=1e-4)
    assert "ignored" not in caplog.text


def test_long_rope_serves_its_original_context_unless_asked_for_more(tmp_path):
    reference, tokens = save(tmp_path, "minicpm3"), random_tokens(THRESHOLD)
    assert open_checkpoint(str(tmp_path)).outline.max_context == THRESHOLD
    with falling_back(tmp_path) as model:
        logits = all_logits(model, tokens)
    np.testing.assert_allclose(logits, plain_logits(reference, tokens), atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_from_shards(dtype, tmp_path):
    reference, tokens = save(tmp_path / "whole", "olmo2"), random_tokens(40)
    reference.save_pretrained(tmp_path, max_shard_size="200KB")
    with falling_back(tmp_path, dtype=dtype) as model:
        assert model.weight_bytes < 2.01 * reference.num_parameters()
        logits = all_logits(model, tokens)
    np.testing.assert_allclose(logits, plain_logits(reference, tokens), atol=0.2)


def test_layers_that_share_keys_share_their_place_in_a_block(tmp_path):
    sizes = []
    for num_shared in 0, 2:
        save(tmp_path, "gemma3n_text", num_kv_shared_layers=num_shared)
        with falling_back(tmp_path) as model:
            sizes.append(model.block_bytes)
    assert sizes == [4 * 4096, 2 * 4096]


@pytest.mark.parametrize(("model_type", "is_alone"), [("opt", False), ("bart", True)])
def test_spans_are_computed_apart_only_if_the_cached_length_matters(model_type, is_alone, tmp_path):
    """Both models ask for that length."""
    save(tmp_path, model_type)
    with falling_back(tmp_path) as model:
        assert ("one pass for each reply" in model.description) == is_alone


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_row_spoils_neither_earlier_ones_nor_other_spans(value, tmp_path):
    save(tmp_path, "olmo", vocab_size=310)
    with falling_back(spoil_embedding(tmp_path, value)) as model:
        assert_only_later_positions_are_spoiled(model.logits, lambda it: block_bytes(model, it))
        bad, good = model.run(step(span([5, 307, 6]), span([5, 6], blocks=1)))
        assert bad.error
        assert good == model.run(step(span([5, 6])))[0]


@pytest.mark.parametrize("leavers", [[1], [0, 1, 2]])
def test_a_pass_is_abandoned_within_a_layer_and_run_again(leavers, tmp_path, monkeypatch):
    reference, texts = save(tmp_path, "gpt_neox"), [random_tokens(n, n) for n in (20, 7, 30)]
    batch = step(*(span(text, blocks=4 * index, draws=2) for index, text in enumerate(texts)))
    expected = np.concatenate([plain_logits(reference, text)[-2:] for text in texts])
    rows_in_each_mlp, forward = [], modeling_gpt_neox.GPTNeoXMLP.forward

    def leave_in_second_layer(self, x):
        rows_in_each_mlp.append(x.shape[1])
        if len(rows_in_each_mlp) == 2:
            for index in leavers:
                batch.left[index] = 1
        return forward(self, x)

    with falling_back(tmp_path) as model:
        monkeypatch.setattr(modeling_gpt_neox.GPTNeoXMLP, "forward", leave_in_second_layer)
        logits = model.logits(batch)
    assert rows_in_each_mlp == [57, 57] + ([50] * 4 if leavers == [1] else [])
    staying = [row for row in range(6) if row // 2 not in leavers]
    np.testing.assert_allclose(logits[staying], expected[staying], atol=1e-4)

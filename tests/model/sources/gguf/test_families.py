"""Each family from a GGUF file, against the logits of ``transformers`` for its checkpoint."""

import pytest

from tests.families import FAMILIES, save_family
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.spec.test_families import TORCH, assert_matches, our_logits
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec.families import FAMILIES as MODEL_TYPES

# A GGUF file has no place for what the tests' usual configs have here.
CHANGES = {
    "qwen2": {"use_sliding_window": False},
    "gemma3": {"query_pre_attn_scalar": 32, "layer_types": None, "num_hidden_layers": 7},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt-oss": {"swiglu_limit": 7.0},
}


def converted(name, folder, more=None, **changes):
    reference = save_family(name, folder, **CHANGES.get(name, {}) | changes)
    metadata, tensors = convert(folder)
    return write_gguf(folder / "model.gguf", metadata | (more or {}), tensors), reference


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match(name, tmp_path, caplog):
    path, reference = converted(name, tmp_path)
    assert_matches(our_logits(path, TORCH, 120), reference)
    assert "ignored" not in caplog.text


def test_every_family_is_among_those_tested():
    """The others are the same families beside a vision tower, or with a part left out."""
    others = MODEL_TYPES.keys() - {model_type for model_type, _ in FAMILIES.values()}
    assert others == {
        *("mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"),
        *("gemma4_unified", "gemma4_unified_text"),
    }


def test_longrope_takes_its_long_factors_for_a_long_context(tmp_path):
    path, reference = converted("phi4", tmp_path)
    assert open_checkpoint(str(path)).architecture.max_context == 128
    assert_matches(our_logits(path, TORCH, 300, max_context=512), reference)


@pytest.mark.parametrize("pattern", [2, [True, False]])
def test_gemma_may_say_which_layers_slide(tmp_path, pattern):
    more = {"gemma3.attention.sliding_window_pattern": pattern}
    kinds = ["sliding_attention", "full_attention"]
    path, reference = converted("gemma3", tmp_path, more, num_hidden_layers=2, layer_types=kinds)
    assert_matches(our_logits(path, TORCH, 60), reference)


def test_the_largest_gemma_is_known_by_its_layers_and_has_its_own_scale(tmp_path):
    path, _ = converted("gemma3", tmp_path, num_hidden_layers=62)
    assert open_checkpoint(str(path)).architecture.attentions[0].scale == (48 // 4) ** -0.5


def test_yarn_keeps_its_own_settings(tmp_path):
    own = {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
    more = {f"qwen3.rope.scaling.yarn_{key}": value for key, value in own.items()}
    rope = FAMILIES["qwen3"][1]["rope_parameters"] | own
    path, reference = converted("qwen3", tmp_path, more, rope_parameters=rope)
    assert_matches(our_logits(path, TORCH, 120), reference)

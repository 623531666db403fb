"""Each family from a GGUF file, against the logits of ``transformers`` for its checkpoint."""

import itertools

import numpy as np
import pytest

from tests.families import FAMILIES, save_family
from tests.gguf_conversion import AS_GGUF_ASSUMES, convert
from tests.gguf_files import write_gguf
from tests.model.sources.parts import refusal
from tests.model.spec.test_families import TORCH, assert_matches, our_logits
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec.families import FAMILIES as MODEL_TYPES


def converted(name, folder, more=None, change_tensors=dict, **changes):
    reference = save_family(name, folder, **AS_GGUF_ASSUMES.get(name, {}) | changes)
    metadata, tensors = convert(folder)
    path = write_gguf(folder / "model.gguf", metadata | (more or {}), change_tensors(tensors))
    return path, reference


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
        *("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl"),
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


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("granite", {"attn_qkv": "attn_q attn_k attn_v"}),
        ("gpt-oss", {"attn_qkv": "attn_q attn_k attn_v"}),
        ("qwen3-moe", {"ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}),
        (
            "qwen3.5",
            {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"},
        ),
    ],
)
def test_tensors_that_the_converter_joined(tmp_path, name, groups):
    def join(tensors):
        for layer, kind, joined in itertools.product(range(3), ("weight", "bias"), groups):
            parts = [f"blk.{layer}.{part}.{kind}" for part in groups[joined].split()]
            if parts[0] in tensors:
                values = [tensors.pop(part) for part in parts]
                axis = 1 if "exps" in joined else 0
                tensors[f"blk.{layer}.{joined}.{kind}"] = np.concatenate(values, axis)
        assert all(f"blk.0.{joined}.weight" in tensors for joined in groups)
        return tensors

    path, reference = converted(name, tmp_path, change_tensors=join)
    assert_matches(our_logits(path, TORCH, 40), reference)


def test_a_hybrid_may_give_only_its_period_and_have_a_layer_for_further_tokens(tmp_path, caplog):
    more = {"block_count": 4, "nextn_predict_layers": 1, "full_attention_interval": 2}
    more = {f"qwen35.{k}": v for k, v in (more | {"attention.recurrent_layers": None}).items()}
    extra = {"blk.3.nextn.enorm.weight": np.ones(48, np.float32)}
    path, reference = converted("qwen3.5", tmp_path, more, lambda tensors: tensors | extra)
    assert_matches(our_logits(path, TORCH, 40), reference)
    assert "ignored" not in caplog.text


def test_gemma_may_have_keys_that_nothing_reads_and_its_slow_pairs_stand_still(tmp_path):
    def with_spares(tensors):
        spares = (f"attn_{part}.weight" for part in ("k", "v", "k_norm"))
        return tensors | {f"blk.2.{name}": tensors[f"blk.0.{name}"] for name in spares}

    path, _ = converted("gemma4", tmp_path, change_tensors=with_spares)
    assert open_checkpoint(str(path)).architecture == open_checkpoint(str(tmp_path)).architecture


@pytest.mark.parametrize(
    ("name", "left_out", "changes"),
    [
        ("gpt-oss", "gpt-oss.rope.scaling.yarn_truncate", {}),
        ("granite", "granite.attention.scale", {"attention_multiplier": 12**-0.5}),
    ],
)
def test_a_setting_that_a_file_leaves_out(tmp_path, name, left_out, changes):
    path, reference = converted(name, tmp_path, {left_out: None}, **changes)
    assert_matches(our_logits(path, TORCH, 120), reference)


def test_mistral_small_shares_an_architecture_with_ministral(tmp_path):
    reference = save_family("mistral", tmp_path, sliding_window=None)
    metadata, tensors = convert(tmp_path)
    metadata = {key.replace("llama.", "mistral3."): value for key, value in metadata.items()}
    path = write_gguf(tmp_path / "m.gguf", metadata | {"general.architecture": "mistral3"}, tensors)
    assert_matches(our_logits(path, TORCH, 120), reference)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "cause"),
    [
        ("qwen3", {"qwen3.expert_count": 4}, {}, "has qwen3.expert_count, which is not"),
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "a Granite without RoPE"),
        ("mixtral", {"llama.expert_used_count": 5}, {}, "can't have 5 of 4 experts"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": (72, 4, 48)}, "implies [4, 72, 48]"),
        ("qwen3.5", {}, {"blk.0.ssm_a": (6,)}, "blk.0.ssm_a must have no positive numbers"),
        ("qwen3.5", {}, {"blk.3.nextn.enorm.weight": (48,)}, "the tensor 'blk.3.nextn"),
        ("qwen3.5", {"qwen35.nextn_predict_layers": 3}, {}, "all its layers are for guessing"),
        ("qwen3.5", {"qwen35.attention.recurrent_layers": [True]}, {}, "covers 1 of 3 layers"),
        ("gemma4", {"gemma4.rope.dimension_count_swa": 4}, {}, "a part of each local head"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 0, 2, 2]}, {}, "head_count_kv is"),
    ],
)
def test_a_file_that_its_family_can_not_follow(tmp_path, name, metadata, tensors, cause):
    ones = {name: np.ones(shape, np.float32) for name, shape in tensors.items()}
    path, _ = converted(name, tmp_path, metadata, lambda tensors: tensors | ones)
    assert cause in refusal(path)

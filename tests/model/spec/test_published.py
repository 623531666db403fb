"""The newer families in the forms that they are published in, against ``transformers``."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

import triolet
from tests.families import FAMILIES, GEMMA4, GEMMA4_EXPERTS, SHAPE, randomized
from tests.model.spec.test_families import TORCH, assert_matches, our_logits
from tests.quantized import rewrite
from triolet.model._spec.families import describe

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 1, "head_dim": 16}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 4}
QWEN_ROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]}
GEMMA_TOWERS = {
    "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
    "audio_config": TOWER | {"output_proj_dims": 8},
}
UNIFIED_TOWERS = {
    "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2},
    "audio_config": {},
}
UNIFIED_TEXT = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
UNIFIED_TEXT |= {k: v for k, v in GEMMA4.items() if "per_layer" not in k}


def text(name, **changes):
    model_type, extra = FAMILIES[name]
    return SHAPE | extra | {"model_type": model_type} | changes


def qwen(name):
    return {"text_config": text(name, rope_parameters=QWEN_ROPE), "vision_config": QWEN_TOWER}


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("qwen3_5", qwen("qwen3.5") | {"tie_word_embeddings": True}),
        ("qwen3_5_moe", qwen("qwen3.5-moe")),
        ("gemma4", {"text_config": SHAPE | GEMMA4, **GEMMA_TOWERS}),
        ("gemma4", {"text_config": SHAPE | GEMMA4_EXPERTS, **GEMMA_TOWERS, "audio_config": None}),
        ("gemma4_unified", {"text_config": SHAPE | UNIFIED_TEXT, **UNIFIED_TOWERS}),
        ("mistral3", {"text_config": text("ministral3"), "vision_config": TOWER}),
        (
            "mistral3",
            {"text_config": text("mistral"), "vision_config": TOWER, "tie_word_embeddings": False},
        ),
    ],
    ids=["qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-moe", "unified", "ministral3", "small"],
)
def test_the_text_part_beside_its_towers(tmp_path, model_type, parts, caplog):
    parts = copy.deepcopy(parts)
    config = transformers.AutoConfig.for_model(model_type, **parts)
    torch.manual_seed(0)
    reference = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("vision" in name or "visual" in name for name in tensors)
    if model_type.startswith("qwen"):  # These are published too, but `transformers` drops them.
        tensors["mtp.fc.weight"] = torch.ones(2, 2)
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.ones(2, 2)
    if parts["text_config"].get("num_kv_shared_layers"):  # So are a sharing layer's own keys.
        layer = "model.language_model.layers.3.self_attn"
        tensors |= {f"{layer}.{it}.weight": torch.ones(2) for it in ("k_proj", "k_norm", "v_proj")}
    rewrite(tmp_path, tensors)
    assert_matches(our_logits(tmp_path, TORCH, 60), reference)
    assert [each.message for each in caplog.records if each.name == "triolet"] == []


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
OLDER_CONFIGS = {
    "granitemoe": {"num_local_experts": 4, "rope_scaling": None, "rope_theta": 1_500_000},
    "mixtral": {"num_experts": 4, "sliding_window": None, "head_dim": None},
    "qwen3_moe": EXPERTS | {"sliding_window": None, "max_window_layers": 1, "rope_theta": 1e6},
    "qwen3_5_text": {"full_attention_interval": 2, "rope_parameters": {"rope_theta": 1e7}},
    "gpt_oss": {
        "num_local_experts": 4,
        "experts_per_token": 4,
        "rope_scaling": {"rope_type": "yarn", "truncate": False, **YARN},
    },
    "gemma4_text": {
        "num_hidden_layers": 7,
        "global_head_dim": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_experts": None,
    },
    "gemma4_unified_text": {"num_global_key_value_heads": 1},
    "ministral3": {"rope_parameters": {"type": "yarn", "llama_4_scaling_beta": 0.1, **YARN}},
}


@pytest.mark.parametrize("model_type", OLDER_CONFIGS)
def test_configs_as_they_were_spelled_when_the_models_came_out(model_type):
    """They mean what ``transformers`` makes of them today."""
    config = SHAPE | OLDER_CONFIGS[model_type] | {"model_type": model_type}
    today = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()
    assert describe(config) == describe(today)


@pytest.mark.parametrize(
    "config",
    [
        text("ministral3", is_causal=False),
        {"model_type": "gemma4", "text_config": text("gemma4", use_bidirectional_attention="all")},
    ],
)
def test_a_model_that_looks_ahead_is_refused(config):
    with pytest.raises(triolet.StartupError, match="is not causal"):
        describe(config)

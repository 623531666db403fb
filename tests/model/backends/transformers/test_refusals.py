"""What the back end can't compute correctly is refused at start-up, with the cause."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers.models.olmo import modeling_olmo

from tests.library_models import tiny_config
from tests.model.backends.transformers.parts import falling_back, refusal, save
from tests.model.sources.parts import edit_config
from tests.model.steps import greedy
from triolet._errors import StartupError
from triolet.model._load import Compute, load_model
from triolet.model._sources._checkpoint import open_checkpoint

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    save(tmp_path, "olmo")
    return tmp_path


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("lfm2", {}, "recurrent or convolutional state"),
        ("deepseek_v32", {}, "compresses or selects its keys"),
        ("bloom", {}, "doesn't use the library's attention interface"),
        ("vit", {}, r"not a causal language model \(vit\)"),
        ("bart", {"is_encoder_decoder": True}, "not a causal language model"),
        ("olmo", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ("olmo", {"hidden_act": "novel"}, "can't build it from its config.json .KeyError: 'novel'"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_needed(model_type, changes, cause, tmp_path):
    tiny_config(model_type, **changes).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("falcon", {"alibi": True}, "changes its attention mask"),
        ("bert", {"is_decoder": False}, "mask is not causal"),
        ("roberta", {}, "doesn't count its positions from 0"),
        ("whisper", {}, "can't limit its logits"),
    ],
)
def test_a_model_of_the_library_is_refused_once_it_has_run(model_type, changes, cause, tmp_path):
    save(tmp_path, model_type, **changes)
    assert cause in refusal(tmp_path)


def faint_token_shift(forward):
    return lambda self, x: forward(self, x + 1e-9 * x.roll(1, dims=1))


def faint_shift_of_keys(rotate):
    return lambda q, k, *angles: rotate(q, k + 1e-9 * k.roll(1, dims=2), *angles)


def capacity_of_300_rows(forward):
    return lambda self, x: forward(self, x) * (torch.arange(x.shape[1]) < 300)[:, None]


def stretched_beyond_250(forward):
    def stretched(self, x, position_ids):
        return forward(self, x, position_ids / (1.01 if position_ids.max() > 250 else 1))

    return stretched


def with_a_bias(forward):
    return lambda *args, **options: forward(*args, **options, position_bias=torch.zeros(1))


def with_a_far_hole(create):
    def has_no_hole(batch, head, query, key):
        return (query < 250) | (key != 1)

    return lambda **options: create(**options, and_mask_function=has_no_hole)


@pytest.mark.parametrize(
    ("owner", "name", "change", "cause"),
    [
        (modeling_olmo.OlmoMLP, "forward", faint_token_shift, "tokens meet outside its attention"),
        (modeling_olmo, "apply_rotary_pos_emb", faint_shift_of_keys, "tokens meet outside"),
        (modeling_olmo.OlmoMLP, "forward", capacity_of_300_rows, "its place in the batch"),
        (modeling_olmo.OlmoRotaryEmbedding, "forward", stretched_beyond_250, "the longest text"),
        (modeling_olmo.OlmoAttention, "forward", with_a_bias, "ours lacks (position_bias)"),
        (modeling_olmo, "create_causal_mask", with_a_far_hole, "mask is not causal"),
    ],
)
def test_a_fault_that_no_short_text_shows_is_found(owner, name, change, cause, folder, monkeypatch):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert cause in refusal(folder)


def test_a_term_that_only_the_librarys_own_attention_has_is_found(folder, monkeypatch):
    plain = modeling_olmo.eager_attention_forward

    def sharper(module, query, *args, **options):
        return plain(module, 1.05 * query, *args, **options)

    monkeypatch.setattr(modeling_olmo, "eager_attention_forward", sharper)
    assert "doesn't match the library's plain forward pass (logits are off by" in refusal(folder)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, f"lacks the tensor {UP}"),
        (np.zeros((3, 64), np.float32), "shape [3, 64], but its config.json implies [80, 64]"),
        (np.zeros((80, 64), np.int8), f"stores {UP} as I8"),
        (np.full((80, 64), np.nan, np.float32), "computes NaN"),
    ],
)
def test_a_bad_tensor_is_refused(tensor, cause, folder):
    tensors = load_file(folder / "model.safetensors") | {UP: tensor}
    kept = {name: each for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")
    assert cause in refusal(folder)


def test_a_tensor_that_is_not_used_is_named(folder, caplog):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"model.extra": np.zeros(2, np.float32)}, path)
    with falling_back(folder):
        assert "they are ignored: model.extra" in caplog.text


def test_no_code_that_a_checkpoint_brings_or_names_is_run(folder):
    with falling_back(folder) as model:
        expected = greedy(model, [5, 6], 4)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    edit_config(
        folder,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation="some-owner/some-kernel",
        experts_implementation="some-kernel",
    )
    with falling_back(folder) as model:
        assert greedy(model, [5, 6], 4) == expected
    edit_config(folder, model_type="own")
    assert "a checkpoint's own code is never run" in refusal(folder)
    assert not (folder / "ran").exists()


def test_settings_that_need_a_family_are_refused(folder):
    with pytest.raises(StartupError, match="'olmo' is not supported by this back end"):
        open_checkpoint(str(folder), backend="cpu")
    with pytest.raises(StartupError, match="can't quantize"):
        load_model(open_checkpoint(str(folder)), Compute(quantize="int8"), lambda: None)
    (folder / "model.gguf").touch()
    assert "reads only safetensors" in refusal(folder / "model.gguf")

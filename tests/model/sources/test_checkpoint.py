import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.model.sources.parts import NORM, edit_config, refusal
from triolet.model._sources._checkpoint import open_checkpoint


def test_end_tokens_are_those_of_both_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert open_checkpoint(str(folder)).end_tokens == {2, 7, 9}


def test_end_tokens_may_be_in_the_config_of_the_text_part(folder):
    edit_config(folder, eos_token_id=None, text_config={"eos_token_id": [5, 6]})
    assert open_checkpoint(str(folder)).end_tokens == {5, 6}


@pytest.mark.parametrize("ids", ['"7"', '[7, "</s>"]', "[[7]]", "true"])
def test_an_end_token_that_is_no_id_is_refused(folder, ids):
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {ids}}}')
    assert "generation_config.json is wrong: eos_token_id must be an integer" in refusal(folder)


def test_a_link_to_a_file_that_is_gone_is_not_taken_for_an_absent_file(folder):
    (folder / "generation_config.json").symlink_to("gone")
    assert "generation_config.json is missing" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "novel"}, "'novel' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
        ({"hidden_size": "big"}, "hidden_size must be an integer of at least 1, not 'big'"),
        ({"num_key_value_heads": 3}, "can't share"),
        ({"intermediate_size": 65}, "shape [64, 32], but its config.json implies [65, 32]"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_would_compute_wrongly_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    path = folder / name
    for content in path.read_bytes()[:-9], b"", b"[]":
        path.write_bytes(content)
        assert f"can't read {path}" in refusal(folder)
    path.unlink()
    assert f"{path} is missing" in refusal(folder)


def test_integer_weights_are_refused(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {NORM: np.zeros(32, np.int8)}, path)
    assert f"stores {NORM} as I8" in refusal(folder)


def test_an_index_may_not_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {NORM: "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "files beside it" in refusal(folder)


@pytest.mark.parametrize("name", ["", "/no/such/folder", "two words"])
def test_a_name_that_can_be_no_model_is_refused(name):
    assert "neither a folder nor" in refusal(name)

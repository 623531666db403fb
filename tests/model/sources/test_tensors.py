"""Which tensors of a file are used, against what ``transformers`` makes of the same file."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.families import GEMMA, SHAPE, randomized
from tests.model.sources.parts import NORM, edit_config, refusal
from tests.model.steps import all_logits, loaded, random_tokens
from triolet.model._sources._checkpoint import open_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = random_tokens(20, vocab_size=100)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def assert_read_as_transformers_does(folder, kind=transformers.AutoModelForCausalLM):
    theirs, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    expected = theirs(input_ids=torch.tensor([TOKENS])).logits[0].detach()
    with loaded(folder, backend="torch", device="cpu") as model:
        np.testing.assert_allclose(all_logits(model, TOKENS), expected, atol=1e-4)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "triolet"]


def test_a_head_that_differs_from_the_embedding_is_used_despite_the_config(folder, caplog):
    def add_head(tensors):
        head = tensors[EMBEDDING].copy()
        head[-1, -1] += 1
        return tensors | {HEAD: head}

    rewrite(folder, add_head)
    assert_read_as_transformers_does(folder)
    [warning] = warnings(caplog)
    assert "has its own lm_head.weight" in warning


@pytest.mark.parametrize("names", [[EMBEDDING, HEAD], [HEAD]])
def test_a_tied_weight_is_loaded_once_under_either_name_or_both(folder, names, caplog):
    rewrite(folder, lambda it: dict.fromkeys(names, it.pop(EMBEDDING)) | it)
    assert_read_as_transformers_does(folder)
    architecture = open_checkpoint(str(folder)).architecture
    assert architecture.head == architecture.embedding
    assert warnings(caplog) == []


def test_a_head_of_another_shape_is_refused(folder):
    rewrite(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING][:-1]})
    assert f"has {HEAD} in the shape [99, 32]" in refusal(folder)


@pytest.mark.parametrize("prefix", ["", "model.model."])
def test_the_models_prefix_may_be_missing_or_doubled(folder, prefix):
    rewrite(folder, lambda it: {prefix + name.removeprefix("model."): it[name] for name in it})
    assert_read_as_transformers_does(folder)


@pytest.mark.parametrize(
    "prefix", ["language_model.model.", "model.language_model.", "model.language_model.model."]
)
def test_each_way_to_name_the_text_beside_a_vision_tower(tmp_path, prefix, caplog):
    vision = dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1)
    vision |= dict.fromkeys(["hidden_size", "intermediate_size"], 8)
    config = transformers.Gemma3Config(text_config=SHAPE | GEMMA, vision_config=vision)
    randomized(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda it: {k.replace("language_model.model.", prefix): it[k] for k in it})
    assert f"{prefix}norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_read_as_transformers_does(tmp_path, transformers.Gemma3ForConditionalGeneration)
    assert warnings(caplog) == []


def test_tensors_that_the_config_has_no_use_for_are_named(folder, caplog):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    rewrite(folder, lambda tensors: tensors | buffer)
    edit_config(folder, num_hidden_layers=1)
    assert_read_as_transformers_does(folder)
    [warning] = warnings(caplog)
    assert "ignored: model.layers.1.input_layernorm.weight, " in warning
    assert warning.endswith(" and 6 more")


def test_an_adapter_is_not_passed_over_in_silence(folder, caplog):
    (folder / "adapter_config.json").write_text("{}")
    open_checkpoint(str(folder))
    assert "has an adapter, which is not applied" in caplog.text


def test_the_config_may_name_the_file_of_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {NORM: -tensors[NORM]}, folder / "tuned.safetensors", {"format": "pt"})
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_read_as_transformers_does(folder)
    edit_config(folder, transformers_weights="../model/tuned.safetensors")
    assert "must name a file beside it" in refusal(folder)


@pytest.mark.parametrize("name", [NORM, "norm.weight"])
def test_a_tensor_that_is_stored_twice_must_be_the_same_twice(folder, name):
    norm = load_file((folder / "model.safetensors").rename(folder / "1.safetensors"))[NORM]
    index = {"weight_map": {EMBEDDING: "1.safetensors", name: "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({name: norm}, folder / "2.safetensors")
    np.testing.assert_array_equal(open_checkpoint(str(folder)).source.read(NORM), norm)
    save_file({name: norm + 1}, folder / "2.safetensors")
    assert "2.safetensors are one tensor, but differ" in refusal(folder)

"""Each way to store experts, FP8 and MXFP4, against what ``transformers`` makes of them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.families import save_family
from tests.model.sources.parts import edit_config, refusal
from tests.model.spec.test_families import CPU, TORCH, assert_matches, our_logits
from tests.model.steps import loaded
from tests.quantized import rewrite, store_experts_in_mxfp4
from triolet.model._sources._checkpoint import open_checkpoint

QUERIES = "model.layers.0.self_attn.q_proj.weight"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w1.weight"
FP8 = {"quant_method": "fp8"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def saved(name, folder, **changes):
    save_family(name, folder, **changes)
    return load_file(folder / "model.safetensors")


def assert_same_tensors(folder, twin):
    """The ranges start and end within experts, and one is empty."""
    ours, theirs = (open_checkpoint(str(each)).source for each in (folder, twin))
    for name in theirs.shapes:
        whole = theirs.read(name)
        for start, stop in (0, None), (3, 5), (19, 131), (7, 7), (130, 10_000):
            np.testing.assert_array_equal(ours.read(name, start, stop), whole[start:stop])


def random_fp8(shape, grid):
    """Return values, among which is every byte but the two for NaN, and their scales."""
    data = torch.randint(256, shape, dtype=torch.uint8)
    data[data % 128 == 127] = 0
    return data.view(torch.float8_e4m3fn), (torch.rand(grid) + 0.5).bfloat16()


@pytest.mark.parametrize("name", ["granite-moe", "mixtral", "qwen3-moe", "qwen3.5-moe"])
def test_experts_as_transformers_keeps_them_in_memory(tmp_path, name, caplog):
    """It saves them in each family's older layout unless it is told not to."""
    reference = save_family(name, tmp_path)
    older = load_file(tmp_path / "model.safetensors")
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(tmp_path / "model.safetensors").keys() != older.keys()
    assert_matches(our_logits(tmp_path, TORCH, 30), reference)
    assert "ignored" not in caplog.text


def test_experts_are_stacked_by_number_and_not_by_spelling(tmp_path):
    reference = save_family("mixtral", tmp_path, num_local_experts=12)
    assert_matches(our_logits(tmp_path, TORCH, 30), reference)


GRIDS = {
    "block": lambda *shape: (*shape[:-2], shape[-2] // 4, shape[-1] // 4),
    "row": lambda *shape: (*shape[:-1], 1),
    "flat-row": lambda *shape: shape[:-1],
    "tensor": lambda *shape: shape[:-2],
    "tensor-in-a-list": lambda *shape: (*shape[:-2], 1),
}


@pytest.mark.parametrize(
    ("name", "grid", "suffix", "settings"),
    [
        ("mixtral", "block", "_scale_inv", FP8 | {"weight_block_size": [4, 4]}),
        ("granite-moe", "block", "_scale_inv", FP8 | {"weight_block_size": [4, 4]}),
        ("gpt-oss", "block", "_scale_inv", FP8),
        ("ministral3", "tensor", "_scale_inv", FP8 | {"weight_block_size": None}),
        ("gemma4-moe", "tensor", "_scale_inv", FP8),
        ("qwen3-moe", "tensor-in-a-list", "_scale", COMPRESSED),
        ("gemma4-moe", "row", "_scale", COMPRESSED),
        ("qwen3.5-moe", "flat-row", "_scale", {"quant_method": "fbgemm_fp8"}),
    ],
)
def test_fp8_has_the_values_that_transformers_widens_it_to(
    tmp_path, name, grid, suffix, settings, caplog
):
    folder, twin = tmp_path / "fp8", tmp_path / "widened"
    widened = saved(name, folder)
    stored = dict(widened)
    shutil.copytree(folder, twin)
    for key, original in list(widened.items()):
        if key.removesuffix(".weight").endswith(("_proj", "_linear", "w1", "w2", "w3")):
            values, scales = random_fp8(original.shape, GRIDS[grid](*original.shape))
            stored |= {key: values, key + suffix: scales}
            stored[f"{key.removesuffix('.weight')}.activation_scale"] = torch.ones(())
            padded = scales.view(*scales.shape, *[1] * (values.ndim - scales.ndim))
            widened[key] = Fp8Dequantize(None)._dequantize_one(values, padded, torch.float32)
    rewrite(folder, stored, settings)
    rewrite(twin, widened)
    assert_same_tensors(folder, twin)
    with loaded(folder, **TORCH):
        [line] = caplog.messages
    assert "the weights in F8_E4M3 are widened to float32" in line


@pytest.mark.parametrize(
    "settings",
    [
        FP8 | {"weight_block_size": [32, 20]},
        COMPRESSED | {"config_groups": {"all": {"weights": {"block_structure": [32, 20]}}}},
    ],
)
def test_the_last_blocks_of_fp8_may_be_cut_short(tmp_path, settings):
    """The grid divides the matrix evenly too, into blocks of 24 by 16."""
    values, scales = random_fp8((48, 48), (2, 3))
    more = {QUERIES: values, f"{QUERIES}_scale": scales}
    rewrite(tmp_path, saved("llama3", tmp_path) | more, settings)
    expected = values.float() * torch.kron(scales.float(), torch.ones(32, 20))[:48, :48]
    np.testing.assert_array_equal(open_checkpoint(str(tmp_path)).source.read(QUERIES), expected)


def test_mxfp4_has_the_values_that_transformers_widens_it_to_and_keeps_its_size(tmp_path, caplog):
    folder, twin = tmp_path / "mxfp4", tmp_path / "widened"
    save_family("gpt-oss", folder, hidden_size=64, intermediate_size=96)
    store_experts_in_mxfp4(folder, shutil.copytree(folder, twin))
    assert_same_tensors(folder, twin)
    with loaded(folder, **CPU) as model:
        assert "MXFP4" in model.description
    logits, expected = our_logits(folder, CPU, 60), our_logits(twin, TORCH, 60)
    assert np.median((logits - expected).std(axis=1)) < 0.03 * expected.std()
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({EXPERT: None}, "experts.gate_proj.weight lacks expert 1"),
        ({EXPERT: torch.ones(71, 48)}, "differ in shape or type"),
        ({EXPERT: torch.ones(72, 48).bfloat16()}, "differ in shape or type"),
        ({EXPERT.replace(".1.", ".3."): None}, "in the shape [216, 48]"),
        ({QUERIES: "fp8"}, "as F8_E4M3; use a checkpoint"),
        ({QUERIES: "fp8", f"{QUERIES}_scale": torch.ones(5, 5)}, "can't be the scales of"),
        ({QUERIES: "fp8", f"{QUERIES}_scale": torch.ones(2, 2, 2)}, "can't be the scales of"),
        ({QUERIES: "fp8", f"{QUERIES}_scale": torch.ones(0)}, "can't be the scales of"),
        ({QUERIES: "fp8", f"{QUERIES}_scale": torch.ones(1).byte()}, "not supported for scales"),
        ({"a_blocks": torch.ones(2, 16).byte(), "a_scales": torch.ones(2)}, "can't be the scales"),
    ],
)
def test_tensors_that_do_not_fit_together(tmp_path, changes, cause):
    values, _ = random_fp8((48, 48), ())
    tensors = saved("mixtral", tmp_path) | changes
    kept = {k: values if isinstance(v, str) else v for k, v in tensors.items() if v is not None}
    rewrite(tmp_path, kept, FP8 | {"weight_block_size": [0, "many"]})
    assert cause in refusal(tmp_path)


def test_an_expert_that_is_stored_twice_must_be_the_same_twice(tmp_path):
    expert = saved("mixtral", tmp_path)[EXPERT].clone()
    (tmp_path / "model.safetensors").rename(tmp_path / "1.safetensors")
    index = {"weight_map": {QUERIES: "1.safetensors", EXPERT: "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({EXPERT: expert}, tmp_path / "2.safetensors")
    open_checkpoint(str(tmp_path))
    save_file({EXPERT: -expert}, tmp_path / "2.safetensors")
    assert "2.safetensors are one tensor, but differ" in refusal(tmp_path)


@pytest.mark.parametrize("more", [{"format": "pack-quantized"}, {"transform_config": {"a": 1}}])
def test_compressed_tensors_that_are_not_plain_fp8(folder, more):
    edit_config(folder, quantization_config=COMPRESSED | more)
    assert "already quantized, with 'compressed-tensors'" in refusal(folder)

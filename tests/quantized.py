"""Helps to give a small checkpoint the quantized forms that models are published in."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.families import FAMILIES
from tests.gguf_conversion import AS_GGUF_ASSUMES
from tests.gguf_files import WIDE


def quantizable(name):
    """Return changes to a family's usual config, after which the K types fit its matrices."""
    sizes = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 256)
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "global_head_dim": 128}
    sizes |= {"hidden_size_per_layer_input": 64, "query_pre_attn_scalar": 64}
    own = {key: size for key, size in sizes.items() if FAMILIES[name][1].get(key)}
    return AS_GGUF_ASSUMES.get(name, {}) | WIDE | {"head_dim": 64} | own


def rewrite(folder, tensors, quantization=None):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    if quantization:
        config = json.loads((path := folder / "config.json").read_text())
        path.write_text(json.dumps(config | {"quantization_config": quantization}))


def store_experts_in_mxfp4(folder, twin):
    """Give a gpt-oss random experts in MXFP4, and its *twin* the same ones in floats."""
    widened, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = dict(widened)
    for name in [each for each in widened if each.endswith(("gate_up_proj", "down_proj"))]:
        num_experts, inputs, outputs = packed.pop(name).shape
        shape, how = (
            (num_experts, outputs, inputs // 32),
            {"dtype": torch.uint8, "generator": random},
        )
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **how)
        scales = packed[f"{name}_scales"] = torch.randint(119, 123, shape, **how)
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(folder, packed, {"quant_method": "mxfp4"})
    rewrite(twin, widened)

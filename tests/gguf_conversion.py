"""Turns a small checkpoint into the metadata and the tensors that llama.cpp's converter would.

Tensors get their names from the ``gguf`` package's own table, as they do in that converter.
"""

import json
import math
import re

import gguf
import numpy as np
from gguf import TokenType
from safetensors.numpy import load_file

# A GGUF file has no place for what the usual configs of `tests.families` have here.
AS_GGUF_ASSUMES = {
    "qwen2": {"use_sliding_window": False},
    "gemma3": {"query_pre_attn_scalar": 32, "layer_types": None, "num_hidden_layers": 7},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt-oss": {"swiglu_limit": 7.0},
}
_ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
# Each of these settings is the first of its keys that the config has.
_COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# The package's table doesn't have these spellings.
_RESPELLED = {
    r"\.block_sparse_moe\.input_linear": ".mlp.experts.gate_up_proj",
    r"\.block_sparse_moe\.output_linear": ".mlp.experts.down_proj",
    r"\.block_sparse_moe\.experts": ".mlp.experts",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.router\.scale": ".router.proj.scale",
    r"\.router\.per_expert_scale": ".experts.down_proj.scale",
    r"\.dt_bias": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
}


def convert(folder):
    """Return the metadata and the tensors for a checkpoint in float32 with SmolLM2's tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    settings, tensors = _convert_rope(config, head_dim)
    for key, names in _COPIED.items():
        settings[key] = next((config[name] for name in names.split() if name in config), None)
    settings["attention.rope_pattern"] = [*map(bool, config.get("no_rope_layers", []))] or None
    for name, values in _name_tensors(folder, architecture, config["num_hidden_layers"]):
        if architecture in _INTERLEAVED and re.search(r"attn_[qk]\.", name):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
        if architecture in ("gemma3", "qwen35", "qwen35moe") and re.search("(?<!ssm_)norm", name):
            values = values + 1
        tensors[name] = values
    if architecture.startswith("qwen35"):
        _convert_hybrid(config, settings, tensors)
    if architecture == "gemma4":
        _convert_gemma4(config, settings, tensors)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= convert_tokenizer(folder, config["vocab_size"])
    return {"general.architecture": architecture, **metadata}, tensors


def _name_tensors(folder, architecture, num_layers):
    """Yield the tensors with the experts stacked. Only Gemma 4's gates stay joined."""
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names, groups = gguf.get_tensor_name_map(kinds[architecture], num_layers), {}
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, replacement in _RESPELLED.items():
            name = re.sub(pattern, replacement, name)
        number = re.search(r"(?<=experts)\.(\d+)", name)
        name = re.sub(r"(?<=experts)\.\d+", "", name)
        groups.setdefault(name, {})[number and int(number[1])] = values
    for name, group in groups.items():
        values = group[None] if None in group else np.stack([group[n] for n in sorted(group)])
        if architecture == "gpt-oss" and values.ndim == 3:
            values = values.swapaxes(1, 2)
        parts = {name: values}
        if "experts.gate_up" in name and architecture != "gemma4":
            by_turns = values[:, ::2], values[:, 1::2]
            halves = by_turns if architecture == "gpt-oss" else np.split(values, 2, axis=1)
            own_names = (name.replace("gate_up", each) for each in ("gate", "up"))
            parts = dict(zip(own_names, halves, strict=True))
        for own, part in parts.items():
            stored = names.get_name(own, try_suffixes=(".weight", ".bias", ".scale"))
            assert stored, own
            yield stored, np.ascontiguousarray(part)


def order_value_heads(config):
    """Return the converter's order of a hybrid's value heads, and that of their dimensions.

    The value heads that share a key head stop being neighbours.
    """
    num_heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    order = np.arange(num_heads).reshape(config["linear_num_key_heads"], -1).T.ravel()
    return order, (order[:, None] * value_dim + np.arange(value_dim)).ravel()


def _convert_hybrid(config, settings, tensors):
    order, of_values = order_value_heads(config)
    for name, values in tensors.items():
        match name.split(".")[2:3]:
            case ["attn_qkv" | "attn_gate" | "ssm_conv1d"]:
                first = len(values) - len(of_values)
                tensors[name] = values[np.r_[:first, first + of_values]].squeeze()
            case ["ssm_alpha" | "ssm_beta" | "ssm_dt"]:
                tensors[name] = values[order]
            case ["ssm_a"]:
                tensors[name] = -np.exp(values[order])
            case ["ssm_out"]:
                tensors[name] = np.ascontiguousarray(values[:, of_values])
            case ["ffn_gate_inp_shexp"]:
                tensors[name] = values[0]
    settings["ssm.inner_size"] = len(of_values)
    settings["attention.recurrent_layers"] = ["linear" in it for it in config["layer_types"]]
    settings["rope.dimension_sections"] = [11, 11, 10, 0]


def _convert_gemma4(config, settings, tensors):
    is_local = ["sliding" in kind for kind in config["layer_types"]]
    listed = {int(key): values for key, values in config["per_layer_config"].items()}
    layers = [config | listed.get(number, {}) for number in range(len(is_local))]
    size = layers[-1]["head_dim"]
    settings |= {
        "attention.sliding_window_pattern": is_local,
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "feed_forward_length": [len(tensors[f"blk.{n}.ffn_up.weight"]) for n in range(len(layers))],
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        settings |= {key: size, f"{key}_swa": config["head_dim"]}
    share = config["rope_parameters"]["full_attention"]["partial_rotary_factor"]
    tensors["rope_freqs.weight"] = np.float32(np.where(np.r_[0:size:2] < share * size, 1, 1e30))


def _convert_rope(config, head_dim):
    nested = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = {"rope_theta": 10_000, **config, **nested.get("full_attention", nested)}
    size, original = head_dim, rope.get("original_max_position_embeddings")
    size = int(size * rope.get("partial_rotary_factor", 1))
    settings, tensors = {"dimension_count": size, "freq_base": float(rope["rope_theta"])}, {}
    if "sliding_attention" in nested:
        settings["freq_base_swa"] = nested["sliding_attention"]["rope_theta"]
    if (kind := rope.get("rope_type")) in ("linear", "yarn"):
        settings |= {"scaling.type": kind, "scaling.factor": rope["factor"]}
        settings["scaling.yarn_truncate"] = rope.get("truncate")
        settings["scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    if kind == "llama3":
        turns = original / math.tau / rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / rope["factor"]))
    else:
        settings["scaling.original_context_length"] = original
    if kind == "longrope":
        stretch = rope["max_position_embeddings"] / original
        settings["scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
        for each in "long", "short":
            tensors[f"rope_factors_{each}.weight"] = np.float32(rope[f"{each}_factor"])
    settings = {f"rope.{key}": value for key, value in settings.items()}
    return settings | {"attention.temperature_scale": rope.get("llama_4_scaling_beta")}, tensors


def convert_tokenizer(folder, size):
    """Return the metadata for SmolLM2's tokenizer, cut or padded to *size* tokens."""
    file = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids = {text: index for text, index in file["model"]["vocab"].items() if index < size}
    controls = {token["content"] for token in file["added_tokens"]}
    texts = sorted(ids, key=ids.get)
    kinds = [TokenType.CONTROL if text in controls else TokenType.NORMAL for text in texts]
    pairs = (
        merge.split() if isinstance(merge, str) else merge for merge in file["model"]["merges"]
    )
    values = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": texts + [f"[PAD{index}]" for index in range(len(texts), size)],
        "token_type": [*map(int, kinds + [TokenType.UNUSED] * (size - len(texts)))],
        "merges": [f"{a} {b}" for a, b in pairs if {a, b, a + b} <= ids.keys()],
        "bos_token_id": ids[config["bos_token"]],
        "eos_token_id": ids[config["eos_token"]],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": config["chat_template"]}

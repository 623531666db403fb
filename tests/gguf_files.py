"""Small GGUF files, written with the ``gguf`` package as llama.cpp's converter writes them."""

import json
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from safetensors.numpy import load_file

from tests.checkpoints import make_tiny_checkpoint

# A row of the K types is a multiple of 256 values.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
# For each type that the package can't quantize, where a chunk has its scale as a float16, and then
# the scale of its minimums if it has those. Any value of its other bytes is valid.
SCALE_OFFSETS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
}
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def make_tiny_gguf(path, types="F32", **changes) -> Path:
    """Write a random Llama with SmolLM2's tokenizer. *changes* replace entries of its config."""
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(path, *convert(make_tiny_checkpoint(folder, **WIDE | changes)), types)


def write_gguf(path, metadata, tensors, types="F32", tensors_per_shard=0) -> Path:
    """Write a file, or several shards, and return the path of the first.

    Args:
        types: The name of the type for all matrices, or a function from a matrix's name to one.
    """
    metadata = dict(metadata)
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for seed, (name, values) in enumerate(tensors.items()):
        kind = "F32" if values.ndim == 1 else types(name) if callable(types) else types
        writer.add_tensor(name, quantize(values, kind, seed), raw_dtype=GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def quantize(values, kind, seed=0):
    """Return a matrix in a type, or else random chunks of that type that have the same spread."""
    if kind in SCALE_OFFSETS:
        return random_chunks(kind, values.shape, values.std(), seed)
    return gguf.quantize(values, GGMLQuantizationType[kind])


def random_chunks(kind, shape, spread, seed=0):
    """Return ``[rows, bytes]`` for a matrix with a mean near 0 and about this spread."""
    random, qtype = np.random.default_rng(seed), GGMLQuantizationType[kind]
    chunk_values, chunk_bytes = gguf.GGML_QUANT_SIZES[qtype]
    data = random.integers(
        256, size=(math.prod(shape) // chunk_values, chunk_bytes), dtype=np.uint8
    )

    def with_scales(*scales):
        for offset, scale in zip(SCALE_OFFSETS[kind], scales, strict=False):
            data[:, offset : offset + 2].view("<f2")[:, 0] = scale
        return data

    def widened(*scales):
        return gguf.dequantize(with_scales(*scales).reshape(1, -1), qtype).reshape(len(data), -1)

    of_minimums = 0
    if len(SCALE_OFFSETS[kind]) == 2:
        of_minimums = widened(1, 0).mean(axis=1) / np.maximum(-widened(0, 1).mean(axis=1), 1)
    scale = spread / widened(1, of_minimums).std() * random.uniform(0.5, 1.5, len(data))
    return with_scales(scale, scale * of_minimums).reshape(shape[0], -1)


def convert(folder):
    """Return the metadata and the tensors for a checkpoint in float32 with SmolLM2's tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    settings, tensors = _convert_rope(config, head_dim)
    settings |= {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.value_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "attention.rope_pattern": [bool(it) for it in config.get("no_rope_layers", [])] or None,
    }
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], config["num_hidden_layers"])
    for name, values in load_file(folder / "model.safetensors").items():
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
        if architecture == "gemma3" and "norm" in name:
            values = values + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= convert_tokenizer(folder, config["vocab_size"])
    return {"general.architecture": architecture, **metadata}, tensors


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
    return {f"rope.{key}": value for key, value in settings.items()}, tensors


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

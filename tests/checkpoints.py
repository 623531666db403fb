"""Small random checkpoints, made without PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._spec.families import describe

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"  # A real model that has no family.

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tiny_checkpoint(folder, **changes) -> Path:
    """Write a random Llama with SmolLM2's tokenizer. *changes* replace entries of its config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = TINY_CONFIG | changes
    (folder / "config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in describe(config).tensor_shapes():
        values = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        tensors[name] = values + 1 if "norm" in name else values
    save_file(tensors, folder / "model.safetensors")
    real = open_checkpoint(REAL_MODEL).folder
    for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        shutil.copyfile(real / name, folder / name)
    return folder

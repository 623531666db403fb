"""A small random checkpoint of each family, made and saved by ``transformers``."""

import shutil

import torch
import transformers

from tests.checkpoints import REAL_MODEL
from triolet.model._sources._checkpoint import open_checkpoint

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}

# Each name's model type, and what its config has beyond the shape.
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": {"rope_type": "yarn", **STRETCHED}}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"sliding_window": 33, "num_key_value_heads": 4}),
    "phi4": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


def randomized(model):
    """Norms and biases start as ones and zeros, which would hide a mistake in them."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        values = weight + 0.3 * noise if weight.ndim == 1 else noise / weight.shape[1] ** 0.5
        weight.data = values.bfloat16().float()  # So that every back end gets the same weights.
    return model.eval()


def save_family(name, folder, **changes):
    """Write the checkpoint, with SmolLM2's tokenizer, and return the reference model."""
    model_type, extra = FAMILIES[name]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | extra | changes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_checkpoint(REAL_MODEL).folder / file, folder / file)
    return model

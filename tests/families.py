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
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 40,
}
HYBRID_EXPERTS = HYBRID | {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 36,
}
GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}
QWEN_EXPERTS = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 28,
}
GPT_OSS = {
    "head_dim": 16,
    "sliding_window": 9,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_parameters": {"rope_type": "yarn", "truncate": False, **STRETCHED},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "head_dim": 12,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
    **STRETCHED,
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
    "granite": ("granite", GRANITE),
    "granite-moe": ("granitemoe", GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 50}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_EXPERTS),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-moe": ("gemma4_text", GEMMA4_EXPERTS),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}),
}


def randomized(model):
    """Norms and biases start as ones and zeros, which would hide a mistake in them."""
    generator = torch.Generator().manual_seed(0)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    for name, weight in *model.named_parameters(), *scalars:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # Some heads remember for a few tokens, and some for hundreds.
            values = 2 * noise - 3
        elif weight.ndim == 1:
            values = weight + 0.3 * noise
        else:
            values = noise / weight.shape[-1] ** 0.5
        weight.data = values.bfloat16().float()  # So that every back end gets the same weights.
    return model.eval()


def save_family(name, folder, **changes):
    """Write the checkpoint, with SmolLM2's tokenizer, and return the reference model."""
    model_type, extra = FAMILIES[name]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | extra | changes)
    torch.manual_seed(0)  # A few small weights start at random.
    model = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_checkpoint(REAL_MODEL).folder / file, folder / file)
    return model

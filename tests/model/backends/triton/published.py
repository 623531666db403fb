"""The shapes of published models, as changes to the small configs of `tests.families`.

Each has as many layers as it takes to show every kind that the model has, and a small vocabulary.
"""

SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"


def sizes(*values):
    return dict(zip(SIZES, values, strict=True))


QWEN3_5_35B = sizes(2048, 512, 16, 2, 256) | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
GPT_OSS_20B = sizes(2880, 2880, 64, 8, 64) | {
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
}
GEMMA4_26B = sizes(2816, 2112, 16, 8, 256) | {
    "sliding_window": 1024,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
GEMMA4_E2B = sizes(1536, 6144, 8, 1, 256) | {
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
}

# Each name's family, and its changes.
PUBLISHED = {
    "llama3.2-1b": ("llama3", sizes(2048, 8192, 32, 8, 64)),
    "gemma3-4b": ("gemma3", sizes(2560, 10240, 8, 4, 256) | {"sliding_window": 1024}),
    "phi3-mini": ("phi3", sizes(3072, 8192, 32, 32, 96)),
    "qwen2.5-7b": ("qwen2", sizes(3584, 18944, 28, 4, 128)),
    "ministral3-3b": ("ministral3", sizes(3072, 9216, 32, 8, 128)),
    "qwen3.5-35b-a3b": ("qwen3.5-moe", QWEN3_5_35B),
    "gpt-oss-20b": ("gpt-oss", GPT_OSS_20B),
    "gemma4-26b-a4b": ("gemma4-moe", GEMMA4_26B),
    "gemma4-e2b": ("gemma4", GEMMA4_E2B),
}

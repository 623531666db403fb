"""A small random checkpoint of any model type in ``transformers``, and a hard test of its logits.

Windows, chunks and RoPE's thresholds are made much shorter than the texts.
"""

import copy
import itertools

import numpy as np
import torch
import transformers

from tests.families import randomized
from tests.model.steps import loaded, random_tokens, span, step
from triolet.model._sources._checkpoint import open_checkpoint

CONTEXT = 320
THRESHOLD = 64  # Where a RoPE that is stretched has its original end.

# Each setting that a config has among these names gets this value.
_NAMES_BY_VALUE = {
    0: "pad_token_id",
    1: "bos_token_id cls_token_id start_token_id decoder_start_token_id first_k_dense_replace "
    "n_group topk_group n_shared_experts n_input_layers n_output_layers",
    1.5: "attn_logit_softcapping final_logit_softcapping",
    2: "eos_token_id sep_token_id num_key_value_heads num_kv_heads swa_num_key_value_heads "
    "num_experts_per_tok top_k_experts moe_topk moe_k max_window_layers num_kv_shared_layers "
    "zero_expert_num num_layers_per_stack n_recurrent_layers",
    3: "moe_layer_end_index",
    4: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads swa_num_attention_heads",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "rotary_dim qk_rope_head_dim hidden_size_per_layer_input laurel_rank",
    12: "qk_nope_head_dim",
    16: "head_dim swa_head_dim kv_channels kv_lora_rank",
    21: "sliding_window sliding_window_size attention_window_size attention_chunk_size "
    "keep_window_size window_size",
    24: "v_head_dim q_lora_rank moe_intermediate_size expert_ffn_hidden_size",
    32: "global_head_dim",
    40: "local_attention floor_scale shared_expert_intermediate_size shared_intermediate_size",
    THRESHOLD: "original_max_position_embeddings",
    80: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim dff first_dense_intermediate_size mlp_only_intermediate_size",
    300: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SETTINGS = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SETTINGS |= dict.fromkeys(
    ["hidden_size", "d_model", "n_embd", "hidden_size_global", "word_embed_proj_dim"], 64
)
_SETTINGS |= {"is_decoder": True, "use_sliding_window": True, "is_encoder_decoder": False}


def long_rope(num_pairs, **more):
    factors = {"short_factor": [1.1] * num_pairs, "long_factor": [3.0] * num_pairs}
    stretch = {"factor": CONTEXT / THRESHOLD, "original_max_position_embeddings": THRESHOLD}
    parameters = {"rope_type": "longrope", "rope_theta": 1000.0, **factors, **stretch, **more}
    return {"rope_parameters": parameters}


_ROPE = {"rope_type": "default", "rope_theta": 1000.0}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}

# What a model type needs beyond those settings, to be built at all or to turn a feature on.
_CHANGES = {
    "blt": {"encoder_hash_byte_group_vocab": 50, "patch_in_forward": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1000.0, "kv_n_heads": 2, "clip_qkv": 1.5}},
    "dory": {"layer_types": ["sliding_attention", "full_attention"] * 2, "initializer_range": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "minicpm3": long_rope(4),
    "phi3": long_rope(8),
    "phimoe": long_rope(8, short_mscale=1.1, long_mscale=1.4),
    "hunyuan_v1_dense": {"rope_parameters": _ROPE | {"rope_type": "dynamic", "factor": 2.0}},
}


def tiny_config(model_type, **changes):
    usual = transformers.AutoConfig.for_model(model_type)
    settings = _shrink(usual)
    text = settings.get("text_config", settings)
    text |= copy.deepcopy(_CHANGES.get(model_type, {}) | changes)
    return transformers.AutoConfig.for_model(model_type, **settings)


def _shrink(config):
    """Return only what must change, so that the config works out the rest by itself."""
    values = config.to_dict()
    settings = {name: value for name, value in _SETTINGS.items() if name in values}
    if "kv_lora_rank" in values:  # Latent attention has no groups, and derives its head's size.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    if len(kinds := dict.fromkeys(values.get("layer_types") or ())) > 1:
        settings["layer_types"] = list(itertools.islice(itertools.cycle(kinds), 4))
    if "original_max_position_embeddings" in (rope := values.get("rope_parameters") or {}):
        stretch = {"factor": CONTEXT / THRESHOLD, "original_max_position_embeddings": THRESHOLD}
        settings["rope_parameters"] = rope | stretch
    for name in config.sub_configs:
        if part := getattr(config, name):
            settings[name] = _shrink(part)
    return settings


def save_model(config, folder):
    """Write the checkpoint, without a tokenizer, and return the reference model."""
    torch.manual_seed(0)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    randomized(model).save_pretrained(folder)
    if model.config.model_type != config.model_type:  # It kept only the config of its text part.
        config.save_pretrained(folder)
    # Loading may change a weight, as by zeroing the padding token's embedding.
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.inference_mode()
def plain_logits(reference, tokens):
    return reference(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def hard_texts():
    """One is longer than a page of attention, one is short, and one forks from the first."""
    long = random_tokens(300, seed=1)
    return long, random_tokens(90, seed=2), long[:272] + random_tokens(20, seed=3)


def worst_error(folder, expected):
    """Return the largest error in the logits of `hard_texts`, as a share of their row's spread.

    The first two are computed together, in chunks and then token by token, in scattered blocks.
    The third takes its beginning from the first one's blocks.
    """
    texts, free = hard_texts(), np.random.default_rng(0).permutation(27).tolist()
    blocks = free[:19], free[19:25], free[:17] + free[25:]
    cuts = [*range(0, 297, 43), 297, 298, 299, 300], [*range(0, 89, 11), 89, 90]
    chunks = [[(text, *each) for each in itertools.pairwise(it)] for text, it in enumerate(cuts)]
    plan = [*zip(*chunks, strict=True), [(2, 272, 292), (1, 80, 90)]]
    errors = []
    checkpoint = open_checkpoint(str(folder), CONTEXT, backend="transformers")
    with loaded(checkpoint, len(free), backend="transformers", device="cpu") as model:
        for parts in plan:
            spans = [span(texts[i][:end], at, blocks[i], draws=end - at) for i, at, end in parts]
            wanted = np.concatenate([expected[i][at:end] for i, at, end in parts])
            errors += list(np.abs(model.logits(step(*spans)) - wanted).max(-1) / wanted.std(-1))
    return float(np.max(errors))

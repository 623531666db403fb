"""Write a checkpoint of Qwen3.5-0.8B's published shape, with random weights, to race servers on.

python -m benchmarks.random_hybrid LLAMA_CPP_SOURCE FOLDER

llama.cpp's convert_hf_to_gguf.py and llama-quantize then make GGUF files of the folder.
llama.cpp's source has Qwen3.5's chat template, but only Qwen2's vocabulary, which is smaller. So
made-up words fill the rest of the ids, and the head has as many rows as the real one.
"""

import argparse
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from triolet.model._sources.gguf._header import read_header
from triolet.model._text.gguf._tokenizer import build_tokenizer

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]


def make_tokenizer(models: Path) -> tokenizers.Tokenizer:
    original, _ = build_tokenizer(read_header(models / "ggml-vocab-qwen2.gguf").metadata)
    file = json.loads(original.to_str())
    added = {token["content"] for token in file["added_tokens"]}
    ids = {text: index for text, index in file["model"]["vocab"].items() if text not in added}
    num_words = SHAPE["vocab_size"] - len(CONTROLS) - len(MARKERS)
    ids |= {f"Ġword{index}": index for index in range(len(ids), num_words)}
    file |= {"model": file["model"] | {"vocab": ids}, "added_tokens": [], "post_processor": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


def make_tensors(config, tokenizer: tokenizers.Tokenizer) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, dtype=torch.bfloat16)
        if name.endswith("A_log"):
            tensors[name] = noise - 3
        elif weight.ndim == 1:  # All the other norms are stored as offsets from 1.
            tensors[name] = 0.1 * noise + name.endswith("linear_attn.norm.weight")
        else:
            tensors[name] = noise.div_(weight.shape[-1] ** 0.5)
    # Servers hold back a marker or a part of a character, so those get small logits.
    texts = tokenizer.decode_batch([[index] for index in range(config.vocab_size)])
    is_odd = [not text or "\ufffd" in text or "<" in text for text in texts]
    tensors["model.embed_tokens.weight"][torch.tensor(is_odd)] /= 4
    return tensors


def make_next_token_layer(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a layer for guessing a further token, which the converter insists on.

    It is published with the model, and has the shapes of a layer with attention.
    """
    layer = next(name for name in tensors if ".self_attn." in name).partition("self_attn.")[0]
    more = {
        f"mtp.layers.0.{name.removeprefix(layer)}": values.clone()
        for name, values in tensors.items()
        if name.startswith(layer)
    }
    norm = more["mtp.layers.0.input_layernorm.weight"]
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        more[f"mtp.{name}.weight"] = norm.clone()
    return more | {"mtp.fc.weight": torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="LLAMA_CPP_SOURCE")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    tokenizer = make_tokenizer(args.source / "models")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=(args.source / "models/templates/Qwen3.5-4B.jinja").read_text(),
    ).save_pretrained(args.folder)
    config = transformers.Qwen3_5TextConfig(**SHAPE, architectures=["Qwen3_5ForCausalLM"])
    config.save_pretrained(args.folder)
    tensors = make_tensors(config, tokenizer)
    save_file(tensors | make_next_token_layer(tensors), args.folder / "model.safetensors")


if __name__ == "__main__":
    main()

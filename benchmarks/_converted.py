"""Takes a small random checkpoint of a family through llama.cpp's converter and quantizer."""

import json
import shutil
import subprocess
from pathlib import Path

import tokenizers
import transformers
from safetensors.torch import load_file

from benchmarks.random_hybrid import make_next_token_layer
from tests.families import FAMILIES, save_family
from tests.quantized import quantizable, rewrite, store_experts_in_mxfp4
from triolet.model._sources.gguf._header import read_header
from triolet.model._text.gguf._tokenizer import build_tokenizer

SMOLLM_TOKENS = 49_152  # The converter knows a byte-level tokenizer only if it is whole.
GEMMA_TOKENS = 4096
LONGROPE = {"short_factor": [1 + i / 8 for i in range(16)], "long_factor": [4.0] * 16}
# The converter writes no window for a Mistral, and the wider heads need more factors.
CHANGES = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "phi4": {
        "rope_parameters": FAMILIES["phi4"][1]["rope_parameters"] | LONGROPE,
        "original_max_position_embeddings": 256,
    },
}


def convert_family(
    name: str, folder: Path, source: Path, quantizer: Path, python: str
) -> list[Path]:
    """Write the checkpoint into *folder*, and return a file in BF16 and one in Q4_K_M beside it."""
    changes = quantizable(name) | CHANGES.get(name, {})
    if name.startswith("gemma4"):
        sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), GEMMA_TOKENS)
        save_family(name, folder, **changes | sizes, eos_token_id=1, bos_token_id=2)
        save_gemma_tokenizer(source / "models/ggml-vocab-gemma-4.gguf", folder)
    else:
        save_family(name, folder, **changes, vocab_size=SMOLLM_TOKENS)
    published = shutil.copytree(folder, folder.with_name("as-published"))
    keep_tokenizer(name, published)
    if name == "gpt-oss":
        store_experts_in_mxfp4(published, folder)
    if name.startswith("qwen3.5"):
        tensors = load_file(folder / "model.safetensors")
        rewrite(published, tensors | make_next_token_layer(tensors))
    floats, quantized = (folder.with_name(f"{name}-{kind}.gguf") for kind in ("BF16", "Q4_K_M"))
    converter = source / "convert_hf_to_gguf.py"
    run(python, converter, published, "--outtype", "bf16", "--outfile", floats)
    run(quantizer, "--allow-requantize", floats, quantized, "Q4_K_M")
    return [floats, quantized]


def keep_tokenizer(name: str, folder: Path) -> None:
    """Stop ``transformers`` from giving SmolLM2's tokenizer the family's own pre-tokenizer.

    It goes by the tokenizer's class and the model's type. The converter itself needs neither,
    except that it knows a byte-level Phi by that class.
    """

    def edit(path: Path, **changes: str) -> None:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    if not name.startswith("phi"):
        edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    if relative := {"qwen2": "qwen3", "qwen3.5-moe": "qwen3_5_text"}.get(name):
        edit(folder / "config.json", model_type=relative)


def save_gemma_tokenizer(vocabulary: Path, folder: Path) -> None:
    """Save the start of the real vocabulary, which has its control tokens and all the bytes."""
    file = json.loads(build_tokenizer(read_header(vocabulary).metadata)[0].to_str())
    model = file["model"]
    ids = model["vocab"] = {text: i for text, i in model["vocab"].items() if i < GEMMA_TOKENS}
    model["merges"] = [(a, b) for a, b in model["merges"] if a in ids and b in ids and a + b in ids]
    file["added_tokens"] = [token for token in file["added_tokens"] if token["id"] < GEMMA_TOKENS]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(file)),
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=[each["content"] for each in file["added_tokens"] if each["special"]],
        chat_template=(vocabulary.parent / "templates/google-gemma-4-31B-it.jinja").read_text(),
    ).save_pretrained(folder)


def run(*command: Path | str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")

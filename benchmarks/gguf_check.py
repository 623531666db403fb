"""Check GGUF files from llama.cpp's converter against the checkpoints that they were made from.

python -m benchmarks.gguf_check [--model CHECKPOINT FILE ...] [--vocabularies FOLDER]
    [--families SOURCE QUANTIZER [--only NAME ...]]

A file must give its checkpoint's tokens, for plain text and for a chat. If it holds floats, it must
also give the logits of ``transformers``. A quantized file can't, so each of its tensors must be
near the checkpoint's, and the cpu back end must agree with the same file in float32.

FOLDER is the ``models`` folder of llama.cpp's source, which has vocabularies with expected ids.
With --families, a small random checkpoint of each family goes through the converter in that SOURCE
and through QUANTIZER, which is llama-quantize, and both files are checked.
"""

import argparse
import sys
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.linalg import norm
from tokenizers.normalizers import NFC

from benchmarks._converted import convert_family
from benchmarks._harness import Verdicts
from tests.families import FAMILIES
from tests.gguf_conversion import order_value_heads
from tests.model.steps import all_logits
from triolet._errors import StartupError
from triolet._protocol import BLOCK_TOKENS, Chat
from triolet.model._load import Compute, load_model
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint
from triolet.model._sources._source import pieces
from triolet.model._sources.gguf._header import read_header
from triolet.model._spec._layers import DeltaNet
from triolet.model._text._loading import load_text
from triolet.model._text.gguf._tokenizer import build_tokenizer

TEXTS = [
    *topics.values(),
    "  Zoe\u0308's café: 1234567 × ½ isn't ٣٤.\r\n\r\n\tWE'LL see 你好, мир 🙂🇫🇷  ",  # noqa: RUF001
    "camelCaseName = {'a/b': [0.5e-3]}\n" + " " * 70 + "\N{LOWER ONE EIGHTH BLOCK}" * 3,
]
LENGTH = 192  # Tokens whose logits are compared.
FLOAT32, CPU = Compute(backend="torch", device="cpu", dtype="float32"), Compute(backend="cpu")
# Each error is a root mean square, as a share of that of the expected values.
FLOAT_ERROR = 1e-3
TENSOR_ERROR = 0.5  # Q2_K is off by about 0.3, and rows in the wrong order by 1.4.
CPU_ERROR = 0.1

Finding = tuple[bool, str]


def check_model(original: Checkpoint, converted: Checkpoint, logits: bool) -> Iterator[Finding]:
    (theirs, _), (ours, _) = load_text(original, None), load_text(converted, None)
    controls = [ours.spell(token).decode() for token in sorted(ours.end_tokens)]
    texts = [*TEXTS, *(f"a {control} b{control}\nc" for control in controls)]
    chats = [Chat(messages=[{"role": "user", "content": text}]) for text in texts[-5:]]
    prompts = [*texts, *chats]
    wrong = sum(ours.encode(each, 10**6) != theirs.encode(each, 10**6) for each in prompts)
    yield not wrong, f"{len(prompts) - wrong} of {len(prompts)} prompts have the same tokens"
    size = converted.architecture.vocab_size
    wrong = sum(ours.spell(token) != theirs.spell(token) for token in range(size))
    yield not wrong, f"{size - wrong} of {size} tokens have the same text"
    yield ours.end_tokens >= theirs.end_tokens, f"a reply ends at {' '.join(controls)}"

    source = converted.source
    kinds = {source.format_of(name) for name in source.shapes}
    worst = max(tensor_error(original, converted, name) for name in source.shapes)
    names = ", ".join(sorted({kind.name for kind in kinds}))
    yield worst < TENSOR_ERROR, f"the worst tensor is off by {worst:.2g} ({names})"
    if not logits:
        return
    tokens = ours.encode(topics["types"], 10**6)[:LENGTH]
    widened = our_logits(converted, FLOAT32, tokens)
    error = relative_error(widened, their_logits(original, tokens))
    # gpt-oss is quantized as it is published, and the converter changes none of its values.
    is_rounded = worst > FLOAT_ERROR and any(kind.chunk_values > 1 for kind in kinds)
    yield is_rounded or error < FLOAT_ERROR, f"logits in float32 are off by {error:.2g}"
    # Where two experts are nearly tied, rounding may swap them, so the median position counts.
    error = np.median([*map(relative_error, our_logits(converted, CPU, tokens), widened)])
    yield error < CPU_ERROR, f"the cpu back end differs from those by {error:.2g}"


def tensor_error(original: Checkpoint, converted: Checkpoint, name: str) -> float:
    """Compare the first half a million values, which span several heads."""
    _, stop = next(pieces(converted.source.shapes[name]))
    for net in converted.architecture.sublayers_of(DeltaNet):
        if name.startswith(net.log_rates.name.removesuffix("A_log")) and "norm" not in name:
            expected = in_converters_order(original.source.read(name), name, converted)
            return relative_error(converted.source.read(name), expected)
    return relative_error(*(each.source.read(name, 0, 4 * stop) for each in (converted, original)))


def in_converters_order(values: np.ndarray, name: str, converted: Checkpoint) -> np.ndarray:
    """Reorder a recurrent layer's tensor, since that is the one change that loading leaves."""
    heads, dimensions = order_value_heads(converted.config)
    if "out_proj" in name:
        return values[:, dimensions]
    order = heads if len(values) == len(heads) else dimensions
    first = len(values) - len(order)  # The queries and keys come first, and stay as they are.
    return values[np.r_[:first, first + order]]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(norm(actual - expected) / norm(expected))


def our_logits(checkpoint: Checkpoint, compute: Compute, tokens: array) -> np.ndarray:
    with closing(load_model(checkpoint, compute, lambda: None)) as model:
        model.allocate(LENGTH // BLOCK_TOKENS + model.blocks_per_state)
        return all_logits(model, tokens)


def their_logits(checkpoint: Checkpoint, tokens: array) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


def check_vocabulary(path: Path) -> Finding:
    """Beside the file, one file has texts between separators, and one a line of ids for each."""
    try:
        inner, _ = build_tokenizer(read_header(path).metadata)
    except StartupError as error:
        return True, f"refused, since it{str(error).removeprefix(str(path)).partition(';')[0]}"
    if isinstance(inner.normalizer, NFC):  # The expected ids are for the texts as they stand.
        inner.normalizer = None
    listing, separator = Path(f"{path}.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    texts = listing.removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    right = sum(
        inner.encode(text, add_special_tokens=False).ids == [*map(int, line.split())]
        for text, line in zip(texts, lines, strict=True)
    )
    return right == len(texts), f"{right} of {len(texts)} texts have the expected ids"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", nargs=2, action="append", default=[], metavar=("CHECKPOINT", "FILE")
    )
    parser.add_argument("--vocabularies", type=Path, metavar="FOLDER")
    parser.add_argument("--families", nargs=2, type=Path, metavar=("SOURCE", "QUANTIZER"))
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="NAME")
    parser.add_argument(
        "--python", default=sys.executable, help="a Python that has the converter's requirements"
    )
    parser.add_argument(
        "--no-logits", action="store_true", help="for a model that doesn't fit in float32"
    )
    args = parser.parse_args()
    listings = sorted(args.vocabularies.glob("*.gguf.inp")) if args.vocabularies else []
    if not (args.model or listings or args.families):
        parser.error("there is nothing to check")
    with Verdicts() as check:

        def check_file(folder: Path | str, file: Path | str) -> None:
            checkpoints = open_checkpoint(str(folder)), open_checkpoint(str(file))
            for held, figures in check_model(*checkpoints, logits=not args.no_logits):
                check(held, f"{Path(file).name}: {figures}")

        for pair in args.model:
            check_file(*pair)
        for name in args.only if args.families else ():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, name)
                for file in convert_family(name, folder, *args.families, args.python):
                    check_file(folder, file)
        for texts in listings:
            held, figures = check_vocabulary(texts.with_suffix(""))
            check(held, f"{texts.stem}: {figures}")


if __name__ == "__main__":
    main()

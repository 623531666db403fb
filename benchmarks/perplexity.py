"""Compare the back ends' perplexity on a text, by default Python's own reference manual.

python -m benchmarks.perplexity [MODEL ...] [--text FILE] [--windows 8]
"""

import argparse
import math
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import attrs
import numpy as np
import torch
import transformers

from triolet._protocol import Step
from triolet.model._backends._backend import first_span
from triolet.model._load import Compute, LoadedModel, load_model
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint
from triolet.model._text._loading import load_text

WINDOW = 512
MANUAL = " ".join("\n".join(topics.values()).split())


def cut_windows(checkpoint: Checkpoint, text: str, count: int) -> list[list[int]]:
    """Up to *count* passages, from places spread evenly over the text."""
    tokenizer, _ = load_text(checkpoint, None)
    ids = list(tokenizer.encode(text, limit=len(text.encode()) + 2))
    starts = range(0, len(ids) - 1, max(WINDOW, len(ids) // count))
    return [ids[start : start + WINDOW] for start in starts[:count]]


def logits_in_steps(model: LoadedModel, ids: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the logits after each of the tokens, a step at a time, with its first position."""
    whole, num_blocks = first_span(array("i", ids), model.blocks_per_state)
    model.allocate(num_blocks)
    for start in range(0, len(ids), model.max_step_draws):
        tokens = whole.tokens[: start + model.max_step_draws]
        span = attrs.evolve(whole, tokens=tokens, start=start, num_draws=len(tokens) - start)
        yield start, model.logits(Step((span,), bytearray(1)))


def perplexity(model: LoadedModel, windows: list[list[int]]) -> float:
    losses = []
    for ids in windows:
        for start, logits in logits_in_steps(model, ids[:-1]):
            logits -= logits.max(axis=1, keepdims=True)
            actual = logits[np.arange(len(logits)), ids[start + 1 :][: len(logits)]]
            losses += (np.log(np.exp(logits).sum(axis=1)) - actual).tolist()
    return math.exp(np.mean(losses))


@torch.inference_mode()
def perplexity_in_transformers(folder: Path, windows: list[list[int]]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = [
        torch.nn.functional.cross_entropy(
            model(ids[None, :-1]).logits[0], ids[1:], reduction="none"
        )
        for ids in map(torch.tensor, windows)
    ]
    return math.exp(torch.cat(losses).mean())


def compare(name: str, text: str, num_windows: int) -> None:
    checkpoint = open_checkpoint(name)
    windows, reference = cut_windows(checkpoint, text, num_windows), None
    computes = [Compute(backend="torch", dtype="float32"), Compute(backend="cpu")]
    print(name)
    if checkpoint.gguf_metadata is None:
        computes.append(Compute(backend="cpu", quantize="int8"))
        reference = perplexity_in_transformers(checkpoint.folder, windows)
        print(f"  {'transformers, float32':50} {reference:8.3f}", flush=True)
    for compute in computes:
        model = load_model(checkpoint, compute, lambda: None)
        value = perplexity(model, windows)
        model.close()
        reference = reference or value
        print(f"  {model.description:50} {value:8.3f} {value / reference - 1:+8.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    args = parser.parse_args()
    for name in args.models:
        compare(name, args.text.read_text() if args.text else MANUAL, args.windows)


if __name__ == "__main__":
    main()

"""Shorthands for loading a model and giving it steps."""

from array import array
from contextlib import contextmanager

import attrs
import numpy as np

from triolet._protocol import BLOCK_TOKENS, Sampling, Span, StateBlocks, Step
from triolet.model._load import Compute, load_model
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint

GREEDY = Sampling(temperature=0)

# No size divides by a tile's, and every optional part is there.
ODD_CONFIG = {
    "vocab_size": 333,
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}


@contextmanager
def loaded(checkpoint, num_blocks=128, **compute):
    """A model whose blocks are full of NaN, from a checkpoint or the name of one."""
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = open_checkpoint(str(checkpoint), backend=compute.get("backend", "auto"))
    if compute.get("backend") in ("torch", "transformers"):
        compute["threads"] = 1  # OpenMP's threads crawl on a machine that is doing anything else.
    model = load_model(checkpoint, Compute(**compute), lambda: None)
    try:
        model.allocate(num_blocks)
        poison(model)
        yield model
    finally:
        model.close()


def poison(model):
    for block in range(model.num_blocks):
        model.write_block(block, memoryview(b"\xff" * model.block_bytes))


def block_bytes(model, block):
    model.read_block(block, memoryview(data := bytearray(model.block_bytes)))
    return data


def random_tokens(count, seed=0, vocab_size=300):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def span(tokens, start=0, blocks=0, draws=1, sampling=GREEDY, num_prompt_tokens=0, mask=None):
    """*blocks* is a list, or the first of consecutive ones."""
    if isinstance(blocks, int):
        blocks = range(blocks, blocks + -(-len(tokens) // BLOCK_TOKENS))
    tokens, blocks = array("i", tokens), array("i", blocks)
    return Span(tokens, start, blocks, num_prompt_tokens, draws, sampling, mask)


def step(*spans):
    return Step(spans, bytearray(len(spans)))


def with_state(model, plain, slot=0, source=None):
    """Give a span a state, if the model has them. They are counted from the end of the pool."""

    def blocks(number):
        end = model.num_blocks - number * model.blocks_per_state
        return array("i", range(end - model.blocks_per_state, end))

    state = StateBlocks(blocks(slot if source is None else source), blocks(slot))
    return attrs.evolve(plain, state=state) if model.blocks_per_state else plain


def all_logits(model, tokens, chunk=64, blocks=0):
    """The logits after each of the tokens, computed *chunk* at a time."""
    pieces = []
    for start in range(0, len(tokens), chunk):
        end = min(start + chunk, len(tokens))
        plain = span(tokens[:end], start, blocks, draws=end - start)
        pieces.append(model.logits(step(with_state(model, plain))))
    return np.concatenate(pieces)


def greedy(model, prompt, count):
    tokens, start = list(prompt), 0
    for _ in range(count):
        [result] = model.run(step(with_state(model, span(tokens, start))))
        start = len(tokens)
        tokens += result.tokens
    return tokens[len(prompt) :]

"""Random checkpoints that need no network, and the two back ends over one of them."""

from array import array
from contextlib import closing, contextmanager

import attrs
import numpy as np
import tokenizers
import torch
import transformers

from tests.families import FAMILIES, SHAPE, randomized
from triolet._protocol import SpanResult, StateBlocks, Step
from triolet.model._backends._backend import cut_to_draft
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._backend import TorchBackend
from triolet.model._backends.triton._backend import TritonBackend
from triolet.model._backends.triton._decoder import Decoder
from triolet.model._backends.triton._trial import relative_error
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = "bfloat16" if DEVICE == "cuda" else "float16"  # The interpreter can't multiply bfloat16.
TOLERANCES = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}

# The interpreter's time goes by the number of heads. A layer's share of a state has two blocks.
SMALL_HYBRID = {
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 28,
    "linear_value_head_dim": 20,
}
SMALL_MIXTURE = SMALL_HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 32,
    "num_experts": 3,
    "num_experts_per_tok": 2,
}


def save_checkpoint(folder, family, dtype=torch.float32, **changes):
    """Its tokenizer has a token for each byte, and made-up words for the other ids."""
    model_type, extra = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | extra | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in randomized(model).named_parameters():
        if model_type == "gemma4_text" and "k_norm" in name:  # Nothing else scales its scores.
            weight.data /= len(weight) ** 0.5
    model.to(dtype).save_pretrained(folder)
    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words += [f"w{number}" for number in range(len(words), config.vocab_size)]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Pair:
    """The triton and the torch back end, each with a pool full of NaN."""

    def __init__(self, reference, num_blocks, num_states):
        self.reference, self.backend = reference, TritonBackend(reference)
        end = num_blocks + num_states * reference.blocks_per_state
        self.state_blocks, self.num_states = range(num_blocks, end)[::-1], num_states
        self.pool = self.backend.allocate(end)
        self.reference_pool = reference.allocate(end)
        self.nan = b"\xff" * reference.block_bytes
        for block in range(end):
            self.pool.write_block(block, memoryview(self.nan))
            self.reference_pool.write_block(block, memoryview(self.nan))

    def logits(self, step, **how):
        return self.backend.sampler.read(self.backend.forward(step, **how))

    def expected(self, step):
        return self.reference.forward(step)[:, : self.reference.architecture.vocab_size]

    def error(self, step, **how):
        """That of the worst row, or NaN if any has NaN."""
        rows = zip(self.logits(step, **how), self.expected(step), strict=True)
        return np.max([relative_error(ours[None], theirs[None]) for ours, theirs in rows])

    def settle(self, step, *draws):
        """Have the triton back end take in each span's draft, as far as it equals its *draws*."""
        drafts = map(cut_to_draft, step.spans, map(SpanResult, draws))
        self.backend.settle(Step(tuple(drafts), step.left))

    def prefill_by_reference(self, *spans):
        """Much quicker than the interpreter, and it shows that the two lay blocks out alike."""
        self.expected(Step(spans, bytearray(len(spans))))
        for each in spans:
            for block in *each.blocks, *(each.state.target if each.state else ()):
                self.reference_pool.read_block(block, data := memoryview(bytearray(len(self.nan))))
                self.pool.write_block(block, data)

    def with_state(self, span, slot, source=None):
        """Give a span a state, if the model has them. Their blocks interleave, after the others."""

        def blocks(number):
            return array("i", self.state_blocks[number :: self.num_states])

        state = StateBlocks(blocks(slot if source is None else source), blocks(slot))
        return attrs.evolve(span, state=state) if self.state_blocks else span

    def block(self, number):
        self.pool.read_block(number, memoryview(data := bytearray(len(self.nan))))
        return data


@contextmanager
def open_pair(checkpoint, dtype="float32", num_blocks=24, num_states=4):
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = open_checkpoint(str(checkpoint))
    compute = Compute(device=DEVICE, dtype=dtype, threads=1)
    reference = TorchBackend(checkpoint, compute, lambda: None)
    with closing((pair := Pair(reference, num_blocks, num_states)).backend):
        yield pair


def leave_during_the_first_layer(monkeypatch, step, leavers):
    """Return a list that will get the number of rows of each layer that runs."""
    seen, run_layer = [], Decoder.run_layer

    def run_and_leave(self, layer, batch, residual, tiling):
        seen.append(len(residual.x))
        for index in leavers:
            step.left[index] = 1
        return run_layer(self, layer, batch, residual, tiling)

    monkeypatch.setattr(Decoder, "run_layer", run_and_leave)
    return seen

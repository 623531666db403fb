"""Random checkpoints that need no network, and the two back ends over one of them."""

from contextlib import closing, contextmanager

import numpy as np
import tokenizers
import torch
import transformers

from tests.families import FAMILIES, SHAPE, randomized
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch._backend import TorchBackend
from triolet.model._backends.triton._backend import TritonBackend
from triolet.model._backends.triton._trial import relative_error
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save_checkpoint(folder, family, dtype=torch.float32, **changes):
    """Its tokenizer has a token for each byte, and made-up words for the other ids."""
    model_type, extra = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | extra | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomized(model).to(dtype).save_pretrained(folder)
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

    def __init__(self, reference, num_blocks):
        self.reference, self.backend = reference, TritonBackend(reference)
        self.pool = self.backend.allocate(num_blocks)
        self.reference_pool = reference.allocate(num_blocks)
        self.nan = b"\xff" * reference.block_bytes
        for block in range(num_blocks):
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

    def block(self, number):
        self.pool.read_block(number, memoryview(data := bytearray(len(self.nan))))
        return data


@contextmanager
def open_pair(checkpoint, dtype="float32", num_blocks=24):
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = open_checkpoint(str(checkpoint))
    compute = Compute(device=DEVICE, dtype=dtype, threads=1)
    reference = TorchBackend(checkpoint, compute, lambda: None)
    with closing((pair := Pair(reference, num_blocks)).backend):
        yield pair

"""Compiles, with no GPU, the kernels that a step launches. Prints the shared memory of each.

    python -m tests.model.backends.triton.compile_ahead 90

The launches are the back end's own, so Triton specializes on the arguments as it does on a GPU.
"""

import json
import sys
from array import array

import torch
import triton
from triton.backends.compiler import GPUTarget

from triolet._protocol import Sampling, Span, Step
from triolet.model._backends.triton import _attention, _rows, _sampler
from triolet.model._backends.triton._batch import Batch
from triolet.model._sampling._packing import pack
from triolet.model._spec.families import describe

# Hidden size, heads, KV heads, head size, type, and whether it has a window, more norms and GELU.
SHAPES = [
    (2048, 32, 8, 64, torch.bfloat16, False),
    (2560, 8, 4, 256, torch.bfloat16, True),
]
MORE_SHAPES = [
    (3072, 32, 32, 96, torch.float16, False),
    (3584, 28, 4, 128, torch.bfloat16, False),
    (2048, 32, 8, 64, torch.float32, False),
    (2560, 8, 4, 256, torch.float32, True),
]


class Driver:
    """As much of one as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def launch_layer(hidden, heads, kv_heads, head_dim, dtype, has_extras):
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "head_dim": head_dim}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"vocab_size": 8, "num_hidden_layers": 1, "sliding_window": 1024 * has_extras}
    [attention] = describe({"model_type": "mistral", **sizes}).attentions
    batch = Batch(*[torch.zeros(4, dtype=torch.int32)] * len(Batch._fields))
    x = torch.zeros(1, hidden, dtype=dtype)
    kv = x.new_zeros(2, 2, 16, kv_heads, head_dim)
    norm = _rows.LoadedNorm(torch.zeros(hidden), 1e-5)
    extra = norm if has_extras else _rows.LoadedNorm()
    _rows.add_and_norm(x, None, _rows.LoadedNorm(), norm)
    _rows.add_and_norm(x, x, extra, norm)
    _rows.activate(x, "gelu" if has_extras else "silu")
    frequencies = torch.zeros(head_dim // 2)
    queries = _rows.rotate_and_store(attention, batch, x, kv, frequencies, extra, extra)
    for rows in _attention.DECODE_ROWS, _attention.PREFILL_ROWS:
        _attention.attend(attention, batch, queries, kv, rows, 1024)


def launch_sampler(vocab_size):
    span = Span(array("i", [0]), 0, array("i"), 1, 1, Sampling(repetition_penalty=2))
    sampler = _sampler.DeviceSampler(torch.device("cpu"), vocab_size, 0)
    packed, _ = pack(Step((span,), bytearray(1)), vocab_size)
    sampler._launch(packed, (), torch.zeros(1, vocab_size))


def main(capability, *flags):
    shared = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            assert compiled.asm["cubin"]
            shared.setdefault(compiled.name, []).append(compiled.metadata.shared)

        return launch

    triton.runtime.driver.set_active(Driver(int(capability)))
    triton.JITFunction.__getitem__ = compile_only
    for shape in SHAPES + MORE_SHAPES * ("--more" in flags):
        launch_layer(*shape)
    launch_sampler(128256)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])

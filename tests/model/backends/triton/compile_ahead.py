"""Compiles, with no GPU, the kernels that steps launch. Prints what each needs, as JSON.

    python -m tests.model.backends.triton.compile_ahead 90 bfloat16 gpt-oss-20b gemma4-e2b

The launches are the back end's own, so Triton specializes on the arguments as it does on a GPU.
Its tensors have shapes and no values, so a layer that asked for a value would raise.
"""

import json
import re
import subprocess
import sys
import tempfile
from array import array

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.families import FAMILIES, SHAPE
from tests.model.backends.triton.published import PUBLISHED
from triolet._protocol import Sampling, Span, Step
from triolet.model._backends._backend import first_span
from triolet.model._backends.torch._attention import count_block_values
from triolet.model._backends.torch._weights import Weights
from triolet.model._backends.triton import _sampler
from triolet.model._backends.triton._attention import make_tiling
from triolet.model._backends.triton._backend import DECODE_ROWS, ON_GPU, PREFILL_ROWS
from triolet.model._backends.triton._batch import Batch, make_batch
from triolet.model._backends.triton._decoder import Decoder
from triolet.model._sampling._packing import pack
from triolet.model._spec._layers import Rope
from triolet.model._spec._weights import Linear, Parameter, RmsNorm
from triolet.model._spec.families import describe


class Driver:
    """As much of one as compiling asks for."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class ShapesOnly(Weights):
    def __init__(self, model, dtype):
        super().__init__(torch.device("meta"), dtype)
        self.biases = {each: self[each][..., 0] for each in model.linears if each.bias}
        for rope in (each.rope for each in model.attentions if each.rope.axes):
            self.axes[rope] = self[rope].int()

    def __getitem__(self, weight):
        match weight:
            case Linear():
                shape = weight.num_experts, weight.outputs, weight.inputs
                return torch.empty(shape, dtype=self.dtype, device="meta").squeeze(0)
            case RmsNorm(size=shape) | Parameter(shape=shape):
                return torch.empty(shape, device="meta")
            case Rope():
                return torch.empty(len(weight.frequencies), device="meta")


def launch_steps(name, dtype, length):
    """Launch a step of *length* tokens in both tilings, and the settling of a draft."""
    family, changes = PUBLISHED[name]
    model_type, extra = FAMILIES[family]
    model = describe({"model_type": model_type} | SHAPE | extra | changes)
    block_bytes = count_block_values(model) * dtype.itemsize
    blocks = torch.empty(2, block_bytes, dtype=torch.uint8, device="meta")
    decoder = Decoder(model, ShapesOnly(model, dtype), blocks)
    span, _ = first_span(array("i", [0] * length), 1)
    for rows in DECODE_ROWS, PREFILL_ROWS:
        tiling = make_tiling(model, rows, ON_GPU.programs)
        arrays = make_batch([span], [0], tiling.tokens)
        batch = Batch(*(blocks.new_empty(len(each), dtype=torch.int32) for each in arrays))
        residual = decoder.embed(batch)
        for layer in model.layers:
            residual = decoder.run_layer(layer, batch, residual, tiling)
        decoder.compute_logits(batch, residual)
        decoder.settle(batch)


def launch_sampler(vocab_size):
    span = Span(array("i", [0]), 0, array("i"), 1, 1, Sampling(repetition_penalty=2))
    sampler = _sampler.DeviceSampler(torch.device("cpu"), vocab_size, 0)
    packed, _ = pack(Step((span,), bytearray(1)), vocab_size)
    sampler._launch(packed, (), torch.zeros(1, vocab_size))


def measure(compiled):
    """A thread's stack is where the values go that its registers have no room for."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    return {"name": compiled.name, "shared_bytes": compiled.metadata.shared, "stack_bytes": stack}


def main(capability, dtype, *names):
    kernels = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            kernels[compiled.hash] = compiled

        return launch

    triton.runtime.driver.set_active(Driver(int(capability)))
    triton.JITFunction.__getitem__ = compile_only
    for name in names or PUBLISHED:
        launch_steps(name, getattr(torch, dtype), 1)
        num_compiled = len(kernels)
        for length in 3, ON_GPU.step_tokens:
            launch_steps(name, getattr(torch, dtype), length)
        assert len(kernels) == num_compiled, "a step of another size would wait for the compiler"
    launch_sampler(128256)
    print(json.dumps(list(map(measure, kernels.values()))))


if __name__ == "__main__":
    main(*sys.argv[1:])

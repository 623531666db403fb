"""The forward pass: a small step replays a CUDA graph, and a large one goes layer by layer.

So does a step that brings an image's embeddings, however small it is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS, Ids, Step
from triolet.model._backends._media import embedded_rows
from triolet.model._backends.torch._backend import TorchBackend
from triolet.model._backends.torch._device_memory import DevicePool
from triolet.model._backends.triton._attention import make_tiling
from triolet.model._backends.triton._batch import (
    RUN_FIELDS,
    TILE_FIELDS,
    Batch,
    make_batch,
    make_settling_batch,
    pad_batch,
)
from triolet.model._backends.triton._decoder import Decoder, Residual
from triolet.model._backends.triton._device import Graphs, Staging, wait, waiting_on_error
from triolet.model._backends.triton._sampler import DeviceSampler
from triolet.model._spec._layers import NUM_AXES

DECODE_ROWS, PREFILL_ROWS = 16, 64  # The rows of a program's products, with and without a graph.
_SETTLING = "settling"  # The key of that graph. Those of steps go by their sizes.
_LIBRARY_BYTES = 256 << 20  # CUDA loads a library's kernel only when a shape first calls for it.


@attrs.frozen(kw_only=True)
class StepSizes:
    """Says how large steps may be, and which sizes of them are recorded as graphs."""

    step_tokens: int
    graphs: tuple[int, ...]  # Rising. The last is also the most draws of a step.
    programs: int  # About how many keep the device busy.


ON_GPU = StepSizes(
    step_tokens=2048, graphs=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128), programs=1024
)
INTERPRETED = StepSizes(step_tokens=32, graphs=(1, 2, 4), programs=4)


class TritonBackend:
    """Computes with the weights of *reference*, which it closes when it is closed itself."""

    name = "triton"

    def __init__(self, reference: TorchBackend) -> None:
        self._reference, self._device = reference, reference.device
        self._model = model = reference.architecture
        self._sizes = ON_GPU if self._device.type == "cuda" else INTERPRETED
        self.max_step_tokens, self.max_step_draws = self._sizes.step_tokens, self._sizes.graphs[-1]
        self.description = reference.description.replace("torch", "triton", 1)
        self.weight_bytes, self.block_bytes = reference.weight_bytes, reference.block_bytes
        self.blocks_per_state = reference.blocks_per_state
        self.transient_bytes = _LIBRARY_BYTES
        self.max_blocks: int | None = 0  # Until the largest step has been measured.

        self.sampler = DeviceSampler(
            self._device, model.vocab_size, self.max_step_draws * model.max_context
        )
        # A graph's batch must fit the buffer, or it would not be where the graph reads it.
        span_blocks = model.max_context // BLOCK_TOKENS + 1 + 2 * self.blocks_per_state
        others = (len(Batch._fields) + NUM_AXES + TILE_FIELDS + RUN_FIELDS) * self.max_step_tokens
        self._staging = Staging(self._device, 4 * (self.max_step_draws * span_blocks + others))
        self._decoding = make_tiling(model, DECODE_ROWS, self._sizes.programs)
        self._prefilling = make_tiling(model, PREFILL_ROWS, self._sizes.programs)
        self._logits = torch.empty(
            self.max_step_draws, model.vocab_size, device=self._device, dtype=reference.dtype
        )
        self._decoder: Decoder | None = None  # It comes with a pool.
        self._spare_block = 0  # A graph's padding writes its keys and values here.
        self._graphs = Graphs(self._device)

    def allocate(self, num_blocks: int) -> DevicePool:
        self._graphs.clear()  # They hold the address of the earlier pool.
        self._decoder, self._spare_block = None, num_blocks
        pool = DevicePool(num_blocks + 1, self.block_bytes, self._device)
        self._decoder = decoder = Decoder(self._model, self._reference.weights, pool.blocks)
        for size in reversed(self._sizes.graphs):  # The smaller reuse the memory of the largest.
            batch = make_batch((), (), 1)
            pad_batch(batch, size, self._spare_block)
            self._graphs.record(
                size, functools.partial(self._run_whole, decoder, self._upload(batch))
            )
        if self.blocks_per_state:
            settling = self._upload(make_settling_batch((), ()))
            self._graphs.record(_SETTLING, functools.partial(decoder.settle, settling))
        return pool

    def forward(self, step: Step, *, use_graphs: bool = True) -> Tensor:
        """Queue the step. Its last layer, or its whole graph, may still be running on return."""
        assert self._decoder is not None
        num_tokens = sum(len(span.tokens) - span.start for span in step.spans)
        size = next((size for size in self._sizes.graphs if size >= num_tokens), None)
        has_embeddings = any(embedded_rows(step.spans, self._model.hidden_size))
        with waiting_on_error(self._device):
            self._reference.padding.clear(self._decoder.blocks, step)
            if size is not None and use_graphs and not has_embeddings:
                batch = make_batch(step.spans, _present(step), self._decoding.tokens)
                pad_batch(batch, size, self._spare_block)
                self._upload(batch)
                self._graphs.replay(size)
            else:
                self._run_by_layers(self._decoder, step)
        return self._logits[: sum(span.num_draws for span in step.spans)]

    def settle(self, drafts: Step) -> None:
        batch = make_settling_batch(drafts.spans, _present(drafts))
        if any(batch.runs):
            with waiting_on_error(self._device):
                self._upload(batch)
                self._graphs.replay(_SETTLING)
            wait(self._device)  # Only then may the states' blocks go to someone else.

    def check_usable(self) -> None:
        self._reference.check_usable()

    def release(self) -> None:
        """Free all but what the reference has."""
        self._graphs.clear()
        self._decoder, self._logits = None, torch.empty(0)
        self._staging.close()
        self.sampler.close()
        with contextlib.suppress(RuntimeError):  # A broken context must not hide what broke it.
            torch.cuda.empty_cache()

    def close(self) -> None:
        try:
            self.release()
        finally:
            self._reference.close()

    def _upload(self, batch: Batch[Ids]) -> Batch[Tensor]:
        return Batch(*self._staging.upload([np.asarray(ids) for ids in batch]))

    def _run_whole(self, decoder: Decoder, batch: Batch[Tensor]) -> None:
        residual = decoder.embed(batch)
        for layer in self._model.layers:
            residual = decoder.run_layer(layer, batch, residual, self._decoding)
        self._write_logits(decoder, batch, residual)

    def _run_by_layers(self, decoder: Decoder, step: Step) -> None:
        def upload(present: Collection[int]) -> Batch[Tensor]:
            return self._upload(make_batch(step.spans, present, self._prefilling.tokens))

        if not (present := _present(step)):
            return
        batch = upload(present)
        residual = decoder.embed(batch, [step.spans[i] for i in present])
        for layer in self._model.layers:
            wait(self._device)  # What has been queued can't be dropped.
            if (staying := _present(step)) != present:
                if not staying:
                    return
                sizes = [len(step.spans[i].tokens) - step.spans[i].start for i in present]
                is_kept = np.repeat([i in staying for i in present], sizes)
                kept = torch.from_numpy(np.flatnonzero(is_kept)).to(self._device)
                present, batch, residual = staying, upload(staying), residual.keep(kept)
            residual = decoder.run_layer(layer, batch, residual, self._prefilling)
        self._write_logits(decoder, batch, residual)

    def _write_logits(self, decoder: Decoder, batch: Batch[Tensor], residual: Residual) -> None:
        if num_draws := len(batch.draws):
            self._logits[:num_draws] = decoder.compute_logits(batch, residual)


def _present(step: Step) -> list[int]:
    """Return the indices of the spans that have something to compute, and have not left."""
    spans = enumerate(step.spans)
    return [i for i, span in spans if span.start < len(span.tokens) and not step.left[i]]

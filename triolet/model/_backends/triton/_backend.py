"""The forward pass: a small step replays a CUDA graph, and a large one goes layer by layer."""

from __future__ import annotations

import functools
from collections.abc import Collection

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS, Ids, Step
from triolet.model._backends._device_memory import DevicePool
from triolet.model._backends._torch import TorchBackend
from triolet.model._backends.triton._attention import DECODE_ROWS, PREFILL_ROWS, attend, tile_tokens
from triolet.model._backends.triton._batch import TILE_FIELDS, Batch, make_batch, pad_batch
from triolet.model._backends.triton._device import Graphs, Staging, wait, waiting_on_error
from triolet.model._backends.triton._rows import activate, add_and_norm, rotate_and_store
from triolet.model._backends.triton._sampler import DeviceSampler

_LIBRARY_BYTES = 256 << 20  # CUDA loads a library's kernel only when a shape first calls for it.


@attrs.frozen(kw_only=True)
class Sizes:
    step_tokens: int
    graphs: tuple[int, ...]  # Rising. The last is also the most draws of a step.
    programs: int  # About how many keep the device busy.


ON_GPU = Sizes(step_tokens=2048, graphs=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128), programs=1024)
INTERPRETED = Sizes(step_tokens=32, graphs=(1, 2, 4), programs=4)


class TritonBackend:
    """Computes with the weights of *reference*, which it closes when it is closed itself."""

    def __init__(self, reference: TorchBackend) -> None:
        self._reference, self._device = reference, reference.device
        self._model = model = reference.architecture
        self._sizes = ON_GPU if self._device.type == "cuda" else INTERPRETED
        self.max_step_tokens, self.max_step_draws = self._sizes.step_tokens, self._sizes.graphs[-1]
        self.description = reference.description.replace("torch", "triton", 1)
        self.weight_bytes, self.block_bytes = reference.weight_bytes, reference.block_bytes
        self.transient_bytes = _LIBRARY_BYTES
        self.max_blocks: int | None = 0  # Until the largest step has been measured.

        self.sampler = DeviceSampler(
            self._device, model.vocab_size, self.max_step_draws * model.max_context
        )
        tables = (self.max_step_draws + 1) * (model.max_context // BLOCK_TOKENS + 1)
        self._staging = Staging(
            self._device, 4 * (tables + (5 + TILE_FIELDS) * self.max_step_tokens)
        )
        self._logits = torch.empty(
            self.max_step_draws, model.vocab_size, device=self._device, dtype=reference.dtype
        )
        self._kv = torch.empty(0)
        self._graphs = Graphs(self._device)

    def allocate(self, num_blocks: int) -> DevicePool:
        self._graphs.clear()  # They hold the address of the earlier pool.
        self._kv = torch.empty(0)
        pool = DevicePool(num_blocks + 1, self.block_bytes, self._device)  # The last is the spare.
        self._kv = self._reference.view_blocks(pool.blocks)
        for size in reversed(self._sizes.graphs):  # The smaller reuse the memory of the largest.
            batch = make_batch((), (), 1)
            pad_batch(batch, size, num_blocks)
            self._graphs.record(size, functools.partial(self._run_whole, self._upload(batch)))
        return pool

    def forward(self, step: Step, *, use_graphs: bool = True) -> Tensor:
        """Queue the step. Its last layer, or its whole graph, may still be running on return."""
        num_tokens = sum(len(span.tokens) - span.start for span in step.spans)
        size = next((size for size in self._sizes.graphs if size >= num_tokens), None)
        with waiting_on_error(self._device):
            if size is not None and use_graphs:
                batch = make_batch(
                    step.spans, _present(step), tile_tokens(self._model, DECODE_ROWS)
                )
                pad_batch(batch, size, len(self._kv) - 1)
                self._upload(batch)
                self._graphs.replay(size)
            else:
                self._run_by_layers(step)
        return self._logits[: sum(span.num_draws for span in step.spans)]

    def release(self) -> None:
        """Free all but what the reference has."""
        self._graphs.clear()
        self._kv = self._logits = torch.empty(0)
        self._staging.close()
        self.sampler.close()
        torch.cuda.empty_cache()

    def close(self) -> None:
        try:
            self.release()
        finally:
            self._reference.close()

    def _upload(self, batch: Batch[Ids]) -> Batch[Tensor]:
        return Batch(*self._staging.upload([np.asarray(ids) for ids in batch]))

    def _run_whole(self, batch: Batch[Tensor]) -> None:
        x, normed = self._embed(batch)
        for number in range(len(self._model.layers)):
            x, normed = self._layer(number, batch, x, normed, DECODE_ROWS)
        self._head(batch, normed)

    def _run_by_layers(self, step: Step) -> None:
        def upload(present: Collection[int]) -> Batch[Tensor]:
            tokens = tile_tokens(self._model, PREFILL_ROWS)
            return self._upload(make_batch(step.spans, present, tokens))

        if not (present := _present(step)):
            return
        batch = upload(present)
        x, normed = self._embed(batch)
        for number in range(len(self._model.layers)):
            wait(self._device)  # What has been queued can't be dropped.
            if (staying := _present(step)) != present:
                if not staying:
                    return
                sizes = [len(step.spans[i].tokens) - step.spans[i].start for i in present]
                is_kept = np.repeat([i in staying for i in present], sizes)
                kept = torch.from_numpy(np.flatnonzero(is_kept)).to(self._device)
                present, batch, x, normed = staying, upload(staying), x[kept], normed[kept]
            x, normed = self._layer(number, batch, x, normed, PREFILL_ROWS)
        self._head(batch, normed)

    def _embed(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        model, weights = self._model, self._reference.weights
        x = weights[model.embedding].index_select(0, batch.tokens)
        if model.embedding_scale != 1:
            x *= model.embedding_scale
        return add_and_norm(x, None, None, weights[model.norms[0]], model.norm_epsilon)

    def _layer(
        self, number: int, batch: Batch[Tensor], x: Tensor, normed: Tensor, rows: int
    ) -> tuple[Tensor, Tensor]:
        """Take the residual stream and its norm for this layer, and return those for the next."""
        model, layer, kv = self._model, self._model.layers[number], self._kv[:, number]
        linear, weights, epsilon = (
            self._reference.linear,
            self._reference.weights,
            model.norm_epsilon,
        )
        q_norm, k_norm = map(weights.get, layer.head_norms or (None, None))
        after_attention, after_mlp = map(weights.get, layer.post_norms or (None, None))
        frequencies = self._reference.frequencies[layer.rope] if layer.rope.frequencies else None

        qkv = linear(normed, layer.qkv)
        q = rotate_and_store(model, batch, qkv, kv, frequencies, layer.rope.scale, q_norm, k_norm)
        attended = attend(model, batch, q, kv, layer.window, rows, self._sizes.programs)
        update = linear(attended, layer.output)
        x, normed = add_and_norm(x, update, after_attention, weights[layer.mlp_norm], epsilon)
        update = linear(activate(linear(normed, layer.gate_up), model.activation), layer.down)
        return add_and_norm(x, update, after_mlp, weights[model.norms[2 * number + 2]], epsilon)

    def _head(self, batch: Batch[Tensor], normed: Tensor) -> None:
        if num_draws := len(batch.draws):
            rows = normed.index_select(0, batch.draws)
            self._logits[:num_draws] = self._reference.linear(rows, self._model.head)


def _present(step: Step) -> list[int]:
    return [index for index, left in enumerate(step.left) if not left]

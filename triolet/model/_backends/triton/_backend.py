"""The forward pass: a small step replays a CUDA graph, and a large one goes layer by layer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import NamedTuple, assert_never

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet._protocol import BLOCK_TOKENS, Ids, Step
from triolet.model._backends.torch._attention import view_blocks
from triolet.model._backends.torch._backend import TorchBackend
from triolet.model._backends.torch._device_memory import DevicePool
from triolet.model._backends.triton._attention import DECODE_ROWS, PREFILL_ROWS, attend, tile_tokens
from triolet.model._backends.triton._batch import TILE_FIELDS, Batch, make_batch, pad_batch
from triolet.model._backends.triton._device import Graphs, Staging, wait, waiting_on_error
from triolet.model._backends.triton._rows import (
    LoadedNorm,
    activate,
    add_and_norm,
    rotate_and_store,
)
from triolet.model._backends.triton._sampler import DeviceSampler
from triolet.model._spec._layers import Attention, GatedMlp, Layer
from triolet.model._spec._weights import RmsNorm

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


class _Residual(NamedTuple):
    """The residual stream, with an update that the next norm's kernel will add to it."""

    x: Tensor  # [tokens, hidden_size]
    update: Tensor | None = None
    update_norm: RmsNorm | None = None

    def keep(self, rows: Tensor) -> _Residual:
        update = None if self.update is None else self.update[rows]
        return _Residual(self.x[rows], update, self.update_norm)


class TritonBackend:
    """Computes with the weights of *reference*, which it closes when it is closed itself."""

    name = "triton"
    blocks_per_state = 0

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
        self._kv: dict[Attention, Tensor] = {}
        self._spare_block = 0  # A graph's padding writes its keys and values here.
        self._graphs = Graphs(self._device)

    def allocate(self, num_blocks: int) -> DevicePool:
        self._graphs.clear()  # They hold the address of the earlier pool.
        self._kv, self._spare_block = {}, num_blocks
        pool = DevicePool(num_blocks + 1, self.block_bytes, self._device)
        self._kv = view_blocks(self._model, pool.blocks.view(self._reference.dtype))
        for size in reversed(self._sizes.graphs):  # The smaller reuse the memory of the largest.
            batch = make_batch((), (), 1)
            pad_batch(batch, size, self._spare_block)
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
                pad_batch(batch, size, self._spare_block)
                self._upload(batch)
                self._graphs.replay(size)
            else:
                self._run_by_layers(step)
        return self._logits[: sum(span.num_draws for span in step.spans)]

    def check_usable(self) -> None:
        self._reference.check_usable()

    def release(self) -> None:
        """Free all but what the reference has."""
        self._graphs.clear()
        self._kv, self._logits = {}, torch.empty(0)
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

    def _run_whole(self, batch: Batch[Tensor]) -> None:
        residual = self._embed(batch)
        for layer in self._model.layers:
            residual = self._layer(layer, batch, residual, DECODE_ROWS)
        self._head(batch, residual)

    def _run_by_layers(self, step: Step) -> None:
        def upload(present: Collection[int]) -> Batch[Tensor]:
            tokens = tile_tokens(self._model, PREFILL_ROWS)
            return self._upload(make_batch(step.spans, present, tokens))

        if not (present := _present(step)):
            return
        batch = upload(present)
        residual = self._embed(batch)
        for layer in self._model.layers:
            wait(self._device)  # What has been queued can't be dropped.
            if (staying := _present(step)) != present:
                if not staying:
                    return
                sizes = [len(step.spans[i].tokens) - step.spans[i].start for i in present]
                is_kept = np.repeat([i in staying for i in present], sizes)
                kept = torch.from_numpy(np.flatnonzero(is_kept)).to(self._device)
                present, batch, residual = staying, upload(staying), residual.keep(kept)
            residual = self._layer(layer, batch, residual, PREFILL_ROWS)
        self._head(batch, residual)

    def _embed(self, batch: Batch[Tensor]) -> _Residual:
        x = self._reference.weights[self._model.embedding].index_select(0, batch.tokens)
        if self._model.embedding_scale != 1:
            x *= self._model.embedding_scale
        return _Residual(x)

    def _layer(
        self, layer: Layer, batch: Batch[Tensor], residual: _Residual, rows: int
    ) -> _Residual:
        for sublayer in layer.mixer, layer.feed_forward:
            x, normed = self._add_and_norm(residual, sublayer.input_norm)
            match sublayer:
                case Attention():
                    update = self._attention(sublayer, batch, normed, rows)
                case GatedMlp():
                    update = self._gated_mlp(sublayer, normed)
                case _:
                    assert_never(sublayer)
            residual = _Residual(x, update, sublayer.output_norm)
        return residual

    def _attention(
        self, attention: Attention, batch: Batch[Tensor], x: Tensor, rows: int
    ) -> Tensor:
        reference, kv, rope = self._reference, self._kv[attention], attention.rope
        frequencies = reference.weights[rope] if rope.frequencies else None
        q_norm, k_norm = map(self._load_norm, (attention.query_norm, attention.key_norm))
        qkv = reference.weights.linear(x, attention.qkv)
        queries = rotate_and_store(attention, batch, qkv, kv, frequencies, q_norm, k_norm)
        attended = attend(attention, batch, queries, kv, rows, self._sizes.programs)
        return reference.weights.linear(attended, attention.output)

    def _gated_mlp(self, mlp: GatedMlp, x: Tensor) -> Tensor:
        gate_up = self._reference.weights.linear(x, mlp.gate_up)
        return self._reference.weights.linear(activate(gate_up, mlp.activation), mlp.down)

    def _head(self, batch: Batch[Tensor], residual: _Residual) -> None:
        if num_draws := len(batch.draws):
            _, normed = self._add_and_norm(residual, self._model.final_norm)
            rows = normed.index_select(0, batch.draws)
            self._logits[:num_draws] = self._reference.weights.linear(rows, self._model.head)

    def _add_and_norm(self, residual: _Residual, norm: RmsNorm) -> tuple[Tensor, Tensor]:
        x, update, update_norm = residual
        return add_and_norm(x, update, self._load_norm(update_norm), self._load_norm(norm))

    def _load_norm(self, norm: RmsNorm | None) -> LoadedNorm:
        return LoadedNorm(self._reference.weights[norm], norm.epsilon) if norm else LoadedNorm()


def _present(step: Step) -> list[int]:
    return [index for index, left in enumerate(step.left) if not left]

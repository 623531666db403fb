"""The reference back end: the forward pass in plain PyTorch, on any device."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import NamedTuple, assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet._protocol import Span, Step
from triolet.model._backends._padding import Padding
from triolet.model._backends._pool import round_up
from triolet.model._backends._provider import Compute
from triolet.model._backends.torch import _attention, _feed_forwards
from triolet.model._backends.torch._base import DeviceBackend
from triolet.model._backends.torch._recurrence import Recurrence, find_state_ends
from triolet.model._backends.torch._sizes import temporary_bytes
from triolet.model._backends.torch._weights import Weights
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._layers import (
    Attention,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerEmbedding,
    Sublayer,
)


class _Rows(NamedTuple):
    """The positions of those spans that are still here."""

    spans: dict[int, Span]  # By their indices in the step.
    stream: Tensor  # [tokens, hidden_size]
    layer_embeddings: Tensor  # It has no columns if the model has none.

    def split(self, tensor: Tensor) -> dict[int, Tensor]:
        sizes = [len(span.tokens) - span.start for span in self.spans.values()]
        return dict(zip(self.spans, torch.split(tensor, sizes), strict=True))

    def keep(self, indices: list[int]) -> _Rows:
        pieces = map(self.split, (self.stream, self.layer_embeddings))
        kept = (torch.cat([each[i] for i in indices]) for each in pieces)
        return _Rows({i: self.spans[i] for i in indices}, *kept)


class TorchBackend(DeviceBackend):
    """Computes a step one layer at a time, and its mixers one span at a time."""

    name = "torch"

    def __init__(
        self, checkpoint: Checkpoint, compute: Compute, check_cancelled: Callable[[], None]
    ) -> None:
        self.architecture = model = checkpoint.architecture
        super().__init__(model.vocab_size, compute)
        self.weights = Weights(self.device, self.dtype)
        with self._loading():
            self.weights.load(checkpoint, check_cancelled)
        self._kv: dict[Attention, Tensor] = {}

        self.weight_bytes = self.weights.num_bytes
        block_bytes = _attention.count_block_values(model) * self.dtype.itemsize
        self.block_bytes = round_up(block_bytes, mmap.PAGESIZE)
        self._recurrence = Recurrence(self.weights, model, self.block_bytes)
        self.blocks_per_state = self._recurrence.blocks_per_state
        state_ends = find_state_ends(model, self.block_bytes)
        self.padding = Padding(self.block_bytes, block_bytes, state_ends)

    def _temporary_bytes(self) -> int:
        return temporary_bytes(self.architecture)

    def _drop_weights(self) -> None:
        self.weights.clear()

    def _use_pool(self, blocks: Tensor) -> None:
        self._kv = _attention.view_blocks(self.architecture, blocks.view(self.dtype))
        self._recurrence.forget_drafts()
        self._recurrence.pool = blocks.view(torch.float32)

    @torch.inference_mode()
    def forward(self, step: Step) -> NDArray[np.float32]:
        self._recurrence.forget_drafts()
        self.padding.clear(self._recurrence.pool.view(torch.uint8), step)
        ends = np.cumsum([span.num_draws for span in step.spans]).tolist()
        if rows := self._run_layers(step):
            self._write_logits(rows, ends)
        self._wait()
        return self._logits.numpy()[: ends[-1]]

    @torch.inference_mode()
    def settle(self, drafts: Step) -> None:
        self._recurrence.settle(drafts.spans)
        self._wait()

    def _run_layers(self, step: Step) -> _Rows | None:
        spans = {i: span for i, span in enumerate(step.spans) if span.start < len(span.tokens)}
        if not spans:
            return None
        rows = self._embed(spans)
        for layer in self.architecture.layers:
            if not (staying := [i for i in rows.spans if not step.left[i]]):
                return None
            if len(staying) < len(rows.spans):
                rows = rows.keep(staying)
            for sublayer in layer.sublayers:
                rows.stream.add_(self._update(sublayer, rows), alpha=self.architecture.update_scale)
            if layer.scale:
                rows.stream.mul_(self.weights[layer.scale])
        return rows

    def _embed(self, spans: dict[int, Span]) -> _Rows:
        model, weights = self.architecture, self.weights
        ids = [token for span in spans.values() for token in span.tokens[span.start :]]
        tokens = _attention.to_device(ids, self.device)
        x = weights[model.embedding][tokens] * model.embedding_scale
        _attention.place_embeddings(x, spans.values())
        if extra := model.layer_embeddings:
            return _Rows(spans, x, _feed_forwards.embed_for_layers(weights, extra, tokens, x))
        return _Rows(spans, x, x[:, :0])

    def _update(self, sublayer: Sublayer, rows: _Rows) -> Tensor:
        """Return what a sublayer adds to the residual stream."""
        weights = self.weights
        x = weights.norm(rows.stream, sublayer.input_norm)
        match sublayer:
            case Attention():
                spans = list(rows.spans.values())
                x = _attention.attend(weights, sublayer, x, spans, self._kv[sublayer])
            case DeltaNet():
                x = self._recurrence.mix(sublayer, x, rows.spans)
            case GatedMlp():
                x = _feed_forwards.gated_mlp(weights, sublayer, x)
            case Experts():
                x = _feed_forwards.mixture(weights, sublayer, x, rows.stream)
            case LayerEmbedding():
                x = _feed_forwards.layer_embedding(weights, sublayer, x, rows.layer_embeddings)
            case _:
                assert_never(sublayer)
        return weights.norm(x, sublayer.output_norm)

    def _write_logits(self, rows: _Rows, ends: list[int]) -> None:
        """Put each span's logits just before its entry of *ends*."""
        model, streams = self.architecture, rows.split(rows.stream)
        if not (draws := {i: span.num_draws for i, span in rows.spans.items() if span.num_draws}):
            return
        x = torch.cat([streams[i][-count:] for i, count in draws.items()])
        logits = self.weights.linear(self.weights.norm(x, model.final_norm), model.head)
        if cap := model.logit_cap:
            logits = logits.float().div_(cap).tanh_().mul_(cap)
        for i, own in zip(draws, torch.split(logits, list(draws.values())), strict=True):
            self._logits[ends[i] - len(own) : ends[i], : model.vocab_size] = own

"""Queues a model's layers on the device.

Nothing here reads a tensor's values, or makes a tensor whose shape depends on them. So no layer
waits for the host, and all of it can be recorded as a graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from triolet._protocol import MAX_DRAFT_ROWS, Span
from triolet.model._backends.torch._attention import place_embeddings, view_blocks
from triolet.model._backends.torch._feed_forwards import embed_for_layers
from triolet.model._backends.torch._recurrence import place_layers
from triolet.model._backends.torch._weights import Weights
from triolet.model._backends.triton._attention import Tiling, attend
from triolet.model._backends.triton._batch import Batch
from triolet.model._backends.triton._experts import combine, route, run_experts
from triolet.model._backends.triton._recurrence import advance, norm_and_gate
from triolet.model._backends.triton._rows import (
    Update,
    activate,
    add_and_norm,
    load_norm,
    rotate_and_store,
)
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import (
    Attention,
    DeltaNet,
    Experts,
    GatedMlp,
    Layer,
    LayerEmbedding,
)


class Residual(NamedTuple):
    """The residual stream, with an update that the next norm's kernel will add to it."""

    x: Tensor  # [tokens, hidden_size]
    update: Update
    layer_embeddings: Tensor  # It has no columns if the model has none.

    def keep(self, rows: Tensor) -> Residual:
        values = None if self.update.values is None else self.update.values[rows]
        update = self.update._replace(values=values)
        return Residual(self.x[rows], update, self.layer_embeddings[rows])


class Decoder:
    """Computes a model, with its keys, values and states in the blocks of one pool."""

    def __init__(self, model: Architecture, weights: Weights, blocks: Tensor) -> None:
        """*blocks* is ``[blocks, bytes]``."""
        self._model, self._weights, self.blocks = model, weights, blocks
        self._kv = view_blocks(model, blocks.view(weights.dtype))
        self._states = blocks.view(torch.float32)
        self._places = place_layers(model, blocks.shape[1])
        # Each recurrent layer keeps its projections of the last step's drafted tokens.
        self._drafts = {
            net: blocks.new_empty(MAX_DRAFT_ROWS, net.projection.outputs, dtype=weights.dtype)
            for net in self._places
        }

    def embed(self, batch: Batch[Tensor], spans: Iterable[Span] = ()) -> Residual:
        """Given the batch's *spans*, it copies in their embeddings, which no graph can record."""
        x = self._weights[self._model.embedding].index_select(0, batch.tokens)
        if self._model.embedding_scale != 1:
            x *= self._model.embedding_scale
        place_embeddings(x, spans)
        if extra := self._model.layer_embeddings:
            return Residual(x, Update(), embed_for_layers(self._weights, extra, batch.tokens, x))
        return Residual(x, Update(), x[:, :0])

    def run_layer(
        self, layer: Layer, batch: Batch[Tensor], residual: Residual, tiling: Tiling
    ) -> Residual:
        weights, (stream, update, embeddings) = self._weights, residual
        for sublayer in layer.sublayers:
            stream, x = add_and_norm(stream, update, load_norm(weights, sublayer.input_norm))
            match sublayer:
                case Attention():
                    x = self._attention(sublayer, batch, x, tiling)
                case DeltaNet():
                    x = self._delta_net(sublayer, batch, x)
                case GatedMlp():
                    x = self._gated_mlp(sublayer, x)
                case Experts():
                    x = self._mixture(sublayer, batch, x, stream, tiling)
                case LayerEmbedding():
                    x = self._layer_embedding(sublayer, x, embeddings)
                case _:
                    assert_never(sublayer)
            update = Update(x, load_norm(weights, sublayer.output_norm), self._model.update_scale)
        if layer.scale:
            update = update._replace(stream_scale=weights[layer.scale])
        return Residual(stream, update, embeddings)

    def compute_logits(self, batch: Batch[Tensor], residual: Residual) -> Tensor:
        model, weights = self._model, self._weights
        _, normed = add_and_norm(residual.x, residual.update, load_norm(weights, model.final_norm))
        logits = weights.linear(normed.index_select(0, batch.draws), model.head)
        if cap := model.logit_cap:
            logits = logits.float().div_(cap).tanh_().mul_(cap)
        return logits

    def settle(self, batch: Batch[Tensor]) -> None:
        """Advance the states by some of the last step's drafted tokens."""
        for net, projected in self._drafts.items():
            self._advance(net, batch, projected)

    def _attention(
        self, attention: Attention, batch: Batch[Tensor], x: Tensor, tiling: Tiling
    ) -> Tensor:
        weights, kv = self._weights, self._kv[attention]
        qkv = weights.linear(x, attention.qkv)
        queries = rotate_and_store(weights, attention, batch, qkv, kv)
        sinks = weights[attention.sinks] if attention.sinks else None
        attended = attend(attention, batch, queries, kv, sinks, tiling)
        if attention.is_gated:
            gates = qkv.view(len(x), -1, attention.head_dim)[:, 1 : 2 * attention.num_heads : 2]
            attended *= gates.sigmoid().flatten(1)
        return weights.linear(attended, attention.output)

    def _delta_net(self, net: DeltaNet, batch: Batch[Tensor], x: Tensor) -> Tensor:
        projected = self._weights.linear(x, net.projection)
        torch.index_select(projected, 0, batch.drafts, out=self._drafts[net])
        gated = norm_and_gate(self._weights, net, self._advance(net, batch, projected), projected)
        return self._weights.linear(gated, net.output)

    def _advance(self, net: DeltaNet, batch: Batch[Tensor], projected: Tensor) -> Tensor:
        return advance(self._weights, net, batch, projected, self._states, self._places[net])

    def _gated_mlp(self, mlp: GatedMlp, x: Tensor) -> Tensor:
        gate, up = self._weights.linear(x, mlp.gate_up).chunk(2, dim=1)
        return self._weights.linear(activate(gate, up, mlp.activation), mlp.down)

    def _mixture(
        self, experts: Experts, batch: Batch[Tensor], x: Tensor, stream: Tensor, tiling: Tiling
    ) -> Tensor:
        """The router reads *x*, and the experts read the *stream* through their own norms."""
        weights = self._weights

        def input_of(mlp: GatedMlp) -> Tensor:
            if mlp.input_norm == experts.input_norm:
                return x
            return add_and_norm(stream, Update(), load_norm(weights, mlp.input_norm))[1]

        scores = weights.linear(x, experts.router)
        routing = route(weights, experts, batch, scores)
        results = run_experts(weights, experts, routing, input_of(experts.routed), tiling.rows)
        shared = self._gated_mlp(mlp, input_of(mlp)) if (mlp := experts.shared) else None
        return combine(weights, experts, routing, results, shared, scores)

    def _layer_embedding(self, sublayer: LayerEmbedding, x: Tensor, embeddings: Tensor) -> Tensor:
        own = embeddings[:, sublayer.start : sublayer.start + sublayer.size]
        gated = activate(self._weights.linear(x, sublayer.gate), own, sublayer.activation)
        return self._weights.linear(gated, sublayer.down)

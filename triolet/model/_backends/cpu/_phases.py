"""Spells out a model's forward pass as phases. One phase ends a sublayer and begins the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import assert_never

from triolet.model._backends.cpu import _rows
from triolet.model._backends.cpu._state import Op
from triolet.model._backends.cpu.sublayers import _experts, _recurrence
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import (
    Attention,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerEmbedding,
    Sublayer,
)
from triolet.model._spec._weights import Linear, RmsNorm

Record = dict[str, float]

SEPARATE_KERNELS: Mapping[Op, Callable[..., None]] = {
    Op.EMBED_LAYERS: _rows.embed_layers,
    Op.RECUR: _recurrence.work,
    Op.SETTLE: _recurrence.work,
    Op.ROUTE: _experts.work,
    Op.SPREAD: _experts.work,
    Op.ACTIVATE_EXPERTS: _experts.work,
    Op.COMBINE: _experts.work,
}
"""Phases whose code is compiled by itself, and only for a model that has them."""


class Phases:
    """Lists the records of phases. *index_of* finds any part of the model in its own table."""

    def __init__(self, model: Architecture, index_of: Callable[[Hashable], int]) -> None:
        self._model, self._index_of = model, index_of
        self._last_remembering = model.last_remembering

    def forward(self) -> Iterator[Record]:
        model, ending = self._model, self._phase(Op.EMBED)
        if extra := model.layer_embeddings:
            yield from self._begin(ending, None, extra.projection)
            finish = self._phase(Op.EMBED_LAYERS, product=extra.table, norm=extra.norm)
            yield finish | {"size": extra.table.inputs, "scale": extra.table_scale}
            ending = self._phase(Op.NORM)
        for layer in model.layers:
            for sublayer in layer.sublayers:
                yield from self._sublayer(ending, sublayer)
                ending = self._phase(Op.ADD_AND_NORM, update_norm=sublayer.output_norm)
            ending["stream_scale"] = self._index_of(layer.scale)
        yield from self._begin(ending, model.final_norm, model.head, Op.LOGITS)
        yield self._phase(Op.END)

    def settle(self) -> Iterator[Record]:
        yield from (
            self._phase(Op.SETTLE, sublayer=it) for it in self._model.sublayers_of(DeltaNet)
        )
        yield self._phase(Op.END)

    def _sublayer(self, ending: Record, sublayer: Sublayer) -> Iterator[Record]:
        drops = {"keeps_only_draws": sublayer == self._last_remembering}
        match sublayer:
            case Attention():
                yield from self._begin(ending, sublayer.input_norm, sublayer.qkv)
                yield self._phase(Op.STORE, sublayer=sublayer)
                yield self._phase(Op.ATTEND, sublayer=sublayer) | drops
                encode = self._phase(Op.ENCODE, sublayer=sublayer if sublayer.is_gated else None)
                yield from self._feed(encode, sublayer.output)
            case DeltaNet():
                yield from self._begin(ending, sublayer.input_norm, sublayer.projection)
                yield self._phase(Op.RECUR, sublayer=sublayer)
                yield from self._feed(self._phase(Op.ENCODE) | drops, sublayer.output)
            case GatedMlp(gate_up=first) | LayerEmbedding(gate=first):
                yield from self._begin(ending, sublayer.input_norm, first)
                yield from self._feed(self._phase(Op.ACTIVATE, sublayer=sublayer), sublayer.down)
            case Experts(routed=routed):
                yield from self._begin(ending, sublayer.input_norm, sublayer.router)
                yield self._phase(Op.ROUTE, sublayer=sublayer)
                for op, linear in (Op.SPREAD, routed.gate_up), (Op.ACTIVATE_EXPERTS, routed.down):
                    feeding = self._phase(op, sublayer=sublayer)
                    yield from self._feed(feeding, linear, Op.MULTIPLY_EXPERTS)
                if sublayer.shared:
                    yield from self._sublayer(self._phase(Op.NORM), sublayer.shared)
                yield self._phase(Op.COMBINE, sublayer=sublayer)
            case _:
                assert_never(sublayer)

    def _begin(
        self, ending: Record, norm: RmsNorm | None, linear: Linear, op: Op = Op.MULTIPLY
    ) -> Iterator[Record]:
        """Have the phase that ends with the stream pass it through a norm to a product."""
        return self._feed(ending | {"norm": self._index_of(norm)}, linear, op)

    def _feed(self, feeding: Record, linear: Linear, op: Op = Op.MULTIPLY) -> Iterator[Record]:
        """Yield a phase that makes a product's inputs, and then the product."""
        yield feeding | {"product": self._index_of(linear), "size": linear.inputs}
        yield self._phase(op, product=linear)

    def _phase(self, op: Op, **parts: Hashable) -> Record:
        indices = {name: self._index_of(part) for name, part in parts.items()}
        return {"op": op, "keeps_only_draws": False, **indices}

"""Turns an architecture into the kernels' tables and buffers."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._backends._padding import Padding
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu import _state
from triolet.model._backends.cpu._phases import SEPARATE_KERNELS, Phases, Record
from triolet.model._backends.cpu._state import NOTHING, KernelState, Routing, make_table
from triolet.model._backends.cpu._team import Team
from triolet.model._backends.cpu._weights import Weights
from triolet.model._backends.cpu.formats._choice import Formats
from triolet.model._backends.cpu.formats._panels import BAND, STRIP
from triolet.model._backends.cpu.sublayers import _attention, _recurrence_layout
from triolet.model._native import _jit
from triolet.model._native._tiles import GROUP
from triolet.model._native._vector import LANES
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._sources._reading import read_whole
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import (
    Attention,
    ClampedSwish,
    DeltaNet,
    Experts,
    GatedMlp,
    LayerEmbedding,
)
from triolet.model._spec._weights import Linear, Parameter, RmsNorm

T = TypeVar("T", bound=Hashable)

_GATES = {"silu": (1, 0), "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}
_NO_WINDOW = 2**62


class Layout:
    """Gives each part of a model an index in one of the tables.

    Attributes:
        first_settling: The phase at which drafts start to be settled. A step starts at phase 0.
    """

    def __init__(self, model: Architecture, formats: Formats) -> None:
        self._model, self.formats, self.weights = model, formats, Weights(formats)
        self._attentions = _number(model.sublayers_of(Attention))
        self._nets, self._mixtures = model.sublayers_of(DeltaNet), model.sublayers_of(Experts)
        inner = (mlp for each in self._mixtures for mlp in (each.routed, each.shared) if mlp)
        mlps: list[GatedMlp | LayerEmbedding] = [*model.sublayers_of(GatedMlp), *inner]
        self._mlps = _number([*mlps, *model.sublayers_of(LayerEmbedding)])
        self._norms, self._ropes = _number(model.norms), _number(it.rope for it in self._attentions)
        self._starts, self._vectors_length = _place_vectors(model)
        tables: list[Mapping[Any, int]] = [
            self._starts,  # A norm's own index replaces this.
            *(self.weights.first_products, self._norms, self._ropes, self._attentions, self._mlps),
            *(_number(self._nets), _number(self._mixtures), {None: NOTHING}),
        ]
        self._indices = {part: index for table in tables for part, index in table.items()}
        phases = Phases(model, self._indices.__getitem__)
        self._phases = list(phases.forward())
        self.first_settling = len(self._phases)
        self._phases += phases.settle()
        self._offsets, kv_words = _place_attentions(model)
        least_words = max(kv_words, _recurrence_layout.count_piece_words(self._nets))
        self._block_words = round_up(least_words, mmap.PAGESIZE // 4)
        state_ends = _recurrence_layout.find_state_ends(self._nets, self._block_words)
        kv_values = 2 * BLOCK_TOKENS * sum(it.num_kv_heads * it.head_dim for it in model.attentions)
        self.padding = Padding(4 * self._block_words, 2 * kv_values, state_ends)

    def make_state(self, team: Team) -> KernelState:
        """Make the tables, and map the weights and buffers, which cost nothing until touched."""
        model, num_rows = self._model, MAX_STEP_TOKENS
        recurrence, blocks_per_state = _recurrence_layout.make_recurrence(
            self._nets, self._norms, self._block_words, team.size
        )
        header = {
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "embedding": self._indices[model.embedding],
            "embedding_scale": model.embedding_scale,
            "update_scale": model.update_scale,
            "logit_cap": model.logit_cap or 0,
            "head": self._indices[model.head],
            "block_words": self._block_words,
            "blocks_per_state": blocks_per_state,
        }
        norms = [(self._starts[it], it.size, it.epsilon) for it in self._norms]
        ropes = [(rope.scale, len(rope.frequencies)) for rope in self._ropes]
        num_pairs = max(len(rope.frequencies) for rope in self._ropes)
        frequencies = mapped_zeros(len(self._ropes), num_pairs)
        axes = np.full(frequencies.shape, NOTHING, np.int64)
        for rope, index in self._ropes.items():
            frequencies[index, : len(rope.frequencies)] = rope.frequencies
            axes[index, : len(rope.axes)] = rope.axes

        routed = {it for each in self._mixtures for it in (each.routed.gate_up, each.routed.down)}
        plain = [linear for linear in model.linears if linear not in routed]
        extra = model.layer_embeddings
        whole = model.embedding, model.head, extra and extra.table  # These have no row of `out`.
        outputs = max(
            _row_length(linear for linear in plain if linear not in whole),
            *(2 * it.size + LANES for it in self._mlps if isinstance(it, LayerEmbedding)),
            0,
        )
        heads = max(
            *(
                it.output.inputs * (1 + it.is_gated) + LANES * it.is_gated
                for it in self._attentions
            ),
            *(net.output.inputs for net in self._nets),
            0,
        )
        return KernelState(
            header=make_table(_state.HEADER, [header]),
            board=team.board,
            phases=make_table(_state.PHASE, self._phases),
            products=self.weights.products,
            matrices=self.weights.matrices,
            norms=np.array(norms, _state.NORM),
            attentions=make_table(_state.ATTENTION, self._describe_attentions()),
            mlps=np.array([_describe_mlp(mlp) for mlp in self._mlps], _state.MLP),
            mixtures=make_table(_state.MIXTURE, map(self._describe_mixture, self._mixtures)),
            ropes=np.array(ropes, _state.ROPE),
            weights=mapped_zeros(self.weights.num_words, dtype=np.int32),
            biases=mapped_zeros(self.weights.num_biases),
            vectors=mapped_zeros(self._vectors_length),
            frequencies=frequencies,
            axes=axes,
            rows=mapped_zeros(num_rows, dtype=_state.ROW),
            live=mapped_zeros(num_rows, dtype=np.int64),
            runs=mapped_zeros(num_rows, dtype=_state.RUN),
            hidden=mapped_zeros(num_rows, round_up(model.hidden_size, GROUP)),
            layer_embeddings=mapped_zeros(
                num_rows, round_up(extra.table.inputs if extra else 0, GROUP)
            ),
            turns=mapped_zeros(num_rows, len(self._ropes), 2 * num_pairs),
            heads=mapped_zeros(num_rows, round_up(heads, GROUP) + LANES),
            inputs=self.weights.allocate_inputs(plain, num_rows + 5),
            out=mapped_zeros(num_rows, outputs),
            logits=mapped_zeros(MAX_STEP_DRAWS, round_up(model.vocab_size, STRIP)),
            scratch=self._make_scratch(team.size),
            routing=self._make_routing(routed),
            recurrence=recurrence,
        )

    def are_compiled(self, state: KernelState) -> bool:
        separate = (_jit.is_cached(kernel, *args) for _, kernel, args in _list_kernels(state))
        return all(separate) and self.weights.are_compiled(state)

    def load(
        self,
        checkpoint: Checkpoint,
        state: KernelState,
        threads: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        """Put the checkpoint's weights, and the kernels that they need, into a state from here."""
        for op, kernel, examples in _list_kernels(state):
            check_cancelled()
            state.phases["kernel"][state.phases["op"] == op] = _jit.address_of(kernel, *examples)
        self.weights.load(checkpoint.source, state, threads, check_cancelled)
        for weight, start in self._starts.items():
            values = read_whole(checkpoint.source, weight)
            state.vectors[start:][: len(values)] = values
        _recurrence_layout.load_recurrence(checkpoint.source, self._nets, state.recurrence)

    def _describe_attentions(self) -> Iterator[Record]:
        for attention in self._attentions:
            growth = attention.query_growth
            parts = "rope", "query_norm", "key_norm", "value_norm", "sinks"
            yield {
                **{name: self._indices[getattr(attention, name)] for name in parts},
                "num_heads": attention.num_heads,
                "num_kv_heads": attention.num_kv_heads,
                "num_stored_heads": 0 if attention.keys_from else attention.num_kv_heads,
                "head_dim": attention.head_dim,
                "scale": attention.scale,
                "window": attention.window or _NO_WINDOW,
                "is_gated": attention.is_gated,
                "growth_period": growth.period if growth else NOTHING,
                "growth_rate": growth.rate if growth else 0,
                "offset": self._offsets[attention.keys_from or attention],
                "head_words": _attention.head_words(attention.head_dim),
            }

    def _describe_mixture(self, experts: Experts) -> Record:
        return {
            "num_experts": experts.num_experts,
            "num_chosen": experts.num_chosen,
            "normalizes": experts.normalizes,
            "expert_scales": self._indices[experts.expert_scales],
            "mlp": self._indices[experts.routed],
            "input_norm": self._indices[experts.routed.input_norm],
            "sum_norm": self._indices[experts.routed.output_norm],
            "has_shared": experts.shared is not None,
            "weighs_shared": experts.weighs_shared,
            "shared_norm": self._indices[experts.shared and experts.shared.output_norm],
        }

    def _make_routing(self, routed: set[Linear]) -> Routing:
        num_chosen = max((each.num_chosen for each in self._mixtures), default=0)
        num_experts = max((each.num_experts for each in self._mixtures), default=0)
        num_places = MAX_STEP_TOKENS * num_chosen
        return Routing(
            chosen=mapped_zeros(MAX_STEP_TOKENS, num_chosen, dtype=np.int64),
            shares=mapped_zeros(MAX_STEP_TOKENS, num_chosen + 1),
            places=mapped_zeros(MAX_STEP_TOKENS, num_chosen, dtype=np.int64),
            next_places=mapped_zeros(num_experts, dtype=np.int64),
            jobs=mapped_zeros(num_experts + num_places // BAND, 3, dtype=np.int64),
            inputs=self.weights.allocate_inputs(routed, num_places + 5),
            out=mapped_zeros(num_places, _row_length(routed)),
        )

    def _make_scratch(self, members: int) -> _attention.AttentionScratch:
        queries = max(_attention.ITEM_QUERIES, *(each.group_size for each in self._attentions))
        head_dim = max(each.head_dim for each in self._attentions)
        return _attention.AttentionScratch.allocate(members, queries, head_dim)


def _list_kernels(
    state: KernelState,
) -> Iterator[tuple[int, Callable[..., None], tuple[object, ...]]]:
    """Yield each op that has a separate kernel, with that and examples of its arguments."""
    for op, kernel in SEPARATE_KERNELS.items():
        if op in state.phases["op"]:
            yield op, kernel, (state, 0, state.phases[0], 0)


def _row_length(linears: Iterable[Linear]) -> int:
    """Return room for any of their inputs or outputs.

    Rows of a slightly odd size don't all fall in the same sets of the CPU's cache.
    """
    longest = max((max(linear.inputs, linear.outputs) for linear in linears), default=0)
    return round_up(longest, GROUP) + LANES


def _place_vectors(model: Architecture) -> tuple[dict[RmsNorm | Parameter, int], int]:
    """Return where each weight of one axis starts, and where the last ends. Each is padded."""
    sizes: dict[RmsNorm | Parameter, int] = {norm: norm.size for norm in model.norms}
    sizes |= {each: each.shape[0] for each in model.parameters if len(each.shape) == 1}
    *starts, end = itertools.accumulate((round_up(n, LANES) for n in sizes.values()), initial=0)
    return dict(zip(sizes, starts, strict=True)), end


def _place_attentions(model: Architecture) -> tuple[dict[Attention, int], int]:
    """Return the word of a block at which each layer's keys and values start, and their end."""
    sizes = (it.num_kv_heads * _attention.head_words(it.head_dim) for it in model.attentions)
    *offsets, end = itertools.accumulate(sizes, initial=0)
    return dict(zip(model.attentions, offsets, strict=True)), end


def _describe_mlp(mlp: GatedMlp | LayerEmbedding) -> tuple[float, ...]:
    embedding = mlp.start if isinstance(mlp, LayerEmbedding) else NOTHING
    if isinstance(mlp.activation, ClampedSwish):
        return mlp.size, embedding, mlp.activation.slope, 0, mlp.activation.limit
    return mlp.size, embedding, *_GATES[mlp.activation], 0


def _number(things: Iterable[T]) -> dict[T, int]:
    """Give each distinct thing an index, in order."""
    return {thing: index for index, thing in enumerate(dict.fromkeys(things))}

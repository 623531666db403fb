"""Turns an architecture into the kernels' tables and buffers."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, assert_never

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._backends._pool import mapped_zeros, round_up
from triolet.model._backends.cpu import _attention, _state
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu._team import Team
from triolet.model._backends.cpu._weights import Weights
from triolet.model._backends.cpu.formats._choice import Formats
from triolet.model._backends.cpu.formats._panels import STRIP
from triolet.model._native._dot_products import float_input_type
from triolet.model._native._tiles import GROUP, TALLEST
from triolet.model._native._vector import LANES
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._architecture import Architecture
from triolet.model._spec._layers import Attention, GatedMlp, Linear, RmsNorm

T = TypeVar("T", bound=Hashable)
Record = dict[str, float]

_GATES = {"silu": (1, 0), "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}
_NO_WINDOW = 2**62


class Layout:
    """Gives each part of a model an index in one of the tables."""

    def __init__(self, model: Architecture, formats: Formats) -> None:
        self._model, self.weights = model, Weights(formats)
        self._products, self._norms = _number(formats), _number(model.norms)
        self._attentions = _number(model.attentions)
        self._mlps = _number(each for each in model.sublayers if isinstance(each, GatedMlp))
        self._ropes = _number(attention.rope for attention in model.attentions)

    def make_state(self, team: Team) -> KernelState:
        """Make the tables, and map the weights and buffers, which cost nothing until touched."""
        model, num_rows = self._model, MAX_STEP_TOKENS
        norms, num_norm_weights = self._place_norms()
        attentions, block_words = self._place_attentions()
        header = {
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "embedding": self._products[model.embedding],
            "embedding_scale": model.embedding_scale,
            "head": self._products[model.head],
            "block_words": round_up(block_words, mmap.PAGESIZE // 4),
        }
        mlps = [(mlp.size, *_GATES[mlp.activation]) for mlp in self._mlps]
        ropes = [(rope.scale, len(rope.frequencies)) for rope in self._ropes]
        num_pairs = max(len(rope.frequencies) for rope in self._ropes)
        frequencies = mapped_zeros(len(self._ropes), num_pairs)
        for row, rope in zip(frequencies, self._ropes, strict=True):
            row[: len(rope.frequencies)] = rope.frequencies

        outputs = max(linear.outputs for each in model.sublayers for linear in each.linears)
        queries = max(each.num_heads * each.head_dim for each in model.attentions)
        # Rows and groups of a slightly odd size don't all fall in the same sets of the CPU's cache.
        return KernelState(
            header=_table(_state.HEADER, [header]),
            board=team.board,
            phases=_table(_state.PHASE, self._list_phases()),
            products=self.weights.products,
            matrices=self.weights.matrices,
            norms=norms,
            attentions=attentions,
            mlps=np.array(mlps, _state.MLP),
            ropes=np.array(ropes, _state.ROPE),
            weights=mapped_zeros(self.weights.num_words, dtype=np.int32),
            biases=mapped_zeros(self.weights.num_biases),
            norm_weights=mapped_zeros(num_norm_weights),
            frequencies=frequencies,
            rows=mapped_zeros(num_rows, dtype=_state.ROW),
            live=mapped_zeros(num_rows, dtype=np.int64),
            runs=mapped_zeros(num_rows, 2, dtype=np.int64),
            hidden=mapped_zeros(num_rows, round_up(model.hidden_size, GROUP)),
            turns=mapped_zeros(num_rows, len(self._ropes), 2 * num_pairs),
            heads=mapped_zeros(num_rows, round_up(queries, GROUP) + LANES),
            inputs=self.weights.allocate_inputs(num_rows + 5),
            out=mapped_zeros(num_rows, round_up(outputs, GROUP) + LANES),
            logits=mapped_zeros(MAX_STEP_DRAWS, round_up(model.vocab_size, STRIP)),
            scratch=self._make_scratch(team.size),
        )

    def load(
        self, checkpoint: Checkpoint, state: KernelState, check_cancelled: Callable[[], None]
    ) -> None:
        """Put the checkpoint's weights into a state from this layout."""
        self.weights.load(checkpoint, state, check_cancelled)
        for norm, start in zip(self._norms, state.norms["start"], strict=True):
            state.norm_weights[start:][: norm.size] = checkpoint.read_norm(norm)

    def _list_phases(self) -> Iterator[Record]:
        """Spell out the forward pass. One phase both ends a sublayer and begins the next."""

        def phase(op: Op, linear: Linear, **indices: int) -> Record:
            return {"op": op, "product": self._products[linear], **indices}

        def begin(linear: Linear, norm: RmsNorm) -> Record:
            if previous is None:
                return phase(Op.EMBED, linear, norm=self._norms[norm])
            update_norm = self._index_of_norm(previous.output_norm)
            return phase(Op.ADD_AND_NORM, linear, norm=self._norms[norm], update_norm=update_norm)

        previous = None
        for sublayer in self._model.sublayers:
            match sublayer:
                case Attention(qkv=first, output=last):
                    ops, index = [Op.STORE, Op.ATTEND, Op.ENCODE], self._attentions[sublayer]
                case GatedMlp(gate_up=first, down=last):
                    ops, index = [Op.ACTIVATE], self._mlps[sublayer]
                case _:
                    assert_never(sublayer)
            yield begin(first, sublayer.input_norm)
            yield phase(Op.MULTIPLY, first)
            yield from (phase(op, last, sublayer=index) for op in ops)
            yield phase(Op.MULTIPLY, last)
            previous = sublayer
        yield begin(self._model.head, self._model.final_norm)
        yield phase(Op.LOGITS, self._model.head)

    def _place_norms(self) -> tuple[NDArray[Any], int]:
        """Return the table of norms, and the length of their weights, each padded to vectors."""
        sizes = (round_up(norm.size, LANES) for norm in self._norms)
        *starts, end = itertools.accumulate(sizes, initial=0)
        norms = [(at, it.size, it.epsilon) for at, it in zip(starts, self._norms, strict=True)]
        return np.array(norms, _state.NORM), end

    def _place_attentions(self) -> tuple[NDArray[Any], int]:
        """Return the table of attentions, and the words that they take in a block."""
        records: list[Record] = []
        offset = 0
        for attention in self._attentions:
            query_norm, key_norm = attention.head_norms or (None, None)
            head_words = _attention.head_words(attention.head_dim)
            records.append(
                {
                    "num_heads": attention.num_heads,
                    "num_kv_heads": attention.num_kv_heads,
                    "head_dim": attention.head_dim,
                    "scale": attention.scale,
                    "window": attention.window or _NO_WINDOW,
                    "rope": self._ropes[attention.rope],
                    "query_norm": self._index_of_norm(query_norm),
                    "key_norm": self._index_of_norm(key_norm),
                    "offset": offset,
                    "head_words": head_words,
                    "is_last": attention == self._model.layers[-1].mixer,
                }
            )
            offset += attention.num_kv_heads * head_words
        return _table(_state.ATTENTION, records), offset

    def _make_scratch(self, members: int) -> _attention.AttentionScratch:
        queries = max(_attention.ITEM_QUERIES, *(each.group_size for each in self._attentions))
        head_dim = round_up(max(each.head_dim for each in self._attentions), STRIP)
        chunk, floats = _attention.CHUNK, float_input_type()
        return _attention.AttentionScratch(
            queries=mapped_zeros(members, -(-head_dim // GROUP), queries, GROUP, dtype=floats),
            scores=mapped_zeros(members, TALLEST, chunk + LANES),
            weights=mapped_zeros(members, chunk // GROUP, TALLEST, GROUP, dtype=floats),
            sums=mapped_zeros(members, queries, head_dim),
            totals=mapped_zeros(members, queries, LANES),
            tops=mapped_zeros(members, round_up(queries, STRIP)),
            starts=mapped_zeros(members, chunk // BLOCK_TOKENS + 8, dtype=np.int64),
        )

    def _index_of_norm(self, norm: RmsNorm | None) -> int:
        return NOTHING if norm is None else self._norms[norm]


def _number(things: Iterable[T]) -> dict[T, int]:
    """Give each distinct thing an index, in order."""
    return {thing: index for index, thing in enumerate(dict.fromkeys(things))}


def _table(kind: np.dtype[np.void], records: Iterable[Mapping[str, float]]) -> NDArray[Any]:
    """Make an array of records. A field that one leaves out is `NOTHING`."""
    names = kind.names or ()
    return np.array([tuple(it.get(name, NOTHING) for name in names) for it in records], kind)

"""Lays out a model for the kernels, and hands them steps."""

from __future__ import annotations

import math
import mmap
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triolet._protocol import BLOCK_TOKENS, Step
from triolet.model._backends._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._backends._pool import HostPool, map_memory, round_up
from triolet.model._backends.cpu import _attention, _forward, _products
from triolet.model._backends.cpu._probe import check_dot_products
from triolet.model._backends.cpu._products import STRIP
from triolet.model._backends.cpu._team import Team
from triolet.model._native import _jit
from triolet.model._native import _vector as v
from triolet.model._native._vector import GROUP
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._spec._architecture import Architecture, Linear

_GATES = {"silu": (1, 0), "gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}
_NO_STEP = array("i"), array("i"), array("i"), bytearray()


class CpuBackend:
    transient_bytes = 0
    max_blocks: int | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantized: bool,
        threads: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        check_dot_products(quantized)
        self._team = Team(threads)
        self._pool: HostPool | None = None
        state = _lay_out(checkpoint.architecture, quantized, self._team)
        self._take_part = _jit.compiled(_forward.take_part, state, 0, _NO_STEP)
        _load(checkpoint, state, check_cancelled)
        for memory in _arrays(state):
            memory.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] |= 0  # Makes it resident.
        self._state: _forward.State | None = state
        self._team.start(lambda member: self._take_part(state, member, _NO_STEP))
        self.weight_bytes = state.weights.nbytes
        self.block_bytes = 4 * int(state.header["block_words"][0])
        self.description = (
            f"cpu back end, {'int8' if quantized else 'bfloat16'}, "
            f"{threads} thread{'s' * (threads > 1)}"
        )

    def allocate(self, num_blocks: int) -> HostPool:
        assert self._state is not None
        self._pool = HostPool(num_blocks, self.block_bytes)
        self._state.header["pool"] = self._pool.blocks.ctypes.data
        self._state.header["num_blocks"] = num_blocks
        return self._pool

    def forward(self, step: Step) -> NDArray[np.float32]:
        assert self._state is not None
        spans, tokens, blocks, num_draws = array("i"), array("i"), array("i"), 0
        for span in step.spans:
            spans.extend((span.start, len(span.tokens), span.num_draws, len(span.blocks)))
            tokens += span.tokens[span.start :]
            blocks += span.blocks
            num_draws += span.num_draws
        if not self._take_part(self._state, 0, (spans, tokens, blocks, step.left)):
            raise ValueError("the step is too large, or names a token or block that is not there")
        return self._state.logits[:num_draws]

    def close(self) -> None:
        self._team.close()
        self._state = self._pool = None


def measure(model: Architecture, quantized: bool, threads: int) -> tuple[int, bool]:
    """The size of the weights and scratch, and whether the kernels are already compiled."""
    state = _lay_out(model, quantized, Team(threads))  # Costs nothing until it is touched.
    cached = _jit.is_cached(_forward.take_part, state, 0, _NO_STEP)
    return sum(memory.nbytes for memory in _arrays(state)), cached


def _arrays(nested: tuple[Any, ...]) -> list[NDArray[Any]]:
    return [a for it in nested for a in (_arrays(it) if isinstance(it, tuple) else [it])]


def _zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, map_memory(max(1, size), huge_pages=True))


def _linears(model: Architecture) -> tuple[Linear, ...]:
    return model.linears if model.embedding == model.head else (*model.linears, model.embedding)


def _norms(model: Architecture) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    """The names of those before products, those after them and those of heads, each in order."""
    after = [name for layer in model.layers for name in layer.post_norms or ()]
    return model.norms, after, [name for layer in model.layers for name in layer.head_norms or ()]


def _lay_out(model: Architecture, quantized: bool, team: Team) -> _forward.State:
    products, num_words, num_biases = [], 0, 0
    for linear in _linears(model):
        outputs, inputs = round_up(linear.outputs, STRIP), round_up(linear.inputs, GROUP)
        lines = _products.panel_lines(inputs, quantized)
        bias = num_biases if linear.bias else _products.NO_BIAS
        products.append((num_words, outputs, inputs, lines, bias))
        num_words += outputs * lines
        num_biases += outputs * linear.bias

    header = np.zeros(1, _forward.HEADER)
    for name in "norm_epsilon", "hidden_size", "mlp_size", "num_heads", "num_kv_heads", "head_dim":
        header[name] = getattr(model, name)
    header["attention_scale"], header["embedding_scale"] = (
        model.attention_scale,
        model.embedding_scale,
    )
    header["gate_linear"], header["gate_cubic"] = _GATES[model.activation]
    header["num_layers"], header["vocab_size"] = len(model.layers), model.vocab_size
    header["head_words"] = head_words = _attention.head_words(model.head_dim)
    block_words = len(model.layers) * model.num_kv_heads * head_words
    header["block_words"] = round_up(block_words, mmap.PAGESIZE // 4)

    rows, members, layer = MAX_STEP_TOKENS, team.size, model.layers[0]
    groups = -(-max(linear.inputs for linear in layer.linears) // GROUP)
    outputs = max(linear.outputs for linear in layer.linears)
    floats = v.float_input_type()
    queries = max(_attention.ITEM_QUERIES, model.num_heads // model.num_kv_heads)
    head_dim, hidden = round_up(model.head_dim, STRIP), round_up(model.hidden_size, GROUP)
    ropes = list(dict.fromkeys(each.rope for each in model.layers))
    frequencies = _zeros(len(ropes), model.head_dim // 2)
    for row, rope in zip(frequencies, ropes, strict=True):
        row[: len(rope.frequencies)] = rope.frequencies
    views = [(each.window or 2**62, ropes.index(each.rope)) for each in model.layers]
    before, after, of_heads = _norms(model)
    # Rows and groups of a slightly odd size don't all fall in the same sets of the cache.
    return _forward.State(
        header=header,
        board=team.board,
        phases=_forward.list_phases(len(model.layers), embedding=len(products) - 1),
        products=np.array(products, _products.PRODUCT),
        weights=_zeros(num_words, dtype=np.int32),
        biases=_zeros(num_biases),
        norms=_zeros(len(before), hidden),
        post_norms=_zeros(len(after), hidden),
        head_norms=_zeros(len(of_heads), model.head_dim),
        layers=np.array(views, _forward.LAYER),
        ropes=np.array([(rope.scale, len(rope.frequencies)) for rope in ropes], _forward.ROPE),
        frequencies=frequencies,
        rows=_zeros(rows, dtype=_forward.ROW),
        live=_zeros(rows, dtype=np.int64),
        runs=_zeros(rows, 2, dtype=np.int64),
        hidden=_zeros(rows, hidden),
        turns=_zeros(rows, len(ropes), model.head_dim),
        heads=_zeros(rows, round_up(model.num_heads * model.head_dim, GROUP) + v.LANES),
        x=_products.Inputs(
            values=_zeros(groups, rows + 5, GROUP, dtype=np.int8 if quantized else floats),
            scales=_zeros(rows, groups),
            offsets=_zeros(rows, groups, dtype=np.int32),
        ),
        out=_zeros(rows, round_up(outputs, GROUP) + v.LANES),
        logits=_zeros(MAX_STEP_DRAWS, round_up(model.vocab_size, STRIP)),
        scratch=_attention.Scratch(
            queries=_zeros(members, -(-head_dim // GROUP), queries, GROUP, dtype=floats),
            scores=_zeros(members, v.TALLEST, _attention.CHUNK + v.LANES),
            weights=_zeros(members, _attention.CHUNK // GROUP, v.TALLEST, GROUP, dtype=floats),
            sums=_zeros(members, queries, head_dim),
            totals=_zeros(members, queries, v.LANES),
            tops=_zeros(members, round_up(queries, STRIP)),
            starts=_zeros(members, _attention.CHUNK // BLOCK_TOKENS + 8, dtype=np.int64),
        ),
    )


def _load(
    checkpoint: Checkpoint, state: _forward.State, check_cancelled: Callable[[], None]
) -> None:
    model, example = checkpoint.architecture, np.empty((0, 0), np.float32)
    pack = _jit.compiled(_products.pack, state.x, state.weights, state.products[0], 0, example)
    for linear, product in zip(_linears(model), state.products, strict=True):
        for first, rows in checkpoint.read_weight(linear):
            check_cancelled()
            if padding := product["inputs"] - linear.inputs:
                rows = np.pad(rows, ((0, 0), (0, padding)))
            pack(state.x, state.weights, product, first, rows)
        if linear.bias:
            state.biases[product["bias"] :][: linear.outputs] = checkpoint.read_bias(linear)
    tables = state.norms, state.post_norms, state.head_norms
    for table, names in zip(tables, _norms(model), strict=True):
        for norm, weight in zip(table, map(checkpoint.read_norm, names), strict=True):
            norm[: len(weight)] = weight

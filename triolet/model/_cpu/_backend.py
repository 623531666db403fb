"""Lays out a model for the kernels, and hands them steps."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triolet._protocol import BLOCK_TOKENS, Step
from triolet.model import _jit
from triolet.model import _vector as v
from triolet.model._architecture import Architecture, Linear
from triolet.model._backend import MAX_STEP_DRAWS, MAX_STEP_TOKENS
from triolet.model._checkpoint import Checkpoint
from triolet.model._cpu import _attention, _forward, _products
from triolet.model._cpu._products import GROUP, STRIP
from triolet.model._cpu._team import Team
from triolet.model._pool import HostPool, map_memory, round_up

_NO_STEP: Any = np.empty(0, _forward.SPAN), *[np.empty(0, np.int32)] * 2, np.empty(0, np.uint8)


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
        self._team = Team(threads)
        self._pool: HostPool | None = None
        state = _lay_out(checkpoint.architecture, quantized, self._team)
        self._take_part = _jit.compiled(_forward.take_part, state, 0, *_NO_STEP)
        try:
            _load(checkpoint, state, check_cancelled)
            for array in _arrays(state):
                array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] |= 0  # Makes it resident.
            self._state: Any = state
            self._team.start(lambda member: self._take_part(self._state, member, *_NO_STEP))
        except BaseException:
            del state  # Or the traceback would keep the weights.
            self.close()
            raise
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
        return self._pool

    def forward(self, step: Step) -> NDArray[np.float32]:
        state, pool = self._state, self._pool
        assert state is not None
        assert pool is not None
        spans, tokens, blocks, num_draws = [], bytearray(), bytearray(), 0
        for span in step.spans:
            num_rows = len(span.tokens) - span.start
            if (
                not 0
                <= span.num_draws
                <= num_rows
                <= len(span.tokens)
                <= len(span.blocks) * BLOCK_TOKENS
            ):
                raise ValueError("a span's start, draws or blocks don't fit its tokens")
            spans.append((span.start, num_rows, span.num_draws, len(blocks) // 4))
            tokens += span.tokens[span.start :]
            blocks += span.blocks
            num_draws += span.num_draws
        if len(tokens) > 4 * MAX_STEP_TOKENS or num_draws > MAX_STEP_DRAWS:
            raise ValueError("the step has too many tokens or draws")
        self._take_part(
            state,
            0,
            np.array(spans, _forward.SPAN),
            np.frombuffer(tokens, np.int32),
            np.frombuffer(blocks, np.int32),
            np.frombuffer(step.left, np.uint8),
        )
        return state.logits[:num_draws]

    def close(self) -> None:
        self._team.close()
        self._state = self._pool = None


def measure(model: Architecture, quantized: bool, threads: int) -> tuple[int, bool]:
    """The size of the weights and scratch, and whether the kernels are already compiled."""
    state = _lay_out(model, quantized, Team(threads))  # Costs nothing until it is touched.
    cached = _jit.is_cached(_forward.take_part, state, 0, *_NO_STEP)
    return sum(array.nbytes for array in _arrays(state)), cached


def _arrays(nested: tuple[Any, ...]) -> list[NDArray[Any]]:
    return [a for it in nested for a in (_arrays(it) if isinstance(it, tuple) else [it])]


def _zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, map_memory(max(1, size), huge_pages=True))


def _linears(model: Architecture) -> tuple[Linear, ...]:
    return model.linears if model.embedding == model.head else (*model.linears, model.embedding)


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
    header["num_layers"] = len(model.layers)
    header["head_words"] = head_words = _attention.head_words(model.head_dim)
    block_words = len(model.layers) * model.num_kv_heads * head_words
    header["block_words"] = round_up(block_words, mmap.PAGESIZE // 4)

    def wide(size: int) -> int:
        """Room for padding, and a cache line more, so that rows fall in different cache sets."""
        return round_up(size, 2 * GROUP) + GROUP

    rows, members, layer = MAX_STEP_TOKENS, len(team.board) - 2, model.layers[0]
    inputs = wide(max(linear.inputs for linear in layer.linears))
    floats = np.uint16 if v.has_bfloat16_dot() else np.float32
    queries = max(_attention.ITEM_QUERIES, model.num_heads // model.num_kv_heads)
    head_dim, hidden = round_up(model.head_dim, STRIP), round_up(model.hidden_size, GROUP)
    return _forward.State(
        header=header,
        board=team.board,
        phases=_forward.list_phases(len(model.layers), embedding=len(products) - 1),
        products=np.array(products, _products.PRODUCT),
        weights=_zeros(num_words, dtype=np.int32),
        biases=_zeros(num_biases),
        norms=_zeros(len(model.norms), hidden),
        frequencies=np.array(model.rope_frequencies, np.float32),
        rows=_zeros(rows, dtype=_forward.ROW),
        live=_zeros(rows, dtype=np.int64),
        runs=_zeros(rows, 2, dtype=np.int64),
        hidden=_zeros(rows, hidden),
        turns=_zeros(rows, model.head_dim),
        heads=_zeros(rows, wide(model.num_heads * model.head_dim)),
        x=_products.Inputs(
            values=_zeros(rows, inputs, dtype=np.int8 if quantized else floats),
            scales=_zeros(rows, inputs // GROUP),
            offsets=_zeros(rows, inputs // GROUP, dtype=np.int32),
        ),
        out=_zeros(rows, wide(max(linear.outputs for linear in layer.linears))),
        logits=_zeros(MAX_STEP_DRAWS, round_up(model.vocab_size, STRIP)),
        scratch=_attention.Scratch(
            queries=_zeros(members, queries, head_dim, dtype=floats),
            scores=_zeros(members, v.TALLEST, _attention.CHUNK + STRIP),
            weights=_zeros(members, v.TALLEST, _attention.CHUNK + STRIP, dtype=floats),
            sums=_zeros(members, queries, head_dim),
            totals=_zeros(members, queries, v.LANES),
            tops=_zeros(members, round_up(queries, STRIP)),
            starts=_zeros(members, 2 * _attention.CHUNK // BLOCK_TOKENS, dtype=np.int64),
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
    for norm, name in zip(state.norms, model.norms, strict=True):
        norm[: model.hidden_size] = checkpoint.read(name)

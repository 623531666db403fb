"""The forward pass, as a list of phases for the team.

Phases that work on one row at a time alternate with products and attention. A *row* is a token of
the step. The rows still wanted are listed in ``live``, and a row's index there is its *slot* in
the inputs and outputs of products.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.cpu import _attention, _products, _team
from triolet.model._backends.cpu._products import Floats, Inputs, Words
from triolet.model._native import _vector as v
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._vector import LANES


class Op(enum.IntEnum):
    """What a phase does. Its argument is an index: of a product, a norm or a layer."""

    EMBED = enum.auto()
    MULTIPLY = enum.auto()
    STORE = enum.auto()
    ATTEND = enum.auto()
    ENCODE = enum.auto()
    ADD_AND_NORM = enum.auto()
    ACTIVATE = enum.auto()
    LOGITS = enum.auto()


def list_phases(num_layers: int, embedding: int) -> NDArray[np.int64]:
    """Indices follow `Architecture.linears` and `Architecture.norms`."""
    phases = [(Op.EMBED, embedding)]
    for layer in range(num_layers):
        qkv, output, gate_up, down = ((Op.MULTIPLY, 4 * layer + i) for i in range(4))
        phases += qkv, (Op.STORE, layer), (Op.ATTEND, layer), (Op.ENCODE, 0), output
        phases += (Op.ADD_AND_NORM, 2 * layer + 1), gate_up, (Op.ACTIVATE, 0), down
        phases += [(Op.ADD_AND_NORM, 2 * layer + 2)]
    return np.array([*phases, (Op.LOGITS, 4 * num_layers)], np.int64)


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


HEADER = np.dtype(
    [
        *((name, np.float64) for name in ("norm_epsilon", "attention_scale", "embedding_scale")),
        # The activation is ``x * sigmoid(linear * x + cubic * x**3)``, for SiLU and GELU alike.
        *((name, np.float64) for name in ("gate_linear", "gate_cubic")),
        *_integers("hidden_size mlp_size num_heads num_kv_heads head_dim num_layers"),
        *_integers("vocab_size head_words block_words num_blocks"),
        *_integers("pool left blocks"),  # Addresses.
        *_integers("num_spans blocks_length num_draws num_live num_runs"),
    ]
)
LAYER = np.dtype(_integers("window rope"))
ROPE = np.dtype([("scale", np.float32), ("num_pairs", np.int32)])
ROW = np.dtype(_integers("token position span first_block is_last draw"))  # A draw's index, or -1.


class State(NamedTuple):
    """All that the kernels use. One compiled copy of them serves any model's sizes."""

    header: NDArray[Any]  # One HEADER.
    board: _team.Board
    phases: NDArray[np.int64]
    products: NDArray[Any]
    weights: Words
    biases: Floats
    norms: Floats  # [norms, hidden_size]
    post_norms: Floats  # [2 * layers or none, hidden_size]
    head_norms: Floats  # [2 * layers or none, head_dim]
    layers: NDArray[Any]
    ropes: NDArray[Any]
    frequencies: Floats  # [ropes, pairs]
    rows: NDArray[Any]
    live: NDArray[np.int64]
    runs: NDArray[np.int64]  # The first and the end of rows that attend together.
    hidden: Floats  # [rows, hidden_size]
    turns: Floats  # [rows, ropes, head_dim]: cosines and sines for RoPE.
    heads: Floats  # [rows, heads * head_dim]: queries, and then what they attended to.
    x: Inputs  # [slots, inputs]
    out: Floats  # [slots, outputs]
    logits: Floats  # [draws, vocabulary]
    scratch: _attention.Scratch


def take_part(state: State, member: int, step: Any) -> bool:
    """Run a step as member 0; or, as another member, help with steps until the team closes.

    Returns False, having computed nothing, if the step would take a kernel out of bounds.
    """
    board = state.board
    if member == 0:
        if not _list_rows(state.header[0], state.rows, state.live, len(state.logits), step):
            return False
        _team.start_step(board)
        _advance(state, -1)
    while member == 0 or _team.wait_for_step(board, member):
        last_phase = num_done = tries = 0
        while _team.in_step(board):
            phase, item = _team.claim(board, member)
            if item != _team.NO_ITEM:
                if not _all_left(state.header[0]):
                    _work(state, member, phase, item)
                last_phase, num_done, tries = phase, num_done + 1, 0
            elif num_done:
                if _team.report(board, num_done):
                    _advance(state, last_phase)
                num_done = 0
            else:
                _team.idle(tries)
                tries += 1
        if member == 0:
            break
    return True


@kernel
def _list_rows(header: Any, rows: Any, live: Any, max_draws: int, step: Any) -> bool:
    spans, tokens, blocks, left = step  # Four numbers for each span; the others' lists, joined.
    if len(tokens) > len(rows) or len(spans) != 4 * len(left):
        return False
    for block in blocks:
        if not 0 <= block < header.num_blocks:
            return False
    header.left, header.blocks, header.num_spans = v.address(left), v.address(blocks), len(left)
    header.blocks_length = len(blocks)
    header.num_live = header.num_draws = index = first_block = 0
    for span in range(len(left)):
        start, end = spans[4 * span], spans[4 * span + 1]
        num_draws, num_blocks = spans[4 * span + 2], spans[4 * span + 3]
        if not 0 <= start <= end - num_draws <= end <= num_blocks * BLOCK_TOKENS:
            return False
        is_live = not left[span]
        for position in range(start, end):
            row = rows[index]
            row.token, row.position, row.is_last = tokens[index], position, position == end - 1
            row.span, row.first_block = span, first_block
            row.draw = header.num_draws if position >= end - num_draws else -1
            if not 0 <= row.token < header.vocab_size or row.draw == max_draws:
                return False
            header.num_draws += row.draw >= 0
            live[header.num_live] = index
            header.num_live += is_live
            index += 1
        first_block += num_blocks
    return True


@inline
def _all_left(header: Any) -> bool:
    left = v.bytes_at(header.left, header.num_spans)
    for span in range(len(left)):  # noqa: SIM110  (Numba compiles no generator expressions.)
        if not left[span]:
            return False
    return True


@kernel
def _advance(state: State, finished: int) -> None:
    """Open the next phase, or end the step. No other member is at work meanwhile."""
    header, phase = state.header[0], finished + 1
    if phase == len(state.phases):
        return _team.end_step(state.board)
    op, argument = state.phases[phase, 0], state.phases[phase, 1]
    if op == Op.ATTEND:
        # Once the last layer has stored its keys and values, only rows that draw matter.
        _select(header, state.rows, state.live, state.runs, argument == header.num_layers - 1)
        num_items = header.num_runs * header.num_kv_heads
    elif op == Op.MULTIPLY or op == Op.LOGITS:
        num_rows = header.num_live if op == Op.MULTIPLY else header.num_draws
        num_items = _products.count_items(state.products[argument], num_rows)
    else:
        num_items = header.num_live
    if num_items == 0 or _all_left(header):
        return _team.end_step(state.board)
    return _team.open_phase(state.board, phase, num_items)


@kernel
def _select(header: Any, rows: Any, live: Any, runs: Any, only_drawn: bool) -> None:
    """Drop the rows that are no longer wanted, and group the rest into runs."""
    left = v.bytes_at(header.left, header.num_spans)
    longest = max(1, _attention.ITEM_QUERIES * header.num_kv_heads // header.num_heads)
    num_live = num_runs = 0
    span, has_left = -1, False
    for index in live[: header.num_live]:
        is_new = rows[index].span != span
        if only_drawn and rows[index].draw < 0:
            continue
        if is_new:  # A flag is read once, so that a span stays or goes as a whole.
            span, has_left = rows[index].span, left[rows[index].span] != 0
        if has_left:
            continue
        if is_new or index - runs[num_runs - 1, 0] == longest:
            runs[num_runs, 0] = index
            num_runs += 1
        runs[num_runs - 1, 1] = index + 1
        live[num_live] = index
        num_live += 1
    header.num_live, header.num_runs = num_live, num_runs


@spliced
def _work(state: State, member: int, phase: int, item: int) -> None:
    header, op, argument = state.header[0], state.phases[phase, 0], state.phases[phase, 1]
    if op == Op.MULTIPLY or op == Op.LOGITS:
        out, num_rows = state.out, header.num_live
        if op == Op.LOGITS:
            out, num_rows = state.logits, header.num_draws
        product = state.products[argument]
        _products.multiply(state.x, state.weights, state.biases, out, product, num_rows, item)
    elif op == Op.ATTEND:
        _attend(state, member, argument, item)
    else:
        _work_on_row(state, op, argument, item)


@kernel
def _work_on_row(state: State, op: int, argument: int, slot: int) -> None:
    header, index = state.header[0], state.live[slot]
    row, hidden, out = state.rows[index], state.hidden[index], state.out[slot]
    if op == Op.STORE:
        _rotate(state, argument, index, out)
        return _store(header, row, argument, out, state.heads[index])
    size = header.hidden_size
    if op == Op.EMBED:
        _products.unpack(state.x, state.weights, state.products[argument], row.token, hidden)
        for i in range(0, size, LANES):
            v.store(hidden, i, v.load(hidden, i) * v.splat(header.embedding_scale))
        _norm(header, hidden, state.norms[0], out)
        for which, rope in enumerate(state.ropes):
            for i in range(rope.num_pairs):
                angle = np.float32(row.position) * state.frequencies[which, i]
                state.turns[index, which, i] = np.cos(angle) * rope.scale
                state.turns[index, which, i + rope.num_pairs] = np.sin(angle) * rope.scale
    elif op == Op.ADD_AND_NORM:
        if len(state.post_norms):
            _norm(header, out, state.post_norms[argument - 1], out)
        for i in range(0, size, LANES):
            v.store(hidden, i, v.load(hidden, i) + v.load(out, i))
        _norm(header, hidden, state.norms[argument], out)
        if argument == len(state.norms) - 1:
            slot = row.draw  # Logits keep their places, whoever has left.
    elif op == Op.ACTIVATE:
        size = header.mlp_size
        linear, cubic = (
            v.splat(header.gate_linear * v.LOG2_E),
            v.splat(header.gate_cubic * v.LOG2_E),
        )
        for i in range(0, size, LANES):
            gate, up = v.load(out, i), v.load(out, size + i)
            power = v.splat(0) - v.maximum(v.splat(-126), gate * v.fma(gate * cubic, gate, linear))
            v.store(out, i, gate * up / (v.splat(1) + v.exp2(power)))
    else:
        out, size = state.heads[index], header.num_heads * header.head_dim
    return _products.encode(state.x, slot, out, size)


@kernel
def _norm(header: Any, hidden: Floats, weight: Floats, out: Floats) -> None:
    squares = v.splat(0)
    for i in range(0, header.hidden_size, LANES):
        squares = v.fma(v.load(hidden, i), v.load(hidden, i), squares)
    scale = v.splat(1 / np.sqrt(v.lane_sum(squares) / header.hidden_size + header.norm_epsilon))
    for i in range(0, header.hidden_size, LANES):
        v.store(out, i, v.load(hidden, i) * scale * v.load(weight, i))


@kernel
def _rotate(state: State, layer: int, index: int, qkv: Floats) -> None:
    """Norm a row's query and key heads, if the model does that, and apply RoPE to them."""
    header, which = state.header[0], state.layers[layer].rope
    size, turned = header.head_dim, 2 * state.ropes[which].num_pairs
    for number in range(header.num_heads + header.num_kv_heads):
        head = qkv[number * size : (number + 1) * size]
        if len(state.head_norms):
            weight, squares = state.head_norms[2 * layer + (number >= header.num_heads)], 0.0
            for x in head:
                squares += x * x
            scale = np.float32(1 / np.sqrt(squares / size + header.norm_epsilon))
            for i in range(size):
                head[i] *= scale * weight[i]
        _attention.rotate(head[:turned], state.turns[index, which])


@kernel
def _store(header: Any, row: Any, layer: int, qkv: Floats, heads: Floats) -> None:
    """Keep a row's queries, and put its keys and values in the pool."""
    size, num_kv_heads = header.head_dim, header.num_kv_heads
    for i in range(0, header.num_heads * size, LANES):
        v.store(heads, i, v.load(qkv, i))
    floats = qkv[header.num_heads * size :]
    halves = floats.view(np.uint16)
    for i in range(0, 2 * num_kv_heads * size, LANES):
        v.store(halves, i, v.load(floats, i))
    number, slot = divmod(row.position, BLOCK_TOKENS)
    block = v.words_at(header.blocks, header.blocks_length)[row.first_block + number]
    pool = v.words_at(header.pool, header.num_blocks * header.block_words)
    for head in range(num_kv_heads):
        start = block * header.block_words + (layer * num_kv_heads + head) * header.head_words
        key, value = halves[head * size :], halves[(num_kv_heads + head) * size :]
        _attention.store(pool[start:], slot, key[:size], value[:size], row.is_last)


@kernel
def _attend(state: State, member: int, layer: int, item: int) -> None:
    # Neighbouring items have the same KV head, so a shared prefix is read from the cache.
    header = state.header[0]
    kv_head, run = divmod(item, header.num_runs)
    first, end = state.runs[run, 0], state.runs[run, 1]
    row, num_heads = state.rows[first], header.num_heads // header.num_kv_heads
    job = _attention.Job(
        position=row.position,
        window=state.layers[layer].window,
        scale=header.attention_scale,
        first_head=kv_head * num_heads,
        num_heads=num_heads,
        head_dim=header.head_dim,
        offset=(layer * header.num_kv_heads + kv_head) * header.head_words,
        block_words=header.block_words,
    )
    pool = v.words_at(header.pool, header.num_blocks * header.block_words)
    blocks = v.words_at(header.blocks, header.blocks_length)[row.first_block :]
    _attention.attend(state.heads[first:end], job, pool, blocks, state.scratch, member)

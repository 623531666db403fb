"""A mixture of experts, in kernels whose launches don't depend on the routing.

A *pair* is a row and one of its experts. Row r has the pairs from ``r * num_chosen`` on, and they
number the rows of everything that the experts compute. The router's kernel lists each pair under
its expert. A program of a product then takes one tile of one list, so a chosen expert's matrix is
read once for all the pairs of a tile, and the other matrices are not read at all.

The order within a list is left to chance. That changes no result, since each pair's product is
independent of its neighbours, and a row's pairs are added in the order of their ranks.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.model._backends.torch._weights import Weights
from triolet.model._backends.triton._batch import Batch
from triolet.model._backends.triton._rows import (
    activation_options,
    apply_gate,
    apply_norm,
    load_floats,
    load_norm,
    whole_row_options,
)
from triolet.model._spec._layers import Experts

_MATRIX_TILE_BYTES = 8 << 10  # A few of these are in shared memory at a time.


class Routing(NamedTuple):
    """Says which pairs each expert has, and how much each pair counts."""

    lists: Tensor  # [experts, rows]: the numbers of an expert's pairs.
    lengths: Tensor  # [experts]: how much of each list is filled.
    shares: Tensor  # [rows, chosen]


def route(weights: Weights, experts: Experts, batch: Batch[Tensor], scores: Tensor) -> Routing:
    """Choose each row's experts by the router's scores. Rows of padding get none."""
    routing = Routing(
        lists=scores.new_empty(experts.num_experts, len(scores), dtype=torch.int32),
        lengths=scores.new_zeros(experts.num_experts, dtype=torch.int32),
        shares=scores.new_empty(len(scores), experts.num_chosen, dtype=torch.float32),
    )
    _route[(len(scores),)](
        *(scores, experts.expert_scales and weights[experts.expert_scales]),
        *(batch.num_rows, *routing),
        NORMALIZES=experts.normalizes,
        CHOSEN=experts.num_chosen,
        EXPERTS=experts.num_experts,
        WIDTH=experts.router.outputs,
        TILE=max(32, triton.next_power_of_2(experts.num_experts)),
        num_warps=1,
    )
    return routing


def run_experts(
    weights: Weights, experts: Experts, routing: Routing, x: Tensor, tile_rows: int
) -> Tensor:
    """Take each row of *x* through its experts' MLPs, and return ``[pairs, hidden_size]``."""
    mlp, num_rows, num_pairs = experts.routed, len(x), len(x) * experts.num_chosen
    # Each list that is not empty has a tile, and one more for each tile's worth of further pairs.
    num_lists = min(experts.num_experts, num_pairs)
    max_tiles = num_lists + (num_pairs - num_lists) // tile_rows
    columns = 32 if tile_rows <= 16 else 64  # A small step needs more programs to fill the device.
    for linear, is_gated in (mlp.gate_up, True), (mlp.down, False):
        outputs = mlp.size if is_gated else linear.outputs
        inputs, x = x, x.new_empty(num_pairs, outputs)
        _multiply[(max_tiles, triton.cdiv(outputs, columns))](
            *(inputs, weights[linear], weights.biases.get(linear), x),
            *(routing.lists, routing.lengths, num_rows),
            IS_GATED=is_gated,
            PAIRS_PER_INPUT=experts.num_chosen if is_gated else 1,
            EXPERTS=experts.num_experts,
            INPUTS=linear.inputs,
            OUTPUTS=outputs,
            MATRIX_STRIDE=weights[linear].stride(-2),
            LISTS=triton.next_power_of_2(experts.num_experts),
            ROWS=tile_rows,
            COLUMNS=columns,
            DEPTH=_MATRIX_TILE_BYTES // (columns * x.element_size()),
            **activation_options(mlp.activation),
            num_stages=3,
        )
    return x


def combine(
    weights: Weights,
    experts: Experts,
    routing: Routing,
    results: Tensor,  # [pairs, hidden_size]
    shared: Tensor | None,  # The shared expert's result, before its norm.
    scores: Tensor,
) -> Tensor:
    """Return each row's weighted sum of its experts' results, the shared one's included."""
    totals = results.new_empty(len(scores), results.shape[1])
    shared_norm = experts.shared.output_norm if experts.shared else None
    _combine[(len(totals),)](
        *(results, routing.shares, *load_norm(weights, experts.routed.output_norm)),
        *(shared, *load_norm(weights, shared_norm)),
        *(scores if experts.weighs_shared else None, totals),
        CHOSEN=experts.num_chosen,
        WIDTH=experts.router.outputs,
        **whole_row_options(totals.shape[1]),
    )
    return totals


@triton.jit
def _route(
    scores,
    scales,
    num_rows,
    lists,
    lengths,
    shares,
    NORMALIZES: tl.constexpr,
    CHOSEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    row, experts = tl.program_id(0), tl.arange(0, TILE)
    if row >= tl.load(num_rows):
        return
    own = tl.load(scores + row * WIDTH + experts, experts < EXPERTS, other=float("-inf"))
    own = own.to(tl.float32)
    weights = tl.exp(own - tl.max(own))

    # A row of NaN must choose different experts too, or a list would overflow into the next.
    bids = tl.where(experts < EXPERTS, tl.where(weights > 0, weights, 0.0), -1.0)
    ranks = tl.full([TILE], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        is_best = experts == tl.argmax(bids, 0)
        ranks, bids = tl.where(is_best, rank, ranks), tl.where(is_best, -1.0, bids)
    is_chosen, pairs = ranks < CHOSEN, row * CHOSEN + ranks

    # A product, unlike tl.where, lets a score of NaN spoil the row even if it was not chosen.
    weights /= tl.sum(weights * is_chosen if NORMALIZES else weights)
    if scales is not None:
        weights *= load_floats(scales + experts, is_chosen)
    tl.store(shares + pairs, weights, is_chosen)
    places = tl.atomic_add(lengths + experts, 1, is_chosen, sem="relaxed")
    tl.store(lists + experts * tl.num_programs(0) + places, pairs, is_chosen)


@triton.jit(do_not_specialize=["list_stride"])  # So that no step has to wait for the compiler.
def _multiply(
    x,
    matrices,
    biases,
    results,
    lists,
    lengths,
    list_stride,
    IS_GATED: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    LISTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """A gated matrix has OUTPUTS rows for the gate, and then as many for what that gates."""
    # Tiles are numbered through all the lists, so this one follows the lists that end before it.
    tile, experts = tl.program_id(0), tl.arange(0, LISTS)
    num_tiles = (tl.load(lengths + experts, experts < EXPERTS, other=0) + ROWS - 1) // ROWS
    is_before = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    is_pair = places < tl.load(lengths + expert)
    pairs = tl.load(lists + expert * list_stride + places, is_pair, other=0)[:, None]

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix_rows = expert.to(tl.int64) * (2 * OUTPUTS if IS_GATED else OUTPUTS) + columns
    depths = tl.arange(0, DEPTH)
    inputs = x + pairs // PAIRS_PER_INPUT * INPUTS + depths[None, :]
    matrix = matrices + matrix_rows * MATRIX_STRIDE + depths[:, None]
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    up = total
    for base in range(0, INPUTS, DEPTH):
        is_input = base + depths < INPUTS
        own = tl.load(inputs + base, is_pair[:, None] & is_input[None, :], other=0.0)
        inside = is_input[:, None] & (columns < OUTPUTS)
        total = tl.dot(
            own, tl.load(matrix + base, inside, other=0.0), total, input_precision="ieee"
        )
        if IS_GATED:
            up_matrix = tl.load(matrix + OUTPUTS * MATRIX_STRIDE + base, inside, other=0.0)
            up = tl.dot(own, up_matrix, up, input_precision="ieee")

    if biases is not None:
        total += load_floats(biases + matrix_rows, columns < OUTPUTS)
    if IS_GATED:
        if biases is not None:
            up += load_floats(biases + matrix_rows + OUTPUTS, columns < OUTPUTS)
        total = apply_gate(total, up, IS_GELU, SLOPE, LIMIT)
    tl.store(results + pairs * OUTPUTS + columns, total, is_pair[:, None] & (columns < OUTPUTS))


@triton.jit
def _combine(
    results,
    shares,
    weight,
    epsilon,
    shared,
    shared_weight,
    shared_epsilon,
    scores,
    totals,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.arange(0, TILE)
    total, inside = tl.full([TILE], 0.0, tl.float32), columns < SIZE
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        total += tl.load(shares + pair) * load_floats(results + pair * SIZE + columns, inside)
    total = apply_norm(total, weight, epsilon, columns, SIZE)
    if shared is not None:
        own = load_floats(shared + row * SIZE + columns, inside)
        own = apply_norm(own, shared_weight, shared_epsilon, columns, SIZE)
        if scores is not None:
            own /= 1 + tl.exp(-tl.load(scores + (row + 1) * WIDTH - 1).to(tl.float32))
        total += own
    tl.store(totals + row * SIZE + columns, total, inside)

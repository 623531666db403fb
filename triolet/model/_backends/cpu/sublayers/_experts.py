"""A mixture of experts. Rows are grouped by expert, so each chosen one is read once in a step.

A row's result doesn't depend on its place in a group, and its experts are added from the best down.
So it is the same in any company.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from triolet.model._backends.cpu import _products
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op, Routing
from triolet.model._backends.cpu.formats._panels import Floats, share
from triolet.model._backends.cpu.sublayers._elementwise import activate, norm_row
from triolet.model._native import _vector as v
from triolet.model._native._jit import kernel, spliced
from triolet.model._native._vector import LANES


def work(state: KernelState, _: int, phase: Any, item: int) -> None:
    """Do one row's share of a phase, or for `Op.ACTIVATE_EXPERTS`, one place's."""
    mixture, routing = state.mixtures[phase.sublayer], state.routing
    if phase.op == Op.ROUTE:
        _route(mixture, state.vectors, state.out[item], routing.chosen[item], routing.shares[item])
    elif phase.op == Op.COMBINE:
        _combine(state, mixture, item)
    elif phase.op == Op.SPREAD:
        product, places, out = state.products[phase.product], routing.places[item], state.out[item]
        norm_row(
            state.norms[mixture.input_norm], state.vectors, state.hidden[state.live[item]], out
        )
        _products.encode(state.matrices, product, routing.inputs, places[0], out, phase.size)
        for place in places[1 : mixture.num_chosen]:
            _products.copy_row(state.matrices, product, routing.inputs, places[0], place)
    else:
        product, out = state.products[phase.product], routing.out[item]
        activate(state.mlps[mixture.mlp], out)
        _products.encode(state.matrices, product, routing.inputs, item, out, phase.size)


@spliced
def _route(mixture: Any, vectors: Floats, scores: Floats, chosen: Any, shares: Floats) -> None:
    """Choose the experts with the highest scores, which are overwritten. NaN spoils the shares."""
    num_chosen, top, total = mixture.num_chosen, scores[0], np.float32(0)
    shares[num_chosen] = 1
    if mixture.weighs_shared:
        shares[num_chosen] = 1 / (1 + np.exp(-scores[mixture.num_experts]))
    for rank in range(num_chosen):
        best, highest = 0, scores[0]
        for expert in range(mixture.num_experts):
            if scores[expert] > highest:
                best, highest = expert, scores[expert]
        top = top if rank else highest
        chosen[rank], shares[rank], scores[best] = best, np.exp(highest - top), -np.inf
        total += shares[rank]
    if not mixture.normalizes:
        for score in scores[: mixture.num_experts]:
            total += np.exp(score - top)
    for rank in range(num_chosen):
        shares[rank] /= total
        if mixture.expert_scales != NOTHING:
            shares[rank] *= vectors[mixture.expert_scales + chosen[rank]]


@kernel
def assign_places(mixture: Any, routing: Routing, num_rows: int) -> int:
    """Give each expert's rows neighbouring places, cut those into jobs, and count the jobs."""
    next_places, jobs = routing.next_places[: mixture.num_experts], routing.jobs
    for expert in range(len(next_places)):
        next_places[expert] = 0
    for slot in range(num_rows):
        for expert in routing.chosen[slot, : mixture.num_chosen]:
            next_places[expert] += 1
    start = num_jobs = 0
    for expert in range(len(next_places)):
        count, next_places[expert] = next_places[expert], start
        for band in range(_products.count_bands(count)):
            first, rows = share(start, start + count, band, _products.count_bands(count))
            jobs[num_jobs, 0], jobs[num_jobs, 1], jobs[num_jobs, 2] = expert, first, first + rows
            num_jobs += 1
        start += count
    for slot in range(num_rows):
        for rank, expert in enumerate(routing.chosen[slot, : mixture.num_chosen]):
            routing.places[slot, rank] = next_places[expert]
            next_places[expert] += 1
    return num_jobs


@spliced
def _combine(state: KernelState, mixture: Any, slot: int) -> None:
    """Leave the whole result in the row's outputs, where any shared expert has left its own."""
    results, places, shares = (
        state.routing.out,
        state.routing.places[slot],
        state.routing.shares[slot],
    )
    size, total, out = state.header[0].hidden_size, results[places[0]], state.out[slot]
    for i in range(0, size, LANES):
        lanes = v.splat(0)
        for rank in range(mixture.num_chosen):
            lanes = v.fma(v.load(results, (places[rank], i)), v.splat(shares[rank]), lanes)
        v.store(total, i, lanes)
    if mixture.sum_norm != NOTHING:
        norm_row(state.norms[mixture.sum_norm], state.vectors, total, total)
    if mixture.shared_norm != NOTHING:
        norm_row(state.norms[mixture.shared_norm], state.vectors, out, out)
    for i in range(0, size, LANES):
        lanes = v.load(total, i)
        if mixture.has_shared:
            lanes = v.fma(v.load(out, i), v.splat(shares[mixture.num_chosen]), lanes)
        v.store(out, i, lanes)

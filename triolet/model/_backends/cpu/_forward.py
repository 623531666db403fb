"""Takes the team through the phases of a step."""

from __future__ import annotations

from typing import Any

from triolet.model._backends.cpu import _listing, _products, _rows, _team
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu.formats._panels import share
from triolet.model._backends.cpu.sublayers import _attention, _experts
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._llvm import call_at
from triolet.model._native._memory import words_at


def take_part(state: KernelState, member: int, first_phase: int, step: Any) -> bool:
    """Run a step as member 0; or, as another member, help with steps until the team closes.

    Returns False, having computed nothing, if the step would take a kernel out of bounds.
    """
    board = state.board
    if member == 0:
        if not _listing.list_rows(state.header[0], state.rows, state.live, len(state.logits), step):
            return False
        _team.start_step(board)
        _open(state, first_phase)
    while member == 0 or _team.wait_for_step(board, member):
        last_phase = num_done = tries = 0
        while _team.in_step(board):
            phase, item = _team.claim(board, member)
            if item != _team.NO_ITEM:
                if not _listing.all_left(state.header[0]):
                    _work(state, member, state.phases[phase], item)
                last_phase, num_done, tries = phase, num_done + 1, 0
            elif num_done:
                if _team.report(board, num_done):
                    _open(state, last_phase + 1)
                num_done = 0
            else:
                _team.idle(tries)
                tries += 1
        if member == 0:
            break
    return True


@kernel
def _open(state: KernelState, number: int) -> None:
    """Open a phase, or end the step. No other member is at work meanwhile."""
    header, phase = state.header[0], state.phases[number]
    is_recurrent = phase.op == Op.RECUR or phase.op == Op.SETTLE
    if phase.op == Op.ATTEND or is_recurrent or phase.keeps_only_draws:
        longest = len(state.rows)
        if phase.op == Op.ATTEND:
            longest = max(
                1, _attention.ITEM_QUERIES // _group_size(state.attentions[phase.sublayer])
            )
        _listing.select(
            header, state.rows, state.live, state.runs, longest, phase.keeps_only_draws > 0
        )
    num_items = header.num_live
    if phase.op == Op.END:
        num_items = 0
    elif phase.op == Op.ATTEND:
        attention = state.attentions[phase.sublayer]
        # Threads that would have no item take some of a KV head's query heads.
        num_whole = header.num_runs * attention.num_kv_heads
        spare = _team.count_members(state.board) // max(1, num_whole)
        header.num_parts = max(1, min(_group_size(attention), spare))
        num_items = num_whole * header.num_parts
    elif is_recurrent:
        num_items = header.num_runs * state.recurrence.nets[phase.sublayer].num_heads
    elif phase.op == Op.SPREAD:
        mixture = state.mixtures[phase.sublayer]
        header.num_jobs = _experts.assign_places(mixture, state.routing, header.num_live)
    elif phase.op == Op.ACTIVATE_EXPERTS:
        num_items *= state.mixtures[phase.sublayer].num_chosen
    elif _is_product(phase):
        num_rows = header.num_draws if phase.op == Op.LOGITS else header.num_live
        num_bands = (
            header.num_jobs if phase.op == Op.MULTIPLY_EXPERTS else _products.count_bands(num_rows)
        )
        num_items = num_bands * _products.count_strips(state.products[phase.product])
    if num_items == 0 or _listing.all_left(header):
        return _team.end_step(state.board)
    return _team.open_phase(state.board, number, num_items)


@inline
def _is_product(phase: Any) -> bool:
    return bool(phase.op == Op.MULTIPLY or phase.op == Op.MULTIPLY_EXPERTS or phase.op == Op.LOGITS)


@inline
def _group_size(attention: Any) -> int:
    return int(attention.num_heads // attention.num_kv_heads)


@spliced
def _work(state: KernelState, member: int, phase: Any, item: int) -> None:
    if _is_product(phase):
        _products.multiply(state, phase, item)
    elif phase.op == Op.ATTEND:
        _attend(state, member, state.attentions[phase.sublayer], item)
    elif phase.kernel != NOTHING:
        call_at(phase.kernel, state, member, phase, item)
    else:
        _rows.work_on_row(state, phase, item)


@kernel
def _attend(state: KernelState, member: int, attention: Any, number: int) -> None:
    # Neighbouring items have the same KV head, so a shared prefix is read from the CPU's cache.
    header = state.header[0]
    number, part = divmod(number, header.num_parts)
    kv_head, run = divmod(number, header.num_runs)
    first, end = state.runs[run].first, state.runs[run].end
    row, group = state.rows[first], _group_size(attention)
    first_head, num_heads = share(kv_head * group, (kv_head + 1) * group, part, header.num_parts)
    num_sinks = 0 if attention.sinks == NOTHING else attention.num_heads
    item = _attention.AttentionItem(
        position=row.position,
        window=attention.window,
        scale=attention.scale,
        first_head=first_head,
        num_heads=num_heads,
        head_dim=attention.head_dim,
        offset=attention.offset + kv_head * attention.head_words,
        block_words=header.block_words,
        sinks=state.vectors[attention.sinks :][:num_sinks],
    )
    pool = words_at(header.pool, header.num_blocks * header.block_words)
    blocks = words_at(header.blocks, header.blocks_length)[row.first_block :]
    _attention.attend(state.heads[first:end], item, pool, blocks, state.scratch, member)

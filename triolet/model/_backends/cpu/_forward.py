"""Takes the team through the phases of a step, and drops the rows that are no longer wanted."""

from __future__ import annotations

from typing import Any

from triolet._protocol import BLOCK_TOKENS
from triolet.model._backends.cpu import _attention, _products, _rows, _team
from triolet.model._backends.cpu._state import NOTHING, KernelState, Op
from triolet.model._backends.cpu.formats._panels import share
from triolet.model._native._jit import inline, kernel, spliced
from triolet.model._native._memory import address, bytes_at, words_at


def take_part(state: KernelState, member: int, step: Any) -> bool:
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
                    _work(state, member, state.phases[phase], item)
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
    header.left, header.blocks, header.num_spans = address(left), address(blocks), len(left)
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
            row.draw = header.num_draws if position >= end - num_draws else NOTHING
            if not 0 <= row.token < header.vocab_size or row.draw == max_draws:
                return False
            header.num_draws += row.draw != NOTHING
            live[header.num_live] = index
            header.num_live += is_live
            index += 1
        first_block += num_blocks
    return True


@inline
def _all_left(header: Any) -> bool:
    left = bytes_at(header.left, header.num_spans)
    for span in range(len(left)):  # noqa: SIM110  (Numba compiles no generator expressions.)
        if not left[span]:
            return False
    return True


@kernel
def _advance(state: KernelState, finished: int) -> None:
    """Open the next phase, or end the step. No other member is at work meanwhile."""
    header, number = state.header[0], finished + 1
    if number == len(state.phases):
        return _team.end_step(state.board)
    phase = state.phases[number]
    if phase.op == Op.ATTEND:
        attention = state.attentions[phase.sublayer]
        _select(header, attention, state.rows, state.live, state.runs)
        # Threads that would have no item take some of a KV head's query heads.
        num_whole = max(1, header.num_runs * attention.num_kv_heads)
        most = attention.num_heads // attention.num_kv_heads
        header.num_parts = max(1, min(most, _team.count_members(state.board) // num_whole))
        num_items = header.num_runs * attention.num_kv_heads * header.num_parts
    elif phase.op == Op.MULTIPLY or phase.op == Op.LOGITS:
        num_rows = header.num_live if phase.op == Op.MULTIPLY else header.num_draws
        num_items = _products.count_items(state.products[phase.product], num_rows)
    else:
        num_items = header.num_live
    if num_items == 0 or _all_left(header):
        return _team.end_step(state.board)
    return _team.open_phase(state.board, number, num_items)


@kernel
def _select(header: Any, attention: Any, rows: Any, live: Any, runs: Any) -> None:
    """Drop the rows that are no longer wanted, and group the rest into runs."""
    left = bytes_at(header.left, header.num_spans)
    longest = max(1, _attention.ITEM_QUERIES * attention.num_kv_heads // attention.num_heads)
    num_live = num_runs = 0
    span, has_left = -1, False
    for index in live[: header.num_live]:
        is_new = rows[index].span != span
        # Once the last layer has stored its keys and values, only rows that draw matter.
        if attention.is_last and rows[index].draw == NOTHING:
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
def _work(state: KernelState, member: int, phase: Any, item: int) -> None:
    header = state.header[0]
    if phase.op == Op.MULTIPLY or phase.op == Op.LOGITS:
        out, num_rows = state.out, header.num_live
        if phase.op == Op.LOGITS:
            out, num_rows = state.logits, header.num_draws
        product = state.products[phase.product]
        _products.multiply(state, out, product, num_rows, item)
    elif phase.op == Op.ATTEND:
        _attend(state, member, state.attentions[phase.sublayer], item)
    else:
        _rows.work_on_row(state, phase, item)


@kernel
def _attend(state: KernelState, member: int, attention: Any, number: int) -> None:
    # Neighbouring items have the same KV head, so a shared prefix is read from the CPU's cache.
    header = state.header[0]
    number, part = divmod(number, header.num_parts)
    kv_head, run = divmod(number, header.num_runs)
    first, end = state.runs[run, 0], state.runs[run, 1]
    row, group = state.rows[first], attention.num_heads // attention.num_kv_heads
    first_head, num_heads = share(kv_head * group, (kv_head + 1) * group, part, header.num_parts)
    item = _attention.AttentionItem(
        position=row.position,
        window=attention.window,
        scale=attention.scale,
        first_head=first_head,
        num_heads=num_heads,
        head_dim=attention.head_dim,
        offset=attention.offset + kv_head * attention.head_words,
        block_words=header.block_words,
    )
    pool = words_at(header.pool, header.num_blocks * header.block_words)
    blocks = words_at(header.blocks, header.blocks_length)[row.first_block :]
    _attention.attend(state.heads[first:end], item, pool, blocks, state.scratch, member)

"""Lists the rows of a step, and drops those that are no longer wanted."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple

from triolet._protocol import BLOCK_TOKENS, MAX_DRAFT_ROWS, Ids, Step
from triolet.model._backends._media import axis_shifts, embedded_rows
from triolet.model._backends.cpu._state import NOTHING
from triolet.model._native._jit import inline, kernel
from triolet.model._native._memory import address, bytes_at
from triolet.model._spec._architecture import Architecture

_SPAN_NUMBERS = 6


class FlatStep(NamedTuple):
    """A step as kernels read it."""

    spans: Ids  # A few numbers for each.
    tokens: Ids  # Those to compute.
    blocks: Ids
    shifts: Ids  # For each row of a span that has `axis_shifts`, its index and those three.
    embedded: array[int]  # For each run of rows with embeddings, its first, its end and an address.
    left: bytearray


def empty_step(left: bytearray) -> FlatStep:
    return FlatStep(array("i"), array("i"), array("i"), array("i"), array("q"), left)


def flatten(step: Step, model: Architecture) -> FlatStep:
    """The result has addresses within the step, and so must not outlive it."""
    spans, tokens, blocks, shifts, embedded, _ = flat = empty_step(step.left)
    for first, values in embedded_rows(step.spans, model.hidden_size):
        embedded.extend((first, first + len(values), values.ctypes.data))
    for span in step.spans:
        if span.media and model.has_axes:
            for index, own in enumerate(axis_shifts(span).tolist(), len(tokens)):
                shifts.extend((index, *own))
        tokens += span.tokens[span.start :]
        blocks += span.blocks
        end = len(blocks)
        if span.state:
            blocks += (span.state.source if span.start else span.state.target) + span.state.target
        counts = span.num_draws, span.num_drafted, len(span.blocks), len(blocks) - end
        spans.extend((span.start, len(span.tokens), *counts))
    return flat


@kernel
def list_rows(header: Any, rows: Any, live: Any, max_draws: int, step: Any) -> bool:
    """Read what `flatten` made. Return False if it would take a kernel out of bounds."""
    spans, tokens, blocks, shifts, embedded, left = step
    if len(tokens) > len(rows) or len(spans) != _SPAN_NUMBERS * len(left):
        return False
    for block in blocks:
        if not 0 <= block < header.num_blocks:
            return False
    header.left, header.blocks, header.num_spans = address(left), address(blocks), len(left)
    header.blocks_length = len(blocks)
    header.num_live = header.num_draws = index = first_block = num_drafts = 0
    for span in range(len(left)):
        at = _SPAN_NUMBERS * span
        start, end, num_draws, num_drafted = spans[at], spans[at + 1], spans[at + 2], spans[at + 3]
        num_blocks, num_state_blocks = spans[at + 4], spans[at + 5]
        if not 0 <= start <= end - num_draws <= end <= num_blocks * BLOCK_TOKENS:
            return False
        if start < end and num_state_blocks != 2 * header.blocks_per_state:
            return False
        is_live = not left[span]
        for position in range(start, end):
            row = rows[index]
            row.token, row.position, row.is_last = tokens[index], position, position == end - 1
            row.span, row.first_block, row.state = span, first_block, first_block + num_blocks
            row.time = row.top = row.left = row.embedding = 0
            row.draw = header.num_draws if position >= end - num_draws else NOTHING
            row.draft = num_drafts if position >= end - num_drafted else NOTHING
            if not 0 <= row.token < header.vocab_size or row.draw == max_draws:
                return False
            header.num_draws += row.draw != NOTHING
            num_drafts += row.draft != NOTHING
            live[header.num_live] = index
            header.num_live += is_live
            index += 1
        first_block += num_blocks + num_state_blocks
    _note_images(header, rows, shifts, embedded)
    return num_drafts <= MAX_DRAFT_ROWS or not header.blocks_per_state


@inline
def _note_images(header: Any, rows: Any, shifts: Any, embedded: Any) -> None:
    for at in range(0, len(shifts), 4):
        row = rows[shifts[at]]
        row.time, row.top, row.left = shifts[at + 1], shifts[at + 2], shifts[at + 3]
    for at in range(0, len(embedded), 3):
        first, end, start = embedded[at], embedded[at + 1], embedded[at + 2]
        for index in range(first, end):
            rows[index].embedding = start + 4 * header.hidden_size * (index - first)


@inline
def all_left(header: Any) -> bool:
    left = bytes_at(header.left, header.num_spans)
    for span in range(len(left)):  # noqa: SIM110  (Numba compiles no generator expressions.)
        if not left[span]:
            return False
    return True


@kernel
def select(header: Any, rows: Any, live: Any, runs: Any, longest: int, only_draws: bool) -> None:
    """Drop the rows that are no longer wanted, and group the rest into runs up to *longest*."""
    left = bytes_at(header.left, header.num_spans)
    num_live = num_runs = 0
    span, has_left = -1, False
    for slot in range(header.num_live):
        index = live[slot]
        is_new = rows[index].span != span
        if only_draws and rows[index].draw == NOTHING:
            continue
        if is_new:  # A flag is read once, so that a span stays or goes as a whole.
            span, has_left = rows[index].span, left[rows[index].span] != 0
        if has_left:
            continue
        if is_new or index - runs[num_runs - 1].first == longest:
            runs[num_runs].first, runs[num_runs].slot = index, slot
            num_runs += 1
        runs[num_runs - 1].end = index + 1
        live[num_live] = index
        num_live += 1
    header.num_live, header.num_runs = num_live, num_runs

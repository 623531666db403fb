"""Chooses where a hybrid's spans end, so that snapshots are taken where later prompts need them.

A *fork* is a position at which another prompt is likely to go a different way. A snapshot can be
taken only between two spans, and each span costs a read of the weights, so forks are kept few.
For a model with no recurrent layers there are none, and nothing here changes a span.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from triolet._protocol import BLOCK_TOKENS, Ids
from triolet.runtime._cache._state_lease import StateLease
from triolet.runtime._engine._sequence import Sequence

# A fork gets no snapshot if there is one this near before it. Computing so few tokens again costs
# about as much as the extra span would.
NEAR_TOKENS = 24
LONG_INTERVAL = 4096  # A long text has a snapshot this often, for prompts that differ halfway.
SHORT_INTERVAL = 64  # Drafts stop this often, so that a reply's last snapshot is near its end.


def mark_forks(sequence: Sequence, seated: Iterable[Sequence], end_tokens: frozenset[int]) -> None:
    """Find the forks ahead of a sequence that has just got its seat, next to those *seated*."""
    if not isinstance(sequence.lease, StateLease) or sequence.num_missing == 1:
        return
    prompt = sequence.tokens[: sequence.num_prompt_tokens]
    departure, num_branches = sequence.lease.find_departure(sequence.reusable_tokens())
    # An earlier snapshot can't stand in for the one at an image's end, without a pass of the tower.
    needed = {it.last_boundary for it in sequence.supply.images} if sequence.supply else set()
    needed |= {departure} if num_branches > 1 else set()
    sequence.forks, latest = set(), sequence.num_computed
    for position in sorted({*_message_ends(prompt, end_tokens), departure, *needed}):
        if position - latest > (0 if position in needed else NEAR_TOKENS):
            latest = position - position % BLOCK_TOKENS
            sequence.forks.add(latest)
    _share_a_fork(sequence, seated)


def is_at_fork(sequence: Sequence) -> bool:
    return sequence.num_computed in sequence.forks or not sequence.num_computed % LONG_INTERVAL


def tokens_to_fork(sequence: Sequence) -> int:
    """Return how many of the missing tokens one span may compute."""
    if not sequence.lease.can_snapshot:
        return sequence.num_ready
    start = sequence.num_computed
    distances = [fork - start for fork in sequence.forks if fork > start]
    return min(sequence.num_ready, LONG_INTERVAL - start % LONG_INTERVAL, *distances)


def align_chunk(sequence: Sequence, size: int) -> int:
    """Shorten a large chunk of a prompt to end with a block, so that a retry can resume there."""
    if size < SHORT_INTERVAL or not sequence.lease.can_snapshot:
        return size
    return size - (sequence.num_computed + size) % BLOCK_TOKENS


def limit_draft(sequence: Sequence, most: int) -> int:
    """Return how many of *most* drafted tokens may follow the sequence's own."""
    if most > 0 and sequence.lease.can_snapshot:
        return min(most, -len(sequence.tokens) % SHORT_INTERVAL)
    return most


def find_leader(sequence: Sequence, prefilling: Iterable[Sequence]) -> Sequence | None:
    """Return one that is on its way to a snapshot that *sequence* needs, and so should go first.

    A leader is further along, or as far and earlier in *prefilling*, so no two lead each other.
    """
    start, last = sequence.num_computed, sequence.first_draw
    if not (ahead := {fork for fork in sequence.forks if start < fork <= last}):
        return None
    for other in prefilling:
        if other is sequence:
            start += 1  # Those that come after it must be further along.
        elif other.num_computed >= start:
            common = [fork for fork in ahead & other.forks if fork >= other.num_computed]
            if common and _begin_alike(sequence, other, min(common)):
                return other
    return None


def _message_ends(prompt: Ids, end_tokens: frozenset[int]) -> list[int]:
    """Return where the first and the last message end, and the prompt too if it goes well beyond.

    The first message has the system prompt and the tools. What follows the last is not safe, since
    templates write a reply differently once it is history. A chat template closes each message with
    a token that also ends replies, so nothing has to be rendered to find them.
    """
    last = len(prompt) - 1  # One token is always computed.
    # Some models use one token both to begin a text and to end it.
    ends = [index + 1 for index in range(1, last) if prompt[index] in end_tokens]
    has_tail = not ends or last - ends[-1] > BLOCK_TOKENS
    return ends[:1] + ends[-1:] + ([last] if has_tail else [])


def _share_a_fork(sequence: Sequence, seated: Iterable[Sequence]) -> None:
    """Give it a fork in common with the one that is about to compute the most of its tokens."""
    best, position = None, sequence.num_computed + NEAR_TOKENS
    for other in seated:
        if other.num_missing > 1:
            num_common = _count_common(sequence, other, more_than=position)
            if num_common > position and num_common >= other.num_computed:
                best, position = other, num_common
    if best is not None:
        nearest = max(position - NEAR_TOKENS, best.num_computed)
        fork = max((each for each in best.forks if nearest <= each <= position), default=position)
        best.forks.add(fork)
        sequence.forks.add(fork)


def _count_common(sequence: Sequence, other: Sequence, *, more_than: int) -> int:
    """Count the tokens of the whole blocks that the two could share. If they are few, return 0."""
    first = more_than - more_than % BLOCK_TOKENS + BLOCK_TOKENS
    ends = range(first, min(sequence.first_draw + 1, len(other.tokens)), BLOCK_TOKENS)
    if not ends or not _begin_alike(sequence, other, first):
        return 0
    index = bisect.bisect_left(ends, True, key=lambda end: not _begin_alike(sequence, other, end))
    return ends[index - 1]


def _begin_alike(sequence: Sequence, other: Sequence, length: int) -> bool:
    last_block = slice(length - BLOCK_TOKENS, length)  # It tells most pairs apart at little cost.
    return (
        sequence.lease.namespace == other.lease.namespace
        and sequence.tokens[last_block] == other.tokens[last_block]
        and sequence.tokens[:length] == other.tokens[:length]
        and sequence.lease.keys.marks_before(length) == other.lease.keys.marks_before(length)
    )

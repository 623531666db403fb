"""Makes the spans of a step, and shares its spare rows among drafts."""

from __future__ import annotations

from triolet._protocol import DraftRequest, Ids, ScoreRequest, Span, SpanResult, count_accepted
from triolet.runtime._cache._state_lease import StateLease
from triolet.runtime._engine._forks import is_at_fork, limit_draft
from triolet.runtime._engine._sequence import Sequence


def make_span(sequence: Sequence, tokens: Ids, drafting: DraftRequest | None = None) -> Span:
    """Compute *tokens*, which are a start of the sequence's own, or all of those and a draft.

    The span must go into the step, since the lease expects its state to be written.
    """
    first, lease, scoring, state = sequence.first_draw, sequence.lease, None, None
    if sequence.scores is not None:
        scoring = ScoreRequest(
            sequence.scores.num_top, sequence.tokens[first + 1 : len(tokens) + 1]
        )
    if isinstance(lease, StateLease):
        state = lease.begin_span(is_at_fork=is_at_fork(sequence))
    return Span(
        tokens=tokens,
        start=sequence.num_computed,
        blocks=lease.blocks[:],
        num_prompt_tokens=sequence.num_prompt_tokens,
        num_draws=max(0, len(tokens) - first),
        sampling=sequence.sampling,
        scoring=scoring,
        drafting=drafting,
        num_drafted=max(0, len(tokens) - len(sequence.tokens)),
        state=state,
        media=sequence.supply.media if sequence.supply else None,
    )


def decoding_spans(
    decoding: list[Sequence], spare_rows: int, *, has_draft_model: bool
) -> dict[Sequence, Span]:
    """Give each sequence a span for its next token, with a draft or with room for the model's.

    A draft model's steps are shared, so it drafts only if there is a spare row for every sequence.
    """
    share = spare_rows // len(decoding) if has_draft_model and decoding else 0
    spans = {}
    for sequence in decoding:
        spans[sequence], num_rows = _decoding_span(sequence, spare_rows, share)
        spare_rows -= num_rows
    return spans


def _decoding_span(sequence: Sequence, spare_rows: int, share: int) -> tuple[Span, int]:
    """Also return how many of the spare rows it may take. The lease grows to have room for them."""
    tokens = sequence.tokens
    most = limit_draft(sequence, min(spare_rows, sequence.max_length - len(tokens) - 1))
    if most > 0 and sequence.grammar is None:  # A mask is for one position only.
        # A reply's first token must not wait for the draft model to read the prompt.
        model_most = min(most, share) if len(tokens) > sequence.num_prompt_tokens else 0
        found, drafting = sequence.drafter.propose(tokens, most, model_most)
        num_rows = len(found) if drafting is None else drafting.max_tokens
        if sequence.lease.grow(len(tokens) + num_rows):
            return make_span(sequence, tokens + found, drafting), num_rows
    return make_span(sequence, tokens[:]), 0


def state_position(span: Span, result: SpanResult) -> int | None:
    """Return how many tokens the span's new state has taken in, or None if it may hold anything."""
    if result.error is not None:
        return None
    return len(span.tokens) - span.num_drafted + count_accepted(span, result)

"""The draft model reads only what it has computed, whoever else has written to a block."""

from array import array

import attrs

from tests.fakes import FakePair
from tests.model.steps import span, step
from triolet._protocol import BLOCK_TOKENS, DraftRequest

TEXT = list(b"abcdefg" * 20)


def decode(tokens, blocks=0):
    """A span for the last of these tokens, with room for one guess."""
    return attrs.evolve(span(tokens, len(tokens) - 1, blocks), drafting=DraftRequest(1, 0.9))


def test_a_block_from_a_tier_is_read_again():
    pair, other = FakePair(64, 512), [1] * BLOCK_TOKENS
    pair.run(step(span(TEXT[:19])))
    pair.run(step(decode(TEXT[:20])))
    pair.write_block(0, memoryview(array("i", other)))
    pair.run(step(decode([*other, 2])))
    assert pair.steps[pair.draft] == [[20], [17]]
    assert not pair.draft.misreads


def test_only_one_of_two_replies_writes_the_blocks_that_they_share():
    pair, tables = FakePair(64, 512), ([0, 1], [0, 2])
    for blocks in tables:
        pair.run(step(span(TEXT[:19], blocks=blocks)))
    for length in 20, 21:
        pair.run(step(*(decode(TEXT[:length], blocks) for blocks in tables)))
    assert pair.steps[pair.draft] == [[20, 0], [1, 5]]
    assert not pair.draft.misreads


def test_what_an_interrupted_step_wrote_over_is_computed_again():
    """A gap at the start sends the draft model over blocks that it had finished, and it fails."""
    pair = FakePair(64, 512)
    pair.run(step(span(TEXT[:49])))
    pair.run(step(decode(TEXT[:50])))
    pair.write_block(0, memoryview(array("i", TEXT[:BLOCK_TOKENS])))

    def leave(model, own):
        own.left[0] = 1

    pair.before_step = leave
    pair.run(step(decode(TEXT[:51])))
    pair.before_step = lambda model, own: None
    pair.run(step(decode(TEXT[:17], [0, 9])))  # Another reply fills the gap.
    pair.run(step(decode(TEXT[:51])))
    assert pair.steps[pair.draft][-1] == [51 - BLOCK_TOKENS]
    assert not pair.draft.misreads

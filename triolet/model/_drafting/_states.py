"""The states of a draft model that has recurrent layers.

A state can't be rewound after a wrong guess, so no step of the draft model writes over the state
that it reads. The states are a fixed number, in blocks of the draft model's pool that come after
those with the served model's ids. So the runtime knows nothing of them.
"""

from __future__ import annotations

from array import array
from collections.abc import Container, Mapping, Sequence

import attrs

from triolet._protocol import BLOCK_TOKENS, Ids, Model, Span, StateBlocks
from triolet.model._drafting._progress import DraftProgress

MAX_REPLIES = 3  # With more, they would take each other's states, and so none is drafted for.
# Each reply has one state after its own tokens, one after its latest guess, and one being written.
NUM_STATES = 3 * MAX_REPLIES + 3


def count_state_blocks(draft_model: Model) -> int:
    """Return how many more blocks the draft model's pool needs than the served model's."""
    return NUM_STATES * draft_model.blocks_per_state


@attrs.define(eq=False)
class _State:
    blocks: Ids
    tokens: Ids = attrs.field(factory=lambda: array("i"))  # What it has taken in.
    last_block: int | None = None  # The block that has the last of those tokens.
    is_at_fork: bool = False  # Whether other replies may start from it, after its own has gone on.

    def precedes(self, tokens: Ids) -> bool:
        return 0 < len(self.tokens) < len(tokens) and tokens[: len(self.tokens)] == self.tokens


class DraftStates:
    """Finds states by the tokens that they have taken in, and reuses the least valuable ones."""

    def __init__(self, first_block: int, blocks_per_state: int, progress: DraftProgress) -> None:
        starts = range(first_block, first_block + NUM_STATES * blocks_per_state, blocks_per_state)
        # The least valuable comes first.
        self._states = [_State(array("i", range(at, at + blocks_per_state))) for at in starts]
        self._progress = progress

    def find_start(self, tokens: Ids, num_known: int) -> int:
        """Return the position of the deepest state among the first *num_known* tokens, or 0."""
        source = self._deepest(tokens[: num_known + 1])
        return len(source.tokens) if source else 0

    def find_end(self, span: Span, start: int, most: int) -> int:
        """Return how far one step should catch up with a reply, by at most *most* tokens.

        It stops short only at the end of a block, since other replies may rely on all of that.
        """
        ends = self._forks(span, start)
        if start + most < len(span.tokens):
            ends.append(max(start, _round_down(start + most)))
        return min(ends, default=len(span.tokens))

    def assign(self, spans: Mapping[int, Span]) -> dict[int, Span]:
        """Give each span of one step the state at its start, and another to write."""
        sources = {i: self._deepest(span.tokens[: span.start + 1]) for i, span in spans.items()}
        self._states.sort(key=lambda state: state.is_at_fork and state in sources.values())
        targets = (state for state in self._states if state not in sources.values())
        assigned = {}
        for (index, span), target in zip(spans.items(), targets, strict=False):
            target.tokens = array("i")
            target.last_block = span.blocks[(len(span.tokens) - 1) // BLOCK_TOKENS]
            target.is_at_fork = len(span.tokens) in self._forks(span, span.start)
            state = StateBlocks((sources[index] or target).blocks, target.blocks)
            assigned[index] = attrs.evolve(span, state=state)
        return assigned

    def record(self, span: Span, *, is_guess: bool) -> None:
        """Note that a span from `assign` has been computed, and which states that outdates."""
        assert span.state is not None
        target = next(state for state in self._states if state.blocks is span.state.target)
        target.tokens = span.tokens
        if not is_guess:  # A guess may be wrong, so its state stays among the first to go.
            self._states.remove(target)
            self._states.sort(key=lambda state: state.is_at_fork or not state.precedes(span.tokens))
            self._states.append(target)

    def release(self, freed: Container[int]) -> Sequence[int]:
        """Forget the states that end in these freed blocks, and return the blocks of those."""
        dropped = [state for state in self._states if state.last_block in freed]
        for state in dropped:
            state.tokens, state.last_block = array("i"), None
        self._states.sort(key=lambda state: state not in dropped)
        return [block for state in dropped for block in state.blocks]

    def _forks(self, span: Span, start: int) -> list[int]:
        """Return the positions after *start* from which other replies are likely to go on.

        The next turn of a chat differs from just before the prompt's end. And where the keys and
        values that others have computed end, this prompt has parted from theirs.
        """
        forks = span.num_prompt_tokens - BLOCK_TOKENS, self._progress.first_missing(span.blocks)
        return [fork for fork in map(_round_down, forks) if fork >= start + BLOCK_TOKENS]

    def _deepest(self, tokens: Ids) -> _State | None:
        usable = (state for state in self._states if state.precedes(tokens))
        return max(usable, key=lambda state: len(state.tokens), default=None)


def _round_down(position: int) -> int:
    return position - position % BLOCK_TOKENS

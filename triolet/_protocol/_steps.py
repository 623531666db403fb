"""What the runtime asks the model to compute, and what it gets back.

A *step* is one pass through the model. It has a *span* for each reply that it advances. A *draw*
is the choice of one token from the logits at one position. A *draft* is a guess at a reply's next
tokens, which a step checks by drawing after each of them. A *state* is all that a model's recurrent
layers remember of the tokens so far. It has a fixed size, and can't be rewound.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import attrs

BLOCK_TOKENS = 16
"""How many positions' keys and values one block holds, for all layers."""

MAX_DRAFT_ROWS = 12
"""The most positions that a step computes if any of its spans has a draft.

A step this small mostly waits for the weights to arrive, so more rows cost it little. In a larger
one a drafted token costs as much as a real one, and can't pay.
"""

Ids: TypeAlias = "array[int]"
"""Token or block ids, with type code ``i``. They are compact, and NumPy reads them in place."""

Floats: TypeAlias = "array[float]"
"""Numbers with type code ``f``."""

TokenScore: TypeAlias = Sequence[tuple[int, float]]
"""A token with its log-probability, followed by the likeliest tokens in its place with theirs."""


@attrs.frozen(kw_only=True)
class Sampling:
    """Says how to turn logits into a token. The runtime has validated the values.

    They apply in this order: bias, penalties, mask, temperature, top-k, top-p and min-p. The
    repetition penalty looks at the prompt and the reply, and the other two at the reply alone.

    While a reply has fewer than ``min_tokens``, none of ``end_tokens`` is drawn, unless the mask
    allows nothing else.
    """

    temperature: float = 1.0  # 0 is greedy, with ties going to the lowest id.
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # Below 2**64.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()

    @functools.cached_property
    def bias_arrays(self) -> tuple[Ids, array[float]]:
        """The biases' tokens and amounts, packed once and not in every step."""
        return _pack_biases(dict(self.logit_bias))

    @functools.cached_property
    def early_bias_arrays(self) -> tuple[Ids, array[float]]:
        """The same for a reply that may not end yet. Its end tokens get minus infinity."""
        return _pack_biases(dict(self.logit_bias) | dict.fromkeys(self.end_tokens, -math.inf))


def _pack_biases(biases: dict[int, float]) -> tuple[Ids, array[float]]:
    return array("i", biases), array("f", biases.values())


@attrs.frozen(eq=False)
class ScoreRequest:
    """Asks for a `TokenScore` at each of a span's draws, from the logits as the model gave them."""

    num_top: int  # How many of the likeliest tokens to list.
    known: Sequence[int]  # The tokens to score at the first draws. The others score what is drawn.


@attrs.frozen(eq=False)
class DraftRequest:
    """Lets the model add a draft of its own to a span. The span's blocks have room for it."""

    max_tokens: int
    hit_rate: float  # How often its guesses for this reply have lately been right.


@attrs.frozen(eq=False)
class StateBlocks:
    """Says in which blocks a span finds its state, and in which it leaves the new one.

    The two are either the same blocks or have none in common. In the second case the source is only
    read, so other spans of the step may read it too.

    The new state has taken in the span's tokens up to its draft, and then each drafted token for as
    long as those equal the draws before them. If the span leaves or fails, or the step raises, the
    target may hold anything.
    """

    source: Ids  # The state after ``tokens[:start]``. It is not read if the span starts at 0.
    target: Ids


@attrs.frozen
class Tile:
    """Consecutive positions whose embeddings come from an image. They form a grid, row by row."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@attrs.frozen(eq=False)
class Embedded:
    """The embeddings of the positions from `start` to `end`, to use in place of their tokens'."""

    start: int
    end: int
    values: Floats = attrs.field(repr=False)  # [positions, hidden]


@attrs.frozen(eq=False)
class Media:
    """What a span needs to know of the images in its prompt."""

    # All of the prompt's, in order. With three-axis RoPE, each shifts the positions that follow it.
    tiles: Sequence[Tile]
    # In order. They cover each position of a tile that the span computes, and perhaps others.
    embedded: Sequence[Embedded] = ()


@attrs.frozen(eq=False)
class Span:
    """One reply's share of a step: compute ``tokens[start:]``, then draw at its last positions.

    The draw after position ``p`` depends only on ``tokens[: p + 1]``, the images among them,
    ``sampling`` and ``mask``. From position ``start`` on, the blocks may hold anything beforehand,
    NaN included. A span that has no tokens from there on computes nothing.
    """

    tokens: Ids  # The whole sequence so far.
    start: int  # The keys and values of the positions before this one are in the blocks.
    blocks: Ids  # Position p is in blocks[p // BLOCK_TOKENS].
    num_prompt_tokens: int
    num_draws: int  # It is 0 in the middle of a prompt, and above 1 to check a draft.
    sampling: Sampling
    mask: bytes | None = None  # Bit t % 8 of byte t // 8 is set where token t may be drawn.
    scoring: ScoreRequest | None = None
    drafting: DraftRequest | None = None
    num_drafted: int = 0  # How many of the last tokens are a draft.
    state: StateBlocks | None = None  # Only a model with recurrent layers has one.
    media: Media | None = None  # Only a prompt with images has any.


@attrs.frozen(eq=False)
class Step:
    """One pass through the model. The model only reads it.

    Attributes:
        left: A flag for each span, which another thread raises when that span's request leaves.
            Nothing else in a step ever changes.
    """

    spans: tuple[Span, ...]
    left: bytearray


class SpanResult(NamedTuple):
    """What came of one span. It means nothing if the span's flag was raised.

    Attributes:
        tokens: One for each draw, up to the first draw that failed.
        scores: One for each of those tokens, if the span asked for them.
        error: Why a draw failed, if one did. The other spans of the step are not affected.
        draft: The tokens that the model added, if it was asked to. Each of them had one more draw.
    """

    tokens: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()
    error: str | None = None
    draft: Sequence[int] = ()


def count_accepted(span: Span, result: SpanResult) -> int:
    """Count the first tokens of a draft, the span's or the model's, that equal what was drawn."""
    draft = result.draft or span.tokens[len(span.tokens) - span.num_drafted :]
    drawn = result.tokens[max(0, span.num_draws - span.num_drafted - 1) :]
    return sum(itertools.takewhile(bool, map(operator.eq, draft, drawn)))


class BrokenModelError(Exception):
    """The model can never run another step, as when a GPU's context has been poisoned."""


class Model(Protocol):
    """A loaded model with its pool of blocks. One thread at a time calls its methods."""

    @property
    def num_blocks(self) -> int: ...

    @property
    def block_bytes(self) -> int:
        """The size of what `read_block` and `write_block` copy."""

    @property
    def blocks_per_state(self) -> int:
        """How many blocks one state fills. It is 0 for a model with no recurrent layers."""

    @property
    def max_step_tokens(self) -> int:
        """The most positions that one step may compute."""

    @property
    def max_step_draws(self) -> int:
        """The most tokens that one step may draw."""

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""

    @property
    def has_draft_model(self) -> bool:
        """Whether it makes any use of a `DraftRequest`."""

    def run(self, step: Step) -> Sequence[SpanResult]:
        """Return a result for each span.

        It stops working on a span within one layer of its flag, and returns when none is left.

        Raises:
            BrokenModelError: If no later step can work. After any other error, one may.
        """

    def trim(self, blocks: Sequence[int]) -> None:
        """Give the memory of these free blocks back to the operating system."""

    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...

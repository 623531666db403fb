"""All that the runtime and the model know of each other."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs

BLOCK_TOKENS = 16
"""How many positions' keys and values one block holds, for all layers."""

Ids: TypeAlias = "array[int]"
"""Token or block ids, with type code ``i``: compact, and NumPy reads them without a copy."""

Message: TypeAlias = Mapping[str, Any]


@attrs.frozen(kw_only=True)
class Sampling:
    """How to turn logits into a token. The values have been validated.

    The order is: bias, penalties, mask, temperature, top-k, top-p, min-p. The repetition penalty
    looks at the prompt and the reply, the other two at the reply alone.
    """

    temperature: float = 1.0  # 0 is greedy, with ties going to the lowest id.
    top_k: int = 0  # 0 keeps all; never above the vocabulary's size.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # Below 2**64.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @functools.cached_property
    def bias_arrays(self) -> tuple[Ids, array[float]]:
        """The biases' tokens and amounts, packed once and not in every step."""
        tokens = array("i", (token for token, _ in self.logit_bias))
        return tokens, array("f", (amount for _, amount in self.logit_bias))


Score: TypeAlias = Sequence[tuple[int, float]]
"""A token and its log-probability, and then the same for the likeliest tokens in its place."""


@attrs.frozen(eq=False)
class Scoring:
    """Asks for a `Score` at each of a span's draws, from the logits as the model gave them."""

    num_top: int
    known: Sequence[int]  # The tokens to score at the first draws. The others score what is drawn.
    scores: list[Score] = attrs.field(factory=list)  # Filled by the model.


@attrs.frozen(eq=False)
class Span:
    """One sequence's share of a step: compute ``tokens[start:]``, then draw at its last positions.

    The draw after position ``p`` depends only on ``tokens[: p + 1]``, ``sampling`` and ``mask``.
    Slots of ``blocks`` from ``start`` on may hold anything, NaN included.
    """

    tokens: Ids  # The whole sequence so far.
    start: int  # Keys and values of the positions before this one are in the blocks.
    blocks: Ids  # Position p is in blocks[p // BLOCK_TOKENS].
    num_prompt_tokens: int
    num_draws: int  # 0 in the middle of a prompt; above 1 to check a draft.
    sampling: Sampling
    # Bit t % 8 of byte t // 8 is set where token t may be drawn. A function, so that the work of
    # making it falls to the model's thread.
    mask: Callable[[], bytes] | None = None
    scoring: Scoring | None = None


@attrs.frozen(eq=False)
class Step:
    """One pass through the model."""

    spans: tuple[Span, ...]
    left: bytearray  # One flag a span, raised from another thread when its request leaves.


class Model(Protocol):
    """A loaded model with its pool of KV blocks. One thread at a time calls its methods."""

    @property
    def num_blocks(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def max_step_tokens(self) -> int:
        """The most positions that one step may compute."""

    @property
    def max_step_draws(self) -> int:
        """The most tokens that one step may draw."""

    @property
    def attention_break_even(self) -> int:
        """The position at which a token's attention is as much work as its matrix products."""

    def run(self, step: Step) -> Sequence[Sequence[int]]:
        """Return each span's draws, which mean nothing for a span whose flag was raised.

        Stops working on a span within one layer of its flag, and returns when none is left.
        """

    def trim(self, blocks: Sequence[int]) -> None:
        """Give the memory of these free blocks back to the operating system."""

    def read_block(self, block: int, into: memoryview) -> None: ...

    def write_block(self, block: int, data: memoryview) -> None: ...


THOUGHT_OPENER, THOUGHT_CLOSER = "<think>", "</think>"


@attrs.frozen(kw_only=True)
class CallFormat:
    """How a model writes calls: JSON objects with a name and arguments, inside some markup."""

    opener: str
    closer: str = ""
    is_bare: bool = False  # Whether a call that begins the reply needs no opener.
    # The spelling that it was trained on.
    before: str = ""
    between: str
    after: str = ""
    arguments_key: str = "arguments"


@attrs.frozen(kw_only=True)
class Chat:
    """Checked messages and tools in OpenAI's shape, but with arguments as objects."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = attrs.field(factory=dict)  # For the template.
    continues: bool = False  # Whether the reply goes on with the last message.


@attrs.frozen(kw_only=True)
class Constraint:
    """What a reply may be: text that fits one of the first three, if any is set, or else calls."""

    schema: str | None = None  # As JSON, like those of the tools.
    regex: str | None = None
    choices: tuple[str, ...] = ()
    tools: tuple[tuple[str, str], ...] = ()  # Each name, and the schema of its arguments.
    must_call: bool = False
    max_calls: int = 1
    in_thought: bool = False  # Whether the prompt has opened a thought, which comes first.


class Grammar(Protocol):
    """A reply's place in a constraint."""

    @property
    def error(self) -> str:
        """Why it is unusable, or nothing."""

    @property
    def needs_more_states(self) -> bool: ...

    @property
    def is_complete(self) -> bool: ...

    def mask(self) -> bytes:
        """As for `Span`. It never allows nothing, so an error can't fail a whole step."""

    def accept(self, token: int) -> bool:
        """Move on by a token that the mask allowed, unless there is an error."""


class Tokenizer(Protocol):
    """Text to tokens and back, and the model's habits in text. Safe to call from any thread."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def call_format(self) -> CallFormat: ...

    @property
    def thinks(self) -> bool: ...

    @property
    def adds_space(self) -> bool:
        """Whether a message's first token has a space that is not part of its text."""

    def encode(self, prompt: str | Chat, limit: int) -> Sequence[int] | None:
        """Tokenize raw text or a chat; may give up, with None, once it is over *limit* tokens.

        Raises:
            InvalidRequestError: If there is no chat template, or it refuses the messages.
        """

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a reply, which is nothing for a control token."""

    def spell(self, token: int) -> bytes:
        """As `token_bytes`, but a control token is spelled out."""

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        """A command and its input, which fails unless it is safe to `compile` the constraint."""

    def compile(self, constraint: Constraint, max_states: int) -> Grammar:
        """Slow, but without the GIL. A state takes up to about 1 kB."""

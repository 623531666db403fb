"""All that the runtime and the model know of each other."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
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
    mask: bytes | None = None  # Bit t % 8 of byte t // 8 is set where token t may be drawn.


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


class Tokenizer(Protocol):
    """Text to tokens and back. Safe to call from any thread."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    def encode(self, prompt: str | Sequence[Message], limit: int) -> Sequence[int] | None:
        """Tokenize raw text or a chat; may give up, with None, once it is over *limit* tokens.

        Raises:
            InvalidRequestError: If there is no chat template, or it refuses the messages.
        """

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a reply, which is nothing for a control token."""

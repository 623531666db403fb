"""How text and chats become tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs

from triolet._protocol._chores import Allowance
from triolet._protocol._grammars import Constraint, Grammar
from triolet._protocol._markup import ReplyFormat
from triolet._protocol._steps import Ids

Message: TypeAlias = Mapping[str, Any]

MAX_IMAGES = 512  # In one chat.
IMAGE_MARK = re.compile("[\ud900-\udaff]")  # These are surrogates, which are in no valid text.


def image_mark(number: int) -> str:
    """Return the character that stands for the image with this number in a message's text."""
    return chr(0xD900 + number)


@attrs.frozen(kw_only=True)
class Chat:
    """Holds checked messages and tools in OpenAI's shape, but with arguments as objects.

    A message's content is always text, with an `image_mark` wherever it had an image.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = attrs.field(factory=dict)  # For the template.
    continues: bool = False  # Whether the reply goes on with the last message.
    reasoning_effort: str | None = None  # One of `_checks.EFFORTS`, or None for the default.
    num_images: int = 0


@attrs.frozen
class FillInFormat:
    """Describes how a model is asked for the text that belongs between a prefix and a suffix."""

    layout: str  # A raw prompt, with the fields ``{prefix}`` and ``{suffix}``.
    end_tokens: frozenset[int]  # Those that end such a text, beside the usual ones.


class Tokenizer(Protocol):
    """Turns text into tokens and back, and knows the model's habits. Any thread may call it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def reply_format(self) -> ReplyFormat: ...

    @property
    def fill_in(self) -> FillInFormat | None: ...

    @property
    def adds_space(self) -> bool:
        """Whether a message's first token has a space that is not part of its text."""

    def encode(self, prompt: str | Chat, limit: int, allowance: Allowance) -> Ids | None:
        """Tokenize raw text or a chat. Return None as soon as it is known to be over *limit*.

        The image with the number ``n`` becomes the one token ``~n``, which is negative.

        Raises:
            InvalidRequestError: If there is no chat template, or it refuses the messages.
        """

    def token_bytes(self, token: int) -> bytes:
        """Return what the token adds to a reply, which is nothing for a control token."""

    def spell(self, token: int) -> bytes:
        """Return the same as `token_bytes`, but with a control token spelled out."""

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        """Return a command and its input, to try the constraint in a process of its own.

        If `compile` is safe to call, the command prints how many bytes it took. If not, it prints
        nothing, or dies of a signal that its own work brought on. Any other end is a fault.

        Raises:
            InvalidRequestError: If a tool's schema can't be enforced in the model's format.
        """

    def compile(self, constraint: Constraint, max_states: int) -> Grammar:
        """Compile a grammar, slowly but without the GIL. A state takes up to about 1 kB.

        Raises:
            InvalidRequestError: If a grammar in GBNF can't be read.
        """

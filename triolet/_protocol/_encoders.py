"""What the runtime asks of an encoder: a network that reads its input once and keeps nothing.

An *item* is what becomes one result, such as a text, or a tile of an image. Its ``len`` is its
number of tokens. A *pass* takes a batch of items through all of the encoder's layers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Protocol, TypeVar

import attrs

from triolet._protocol._chores import Allowance
from triolet._protocol._steps import Floats, Ids

Item = TypeVar("Item", bound=Sized, contravariant=True)


class Encoder(Protocol[Item]):
    """A loaded encoder. Only the model's thread calls `encode`."""

    @property
    def max_tokens(self) -> int:
        """The length of the longest item."""

    @property
    def batch_tokens(self) -> int:
        """The most tokens in a pass of several items, each padded to the length of the longest.

        With 0 every item is encoded alone, so that no other item changes how it is rounded.
        """

    def pass_bytes(self, num_tokens: int) -> int:
        """Return the most memory that a pass of this many tokens takes, padding included."""

    def encode(self, items: Sequence[Item], pause: Callable[[], None]) -> Sequence[Floats]:
        """Run one pass, and return a result for each item.

        It calls *pause* at least once in each layer. That function may run steps and other passes,
        also of this encoder, before it returns. If it raises, the pass must let that through.
        """


@attrs.frozen(eq=False)
class TextItem:
    """One text to embed, or one query and document to score, with all special tokens in place."""

    tokens: Ids
    segments: bytes = b""  # Which text of a pair each token belongs to, if the model asks.
    num_unpooled: int = 0  # How many of the first tokens the pooling leaves out.
    dimensions: int | None = None  # How many of the result's first numbers to keep.

    def __len__(self) -> int:
        return len(self.tokens)


class TextSplitter(Protocol):
    """Makes the items of a text encoder. Any thread may call it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def prompts(self) -> Mapping[str, str]:
        """The texts that the model was trained to have before its input, by their names."""

    @property
    def num_special(self) -> int:
        """How many tokens `join` adds."""

    def split(
        self, text: str, prompt: str | None, limit: int, param: str, allowance: Allowance
    ) -> Ids:
        """Return the tokens of *text*, but stop at one more than *limit*.

        Args:
            prompt: What to put before it, or None for the model's default.
            param: What an error blames.
        """

    def join(self, parts: Sequence[Ids], prompt: str | None) -> TextItem:
        """Put special tokens around the tokens of one text, or those of a query and a document."""


@attrs.frozen(kw_only=True, eq=False)
class TextEncoder:
    """An embedding model or a rerank model."""

    name: str
    splitter: TextSplitter
    encoder: Encoder[TextItem]
    dimensions: int  # Of a result. A rerank model has one.

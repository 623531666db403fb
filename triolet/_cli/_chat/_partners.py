"""What a chat needs of whatever answers it, and a model in this process that gives that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import attrs

from triolet import sync
from triolet._cli._chat._printing import note
from triolet._open import open_with_settings
from triolet._protocol import Message
from triolet._settings import RuntimeSettings
from triolet.runtime._input._options import Options


@attrs.frozen
class Piece:
    """The next part of a reply.

    Attributes:
        is_cut: Whether the reply ends here for lack of room, and not because it is whole.
        is_context_full: Whether the prompt and the reply so far fill the model's context.
    """

    text: str = ""
    reasoning: str = ""
    is_cut: bool = False
    is_context_full: bool = False


class Partner(Protocol):
    """Answers a chat, and remembers nothing of it."""

    @property
    def name(self) -> str: ...

    @property
    def sees_images(self) -> bool: ...

    def stream(
        self, messages: Sequence[Message], options: Options
    ) -> AbstractContextManager[Iterator[Piece]]:
        """Reply for as long as the ``with`` is open. Leaving it in any way frees the request.

        Raises:
            RequestTooLargeError: On entry, if fewer messages might fit.
            TrioletError: If there is no whole reply for any other reason.
        """


@contextmanager
def open_local(model: str, settings: RuntimeSettings, system: str | None) -> Iterator[Partner]:
    """Load *model*. Its runtime has a thread of its own, so it is not held up while one types."""
    note(f"Loading {model} ...")
    with sync._OpeningRuntime(open_with_settings(model, settings, owns_process=True)) as runtime:
        # A model that can't chat should fail now, and not after a message has been typed.
        opening = runtime.conversation(system).transcript
        runtime.prepare([*opening, {"role": "user", "content": "Hi"}])
        yield _LocalPartner(runtime)


@attrs.frozen
class _LocalPartner:
    _runtime: sync.Runtime

    @property
    def name(self) -> str:
        return self._runtime.model

    @property
    def sees_images(self) -> bool:
        return self._runtime.limits.max_image_tokens > 0

    @contextmanager
    def stream(self, messages: Sequence[Message], options: Options) -> Iterator[Iterator[Piece]]:
        with self._runtime.stream(messages, **options) as stream:
            yield self._read(stream)

    def _read(self, stream: sync.Stream) -> Iterator[Piece]:
        for chunk in stream:
            yield Piece(chunk.text, chunk.reasoning, is_cut=chunk.finish_reason == "length")
        yield Piece(is_context_full=stream.usage.total_tokens >= self._runtime.limits.max_context)

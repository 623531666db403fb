"""The turns of a chat, whoever answers it and wherever its messages come from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triolet._cli._chat._images import read_image
from triolet._cli._chat._partners import Partner, Piece
from triolet._cli._chat._printing import note, show
from triolet._errors import InvalidRequestError, RequestTooLargeError, TrioletError
from triolet._protocol import Message
from triolet._settings import flag
from triolet.runtime._input._options import Options


class Session:
    """Keeps the turns so far, and forgets the oldest when the context is full.

    Attributes:
        images: The files that will go with the next message, each with its part of it.
    """

    def __init__(self, partner: Partner, options: Options, system: str | None) -> None:
        self._partner = partner
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self.images: list[tuple[Path, dict[str, Any]]] = []

    def clear(self) -> None:
        self._turns, self.images = [], []

    def attach(self, paths: Sequence[Path]) -> None:
        """Add all of these pictures to the next message, or raise and add none."""
        if paths and not self._partner.sees_images:
            raise TrioletError(f"{self._partner.name} can't see images; choose a model that can")
        self.images += [(path, read_image(path)) for path in paths]

    def reply(self, text: str) -> None:
        """Print the reply to *text*, leaving out as many old turns as it takes to fit.

        If the reply doesn't end, by an error or by Ctrl-C, the session stays as it was.
        """
        parts = [part for _, part in self.images]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        question, turns = {"role": "user", "content": content}, self._turns
        while True:
            messages = [*self._opening, *turns, question]
            try:
                with (
                    self._naming_files(f"messages[{len(messages) - 1}]"),
                    self._partner.stream(messages, self._options) as stream,
                ):
                    if num_dropped := len(self._turns) - len(turns):
                        note(f"The context is full: dropped the oldest {num_dropped} messages.")
                    pieces = _print(stream)
                break
            except RequestTooLargeError:
                if not turns:
                    raise
                turns = turns[len(turns) - len(turns) // 4 * 2 :]  # The newer half, in whole turns.
        self._turns, self.images = [*turns, question, _as_message(pieces)], []
        if any(piece.is_cut for piece in pieces):
            is_full = any(piece.is_context_full for piece in pieces)
            is_asked = "max_tokens" in self._options
            limit = "--max-tokens" if is_asked else "the model's own limit; see --max-tokens"
            note(f"Cut off at {'the end of the context' if is_full else limit}.")

    @contextmanager
    def _naming_files(self, question: str) -> Iterator[None]:
        """An error knows an image only by its place in the message that is called *question*."""
        try:
            yield
        except InvalidRequestError as error:
            for index, (path, _) in enumerate(self.images):
                if error.param == f"{question}.content[{index}]":
                    error.args = (str(error).replace(error.param, str(path)),)
            raise


def describe_error(error: TrioletError) -> str:
    """Give its message, in which an option has the name of its flag."""
    if isinstance(error, InvalidRequestError) and error.param in Options.__optional_keys__:
        return str(error).replace(error.param, flag(error.param), 1)
    return str(error)


def _print(stream: Iterator[Piece]) -> list[Piece]:
    pieces, is_thinking = [], False
    try:
        for piece in stream:
            pieces.append(piece)
            if piece.reasoning:
                note(piece.reasoning, ends_line=False)
                is_thinking = True
            if piece.text:
                if is_thinking:
                    note("\n")
                show(piece.text)
                is_thinking = False
    finally:
        show("\n")
    return pieces


def _as_message(pieces: Sequence[Piece]) -> Message:
    message = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
    thought = "".join(piece.reasoning for piece in pieces)
    return message | {"reasoning_content": thought} if thought else message

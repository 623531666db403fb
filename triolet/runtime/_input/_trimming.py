"""The options that take tokens away from a prompt once it has been tokenized."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from triolet._checks import check_integer, check_switch
from triolet._errors import InvalidRequestError
from triolet._protocol import Allowance, Ids, Tokenizer

_NO_LIMIT = 2**31  # The workspace still bounds how long a text may be.
_MAX_WRAPPING = 64


@attrs.frozen
class Trimming:
    """Says what to remove. The *wrapping* is the start and end tokens put around any text."""

    drops_wrapping: bool
    num_kept: int | None  # How many of the last tokens stay, or None for all.

    @classmethod
    def read(cls, options: Mapping[str, Any], capacity: int, *, is_text: bool) -> Trimming:
        """Only text is wrapped, since a chat's template writes its own start token."""
        is_wrapped = check_switch("add_special_tokens", options.get("add_special_tokens", True))
        name = "truncate_prompt_tokens"
        num_kept = check_integer(name, options[name], -1) if name in options else None
        if num_kept == 0:
            message = f"{name} is 0, which would leave no prompt; use -1 to keep all that fits"
            raise InvalidRequestError(message, name)
        if num_kept == -1:
            num_new = check_integer("max_tokens", options.get("max_tokens", 1), 0)
            num_kept = capacity - (num_new if 0 < num_new < capacity else 1)
        return cls(is_text and not is_wrapped, num_kept)

    def limit_before(self, limit: int) -> int:
        """How many tokens a prompt may have beforehand, if it may have *limit* afterwards."""
        if self.num_kept is not None and self.num_kept <= limit:
            return _NO_LIMIT
        return limit + _MAX_WRAPPING * self.drops_wrapping

    def apply(self, tokens: Ids, tokenizer: Tokenizer, allowance: Allowance) -> Ids:
        """A prompt that is cut keeps its start token, without which many models write nonsense."""
        if not self.drops_wrapping and self.num_kept is None:
            return tokens
        before, after = _find_wrapping(tokenizer, allowance)
        num_start = len(before) if tokens[: len(before)] == before else 0
        if self.drops_wrapping:
            num_end = len(after) if tokens[len(tokens) - len(after) :] == after else 0
            del tokens[len(tokens) - num_end :], tokens[:num_start]
            num_start = 0
        if self.num_kept is not None and len(tokens) > self.num_kept:
            num_start = min(num_start, self.num_kept - 1)
            del tokens[num_start : len(tokens) - (self.num_kept - num_start)]
        return tokens

    def check_keeps_all(self) -> None:
        """Refuse to cut a prompt that has images, since half of an image means nothing."""
        if self.num_kept is not None:
            name = "truncate_prompt_tokens"
            message = (
                f"{name} can't be used on a prompt that has images; leave out messages instead"
            )
            raise InvalidRequestError(message, name)


def _find_wrapping(tokenizer: Tokenizer, allowance: Allowance) -> tuple[Ids, Ids]:
    """Return the tokens that go before any text, and those that go after it."""
    wrapping, sample = (tokenizer.encode(text, _NO_LIMIT, allowance) for text in ("", "a"))
    assert wrapping is not None
    assert sample is not None
    middle = next((i for i, token in enumerate(wrapping) if sample[i] != token), len(wrapping))
    return wrapping[:middle], wrapping[middle:]

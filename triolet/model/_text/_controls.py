"""Keeps a control token that a user has spelled out from becoming one."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tokenizers

from triolet._protocol import Allowance
from triolet.model._text._builder import join

# Surrogates are in no valid text, so they can mark the places where a user spelled a control token.
# A template may escape them, as `repr` does. They are random, so that no text has that either.
_MARK = "".join(chr(0xDC00 + secrets.randbelow(0x400)) for _ in range(4))
_ESCAPED_MARK = ascii(_MARK).strip("'")
_SLICE = 8192  # Characters searched at a time.
_ENTRY_BYTES = 48  # For an item of a list or an object that is copied.


class ControlGuard:
    """Tells the template's control tokens from those in a user's text.

    The user's spellings are marked before the template runs. Afterwards the template's own get
    secret aliases, and the text goes through a twin of the tokenizer that knows only those.

    Attributes:
        twin: That tokenizer.
        true_ids: For each added token of the twin, its id in the model's vocabulary.
    """

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self.twin = tokenizers.Tokenizer(inner.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(inner, stage) is not None:
                setattr(self.twin, stage, getattr(inner, stage))
        added, secret = inner.get_added_tokens_decoder(), secrets.token_hex(8)
        self._aliases = {
            token.content: f"<{secret}{index}>" for index, token in added.items() if token.special
        }
        twins = {
            index: tokenizers.AddedToken(
                self._aliases.get(token.content, token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for index, token in added.items()
        }
        self.twin.add_tokens(list(twins.values()))
        self.true_ids = {self.twin.token_to_id(twin.content): i for i, twin in twins.items()}
        spelling = _any_of(self._aliases) if self._aliases else "(?!)"
        self._spelling = re.compile(spelling)
        self._first_letter = re.compile(f"(?={spelling}).", re.DOTALL)
        self._spelling_or_mark = re.compile(f"{spelling}|[{_MARK}]|{re.escape(_ESCAPED_MARK)}")
        self._longest = max(map(len, [*self._aliases, _ESCAPED_MARK]))

    def mark(self, value: Any, allowance: Allowance) -> Any:
        """Return a copy of a JSON value, with the spellings in all of its strings marked."""
        allowance.pause()
        if isinstance(value, str):
            if not any(self._find(self._spelling, value, allowance)):
                return value
            return self._replace(self._first_letter, lambda text: text + _MARK, value, allowance)
        if isinstance(value, Mapping):
            allowance.reserve(_ENTRY_BYTES * (4 + len(value)))
            return {self.mark(k, allowance): self.mark(v, allowance) for k, v in value.items()}
        if isinstance(value, list | tuple):
            allowance.reserve(_ENTRY_BYTES * 2 + 9 * len(value))
            return [self.mark(each, allowance) for each in value]
        return value

    def for_twin(self, text: str, allowance: Allowance) -> str | None:
        """Prepare a template's output for the twin. Return None if it has no need of the twin."""
        if not any(each in text for each in (*_MARK, _ESCAPED_MARK)):  # It may have cut a mark.
            return None
        return self._replace(
            self._spelling_or_mark, lambda found: self._aliases.get(found, ""), text, allowance
        )

    def _replace(
        self,
        pattern: re.Pattern[str],
        change: Callable[[str], str],
        text: str,
        allowance: Allowance,
    ) -> str:
        def pieces() -> Iterator[str]:
            end = 0
            for match in self._find(pattern, text, allowance):
                yield text[end : match.start()]
                yield change(match[0])
                end = match.end()
            yield text[end:]

        return join(pieces(), allowance)

    def _find(
        self, pattern: re.Pattern[str], text: str, allowance: Allowance
    ) -> Iterator[re.Match[str]]:
        """Search a slice at a time, since a search holds the GIL."""
        position = 0
        while position < len(text):
            end = position + _SLICE
            for match in pattern.finditer(text, position, end + self._longest):
                if match.start() < end:
                    yield match
                    position = match.end()
            position = max(position, end)
            allowance.pause()


def _any_of(strings: Iterable[str]) -> str:
    """Return a pattern for the longest of them. It is a trie, so thousands take no longer."""
    ordered, branches = sorted(strings), []
    for letter, group in itertools.groupby(filter(None, ordered), lambda each: each[0]):
        branches.append(re.escape(letter) + _any_of(each[1:] for each in group))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if ordered[0] == "" else "")

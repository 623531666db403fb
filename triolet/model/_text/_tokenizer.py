"""Text and chats to tokens, and tokens to bytes."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import tokenizers

from triolet._errors import InvalidRequestError
from triolet._protocol import THOUGHT_CLOSER, Chat, Constraint, Grammar
from triolet.model._text._calls import HERMES
from triolet.model._text._grammar import GrammarCompiler
from triolet.model._text._template import ChatTemplate
from triolet.model._text._vocabulary import Vocabulary

# Tokenizing takes some hundred bytes for each token, so long text is first counted in slices.
SLICE_CHARACTERS = 16_384
# A surrogate is in no valid text, so it can mark the places where a user spelled a control token.
_MARK = "\ud800"


class _ControlGuard:
    """Keeps a control token that a user has spelled out from becoming one.

    The user's spellings are marked before the template runs. Afterwards the template's own get
    secret aliases, and the text goes through a twin of the tokenizer that knows only those.
    """

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self._inner = inner
        self._twin = tokenizers.Tokenizer(inner.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(inner, stage) is not None:
                setattr(self._twin, stage, getattr(inner, stage))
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
        self._twin.add_tokens(list(twins.values()))
        self._ids = {self._twin.token_to_id(each.content): index for index, each in twins.items()}
        self._spelling = re.compile(_any_of(self._aliases))
        self._start = re.compile(f"(?={self._spelling.pattern})(.)", re.DOTALL)

    def mark(self, value: Any) -> Any:
        """Mark the spellings in every string of a JSON value."""
        if isinstance(value, str) and self._spelling.search(value):
            return self._start.sub(rf"\1{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.mark(key): self.mark(each) for key, each in value.items()}
        return list(map(self.mark, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        if _MARK not in text:
            return _encode(self._inner, text)
        text = self._spelling.sub(lambda match: self._aliases[match[0]], text).replace(_MARK, "")
        return [self._ids.get(token, token) for token in _encode(self._twin, text)]


class Tokenizer:
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        template: ChatTemplate | None,
        vocab_size: int,
        end_tokens: frozenset[int],
    ) -> None:
        self.vocab_size = vocab_size
        self.end_tokens = end_tokens
        self.call_format = template.call_format if template else HERMES
        self.thinks = inner.token_to_id(THOUGHT_CLOSER) is not None or bool(
            template and template.thinks
        )
        self._inner = inner
        self._template = template
        self._controls = _ControlGuard(inner)
        self._vocabulary = Vocabulary(inner, vocab_size)
        self._longest, self.adds_space = self._vocabulary.longest, self._vocabulary.adds_space
        self._compiler = GrammarCompiler(self._vocabulary.token_bytes, end_tokens, self.call_format)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes[token]

    def spell(self, token: int) -> bytes:
        return self._vocabulary.spell(token)

    def trial(self, constraint: Constraint, max_bytes: int) -> tuple[Sequence[str], bytes]:
        return self._compiler.trial(constraint, max_bytes)

    def compile(self, constraint: Constraint, max_states: int) -> Grammar:
        return self._compiler.compile(constraint, max_states)

    def encode(self, prompt: str | Chat, limit: int) -> Sequence[int] | None:
        if isinstance(prompt, str):
            if self._is_over(prompt, limit):
                return None
            return self._known(_encode(self._inner, prompt, add_special_tokens=True), "prompt")
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template; send a plain prompt, use an instruct model, "
                "or pass --chat-template",
                "messages",
            )
        fields = attrs.asdict(prompt, recurse=False)
        if _count_characters(fields) > limit * self._longest:
            return None
        text = self._template.render(Chat(**self._controls.mark(fields)))
        if self._is_over(text.replace(_MARK, ""), limit):
            return None
        return self._known(self._controls.encode(text), "messages")

    def _is_over(self, text: str, limit: int) -> bool:
        if len(text) <= SLICE_CHARACTERS:
            return False
        if len(text) > limit * self._longest:
            return True
        count = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            # A cut through a token makes a few more than the whole has.
            count += len(_encode(self._inner, text[start : start + SLICE_CHARACTERS])) - 16
            if count > limit:
                return True
        return False

    def _known(self, tokens: list[int], param: str) -> list[int]:
        if (highest := max(tokens, default=0)) >= self.vocab_size:
            name = self._inner.id_to_token(highest)
            raise InvalidRequestError(f"the model has no embedding for the token {name!r}", param)
        return tokens


def _encode(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call releases the GIL, and the single one doesn't.
    return list(inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _count_characters(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_count_characters, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return sum(map(_count_characters, value))
    return len(value) if isinstance(value, str) else 0


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"

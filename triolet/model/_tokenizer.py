"""Text and chats to tokens, and tokens to bytes."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from triolet._errors import InvalidRequestError, StartupError
from triolet._protocol import Message
from triolet.model._template import ChatTemplate, load_template

# Tokenizing takes some hundred bytes for each token, so long text is first counted in slices.
SLICE_CHARACTERS = 16_384
# A surrogate is in no valid text, so it can mark the places where a user spelled a control token.
_MARK = "\ud800"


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
        self._inner = inner
        self._template = template
        added = inner.get_added_tokens_decoder()
        self._controls = _ControlGuard(inner)

        to_bytes = _byte_reader(inner)
        self._bytes = [to_bytes(inner.id_to_token(index) or "") for index in range(vocab_size)]
        for index, token in added.items():
            if index < vocab_size:
                self._bytes[index] = b"" if token.special else token.content.encode()
        self._longest = max(map(len, [*self._bytes, *map(str, added.values())]))

    def token_bytes(self, token: int) -> bytes:
        return self._bytes[token]

    def encode(self, prompt: str | Sequence[Message], limit: int) -> Sequence[int] | None:
        if isinstance(prompt, str):
            if self._is_over(prompt, limit):
                return None
            return self._known(_encode(self._inner, prompt, add_special_tokens=True), "prompt")
        if self._template is None:
            raise InvalidRequestError(
                "this model has no chat template; send a plain prompt, or use an instruct model",
                "messages",
            )
        if sum(len(text) for each in prompt for text in each.values()) > limit * self._longest:
            return None
        marked = [{key: self._controls.mark(text) for key, text in each.items()} for each in prompt]
        text = self._template.render(marked)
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

    def mark(self, text: str) -> str:
        return self._start.sub(rf"\1{_MARK}", text) if self._spelling.search(text) else text

    def encode(self, text: str) -> list[int]:
        if _MARK not in text:
            return _encode(self._inner, text)
        text = self._spelling.sub(lambda match: self._aliases[match[0]], text).replace(_MARK, "")
        return [self._ids.get(token, token) for token in _encode(self._twin, text)]


def load_tokenizer(folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> Tokenizer:
    file = folder / "tokenizer.json"
    try:
        inner = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(
            f"can't read {file}: {error}; download the model again, or save its tokenizer there"
        ) from None
    inner.no_truncation()
    inner.no_padding()
    config = _read_json(folder / "special_tokens_map.json") | _read_json(
        folder / "tokenizer_config.json"
    )
    end = config.get("eos_token")
    end_token = inner.token_to_id(end["content"] if isinstance(end, dict) else end or "")
    if end_token is not None:
        end_tokens |= {end_token}
    return Tokenizer(inner, load_template(folder, config), vocab_size, end_tokens)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"can't read {file}: {error}; download the model again") from None


def _encode(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call releases the GIL, and the single one doesn't.
    return list(inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _byte_reader(inner: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    """How this vocabulary spells bytes."""
    if inner.decoder is not None and b'"ByteLevel"' in inner.decoder.__getstate__():
        # Printable Latin-1 stands for itself, and the other bytes follow from U+0100 in order.
        hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        table = {0x100 + index: byte for index, byte in enumerate(hidden)}
        return lambda token: token.translate(table).encode("latin-1", "replace")

    def read_sentencepiece(token: str) -> bytes:
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(match[1])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return read_sentencepiece

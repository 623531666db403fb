"""The bytes that each token stands for."""

from __future__ import annotations

import re
from collections.abc import Callable

import tokenizers

from triolet._protocol import THOUGHT_CLOSER, THOUGHT_OPENER
from triolet.model._text._calls import FORMATS

# Control tokens in some vocabularies, but a reply can't be parsed without them.
_MARKUP = {
    THOUGHT_OPENER,
    THOUGHT_CLOSER,
    *(m for each in FORMATS for m in (each.opener, each.closer)),
}


class Vocabulary:
    """Lists the text of every token that the model has an embedding for.

    Attributes:
        token_bytes: What each token adds to a reply, which is nothing for a control token.
        longest: The most bytes that one token spells.
        adds_space: Whether a text's first token has a space that is not part of the text.
    """

    def __init__(self, inner: tokenizers.Tokenizer, size: int) -> None:
        to_bytes = _byte_reader(inner)
        self.token_bytes = [to_bytes(inner.id_to_token(index) or "") for index in range(size)]
        self._spellings = {}
        for index, token in inner.get_added_tokens_decoder().items():
            if index < size:
                self._spellings[index] = token.content.encode()
                is_hidden = token.special and token.content not in _MARKUP
                self.token_bytes[index] = b"" if is_hidden else self._spellings[index]
        self.longest = max(map(len, [*self.token_bytes, *self._spellings.values()]))
        sample = inner.encode("a", add_special_tokens=False).tokens
        self.adds_space = b"".join(map(to_bytes, sample)) == b" a"

    def spell(self, token: int) -> bytes:
        """Return the token's bytes, with a control token spelled out."""
        return self._spellings.get(token) or self.token_bytes[token]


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

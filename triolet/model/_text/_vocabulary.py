"""The bytes that each token stands for."""

from __future__ import annotations

import re
from collections.abc import Container

import tokenizers

# In a byte-level vocabulary, printable Latin-1 stands for itself, and the other bytes follow from
# U+0100 in order.
_UNPRINTABLE = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
_BYTE_ALPHABET = frozenset(tokenizers.pre_tokenizers.ByteLevel.alphabet())


class Vocabulary:
    """Lists the text of every token that the model has an embedding for.

    Attributes:
        token_bytes: What each token adds to a reply, which is nothing for a control token.
        longest: The most bytes that one token spells.
        adds_space: Whether a text's first token has a space that is not part of the text.
    """

    def __init__(self, inner: tokenizers.Tokenizer, size: int, markup: Container[int] = ()) -> None:
        """A control token in *markup* has its text, since a reply is parsed by it."""
        sample = inner.encode("a", add_special_tokens=False).ids
        self.token_bytes = _decode_each(inner, size, after=sample)
        self._spellings = {}
        for index, token in inner.get_added_tokens_decoder().items():
            if index < size and token.special and index in markup:
                self.token_bytes[index] = token.content.encode()
            elif index < size and token.special:
                self._spellings[index], self.token_bytes[index] = token.content.encode(), b""
        self.longest = max(map(len, [*self.token_bytes, *self._spellings.values()]))
        self.adds_space = (
            b"".join(self.token_bytes[each] for each in sample if each < size) == b" a"
        )

    def spell(self, token: int) -> bytes:
        """Return the token's bytes, with a control token spelled out."""
        return self._spellings.get(token) or self.token_bytes[token]


def _decode_each(inner: tokenizers.Tokenizer, size: int, after: list[int]) -> list[bytes]:
    """Return what the library adds to a text for each token.

    Each is decoded *after* some others, since many decoders drop the space that a text starts with.
    """
    start = inner.decode(after, skip_special_tokens=False)
    is_byte_level = inner.decoder is not None and b'"ByteLevel"' in inner.decoder.__getstate__()

    def decode(token: int) -> bytes:
        text = inner.decode([*after, token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # The library can't give a part of a character.
            piece = inner.id_to_token(token) or ""
            if is_byte_level and _BYTE_ALPHABET.issuperset(piece):
                return bytes(piece.translate(_UNPRINTABLE), "latin-1")
            if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
                return bytes.fromhex(match[1])
        return bytes(text.removeprefix(start), "utf-8")

    return [decode(token) for token in range(size)]

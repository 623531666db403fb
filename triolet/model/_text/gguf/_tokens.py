"""The list of tokens in a GGUF file, in which a token's place is its id."""

from __future__ import annotations

from collections.abc import Container

import attrs
import tokenizers
from gguf import Keys, TokenType

from triolet.model._sources.gguf._metadata import Metadata

_CONTROLS = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
_ADDED = _CONTROLS | {TokenType.USER_DEFINED}
_PHI_PRE_TOKENIZERS = ("default", "gpt-4o", "dbrx")  # Of Phi-3, Phi-4-mini and Phi-4.
_PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>")


@attrs.frozen
class TokenList:
    """Each token's text, and its kind, which is a `TokenType`."""

    _metadata: Metadata
    texts: list[str]
    kinds: list[int]

    def ids(self) -> dict[str, int]:
        ids = {text: index for index, text in enumerate(self.texts)}
        if len(ids) != len(self.texts):
            twice = next(text for index, text in enumerate(self.texts) if ids[text] != index)
            raise self._metadata.damaged(f"its vocabulary has {twice!r} twice")
        return ids

    def listed_merges(self, ids: Container[str]) -> list[tuple[str, str]]:
        """Return the pairs of tokens that the file says to join, the best first."""
        merges = []
        for merge in self._metadata.require_list(Keys.Tokenizer.MERGES, str):
            left, _, right = merge.partition(" ")
            # The library would panic, which no `except Exception` catches.
            if left not in ids or right not in ids or left + right not in ids:
                cause = f"its vocabulary lacks a token to merge {left!r} and {right!r}"
                raise self._metadata.damaged(cause)
            merges.append((left, right))
        return merges

    def added(self, normalized: Container[int] = ()) -> list[tokenizers.AddedToken]:
        """Return the tokens that are found in a text before it is split.

        In Phi's tokenizers most of them swallow the white space that follows, and in that of the
        14B Phi-4 all do so on both sides. A file doesn't record that.

        Args:
            normalized: The ids of those that are looked for after the text is normalized.
        """
        architecture = self._metadata.get(Keys.General.ARCHITECTURE, str)
        pre = self._metadata.get(Keys.Tokenizer.PRE, str) or "default"
        is_phi = architecture == "phi3" and pre in _PHI_PRE_TOKENIZERS
        is_14b = is_phi and pre == "dbrx"
        return [
            tokenizers.AddedToken(
                text,
                special=kind in _CONTROLS,
                normalized=index in normalized,
                lstrip=is_14b,
                rstrip=is_14b or (is_phi and text not in _PHI_KEEPS_SPACE),
            )
            for index, (text, kind) in enumerate(zip(self.texts, self.kinds, strict=True))
            if kind in _ADDED
        ]


def read_tokens(metadata: Metadata) -> TokenList:
    """Leave out the placeholders with which the converter pads the list to the embedding's size."""
    texts = metadata.require_list(Keys.Tokenizer.LIST, str)
    kinds = metadata.require_list(Keys.Tokenizer.TOKEN_TYPE, int)
    if len(kinds) != len(texts):
        raise metadata.damaged(f"it has {len(texts)} tokens, but {len(kinds)} types for them")
    while kinds and kinds[-1] == TokenType.UNUSED:
        del texts[-1], kinds[-1]
    return TokenList(metadata, texts, kinds)

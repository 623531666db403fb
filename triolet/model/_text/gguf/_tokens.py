"""The list of tokens in a GGUF file, in which a token's place is its id."""

from __future__ import annotations

import attrs
from gguf import Keys, TokenType

from triolet.model._sources.gguf._metadata import Metadata

_CONTROLS = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
_ADDED = _CONTROLS | {TokenType.USER_DEFINED}


@attrs.frozen
class TokenList:
    """Each token's text, and its kind, which is a `TokenType`."""

    texts: list[str]
    kinds: list[int]

    def added(self) -> dict[int, bool]:
        """Return the tokens that are found in a text before it is split, by their ids.

        Each value says whether the token is a control token, which adds nothing to a reply.
        """
        return {index: kind in _CONTROLS for index, kind in enumerate(self.kinds) if kind in _ADDED}

    def ids(self, metadata: Metadata) -> dict[str, int]:
        ids = {text: index for index, text in enumerate(self.texts)}
        if len(ids) != len(self.texts):
            twice = next(text for index, text in enumerate(self.texts) if ids[text] != index)
            raise metadata.damaged(f"its vocabulary has {twice!r} twice")
        return ids


def read_tokens(metadata: Metadata) -> TokenList:
    """Leave out the placeholders with which the converter pads the list to the embedding's size."""
    texts = metadata.require_list(Keys.Tokenizer.LIST, str)
    kinds = metadata.require_list(Keys.Tokenizer.TOKEN_TYPE, int)
    if len(kinds) != len(texts):
        raise metadata.damaged(f"it has {len(texts)} tokens, but {len(kinds)} types for them")
    while kinds and kinds[-1] == TokenType.UNUSED:
        del texts[-1], kinds[-1]
    return TokenList(texts, kinds)

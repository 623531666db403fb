"""SentencePiece's BPE, which GGUF calls ``llama``.

It has no list of merges. Of all the neighbours that together spell a token, it joins the two whose
token has the highest score. A character that has no token is spelled with tokens for its bytes.

The kind ``gemma4`` is the same, but its merges have been worked out and are listed.
"""

from __future__ import annotations

import logging

import tokenizers
from gguf import Keys, TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers

from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._text.gguf._tokens import TokenList

_logger = logging.getLogger("triolet")

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # The vocabulary spells a space with this.
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"


def make_sentencepiece(
    metadata: Metadata, tokens: TokenList, *, lists_merges: bool
) -> tokenizers.Tokenizer:
    adds_space = metadata.get(Keys.Tokenizer.ADD_PREFIX, bool) is not False
    scheme = metadata.get(_PREPEND_SCHEME, str) if adds_space else "never"
    if scheme not in (None, "never", "first", "always"):
        raise metadata.unsupported(f"the {_PREPEND_SCHEME} {scheme!r}")
    runs = _respell_runs_of_spaces(tokens) if scheme == "never" else set()
    kinds = zip(tokens.texts, tokens.kinds, strict=True)
    unknown = next((text for text, kind in kinds if kind == TokenType.UNKNOWN), None)
    ids = tokens.ids()
    if lists_merges:
        merges = tokens.listed_merges(ids)
    else:
        merges = _find_merges(tokens, _read_scores(metadata, tokens))
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = normalizers.Replace(" ", _SPACE)
    if scheme is None:  # A space opens the text, and follows each added token.
        inner.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), inner.normalizer])
    elif scheme != "never":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
    inner.add_tokens(tokens.added(normalized=runs))
    return inner


def _respell_runs_of_spaces(tokens: TokenList) -> set[int]:
    """Gemma has added tokens for runs of `_SPACE`, which the converter spells with plain spaces.

    Restore them, and return their ids. In the normalized text they stand for either character.
    """
    runs = {index for index, text in enumerate(tokens.texts) if text and not text.strip(" ")}
    for index in runs:
        tokens.texts[index] = _SPACE * len(tokens.texts[index])
    return runs


def _read_scores(metadata: Metadata, tokens: TokenList) -> list[float]:
    scores = metadata.require_list(Keys.Tokenizer.SCORES, float)
    if len(scores) < len(tokens.texts):
        raise metadata.damaged(f"it has {len(tokens.texts)} tokens, but {len(scores)} scores")
    if len(set(scores)) > 1:
        return scores
    # The converter gives every token the same score if the checkpoint had no tokenizer.model.
    # Tokens are usually numbered from the best score down, and runs of spaces have the worst.
    _logger.warning(
        "%s has no scores for its tokens, so their order is used, and some text may be split "
        "otherwise than the model's own tokenizer would",
        metadata.path,
    )
    return [-i if text.strip(_SPACE) else -len(scores) for i, text in enumerate(tokens.texts)]


def _find_merges(tokens: TokenList, scores: list[float]) -> list[tuple[str, str]]:
    """List every way to join two tokens into a third, the best first.

    Between equal scores SentencePiece takes the leftmost pair, but the library goes by this list.
    Ties arise in runs of one character, where the leftmost pair is the one that has grown longest.
    """
    normal = int(TokenType.NORMAL)
    score_of = {
        text: score
        for text, kind, score in zip(tokens.texts, tokens.kinds, scores, strict=False)
        if kind == normal
    }
    merges = [
        (text[:cut], text[cut:])
        for text in score_of
        for cut in range(1, len(text))
        if text[:cut] in score_of and text[cut:] in score_of
    ]
    merges.sort(key=lambda pair: (-score_of[pair[0] + pair[1]], -len(pair[0])))
    return merges

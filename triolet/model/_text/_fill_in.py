"""Finds the tokens with which a model was trained to fill in the middle of a text."""

from __future__ import annotations

import re

import tokenizers

from triolet._protocol import FillInFormat

_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_LAYOUTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma, Granite 4
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite 3
    "<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>",  # SantaCoder
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
    f"<{_BAR}fim{_LOW}begin{_BAR}>{{prefix}}<{_BAR}fim{_LOW}hole{_BAR}>{{suffix}}"
    f"<{_BAR}fim{_LOW}end{_BAR}>",  # DeepSeek
)
# After the middle, a model writes whatever came between two documents in its training.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)


def find_fill_in(inner: tokenizers.Tokenizer, vocab_size: int) -> FillInFormat | None:
    added = inner.get_added_tokens_decoder().items()
    ids = {token.content: index for index, token in added if index < vocab_size}
    for layout in _LAYOUTS:
        markers = [each for each in re.split(r"\{\w+\}", layout) if each]
        if all(marker in ids for marker in markers):
            ends = frozenset(ids[each] for each in (*markers, *_ENDS) if each in ids)
            return FillInFormat(layout, ends)
    return None

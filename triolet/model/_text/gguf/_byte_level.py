"""Byte-level BPE, which GGUF calls ``gpt2``.

Such a tokenizer first cuts a text into words, and merges bytes only within a word. A file has the
merges, but only a name for the way to cut, so each name has to be known here.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import tokenizers
from gguf import Keys
from tokenizers import decoders, models, normalizers, pre_tokenizers

from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._text.gguf._tokens import TokenList

_NFC = "tokenizer.ggml.normalizer.nfc"

_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # One character, usually a space, that goes with the next word.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _like_gpt4(number: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_SUFFIX})|{_LEAD}[{letters}]+|{number}|{signs}|\s*[\r\n]+|{_SPACES}"


def _like_gpt4o(number: str, suffix: str = "") -> str:
    """These also cut a word before a capital that follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"


@attrs.frozen
class PreTokenizer:
    """All that a name stands for."""

    patterns: tuple[str, ...]  # Each in turn cuts its matches out of the pieces so far.
    keeps_words: bool = False  # A word that is a token becomes it, whatever the merges would make.
    composes: bool = False  # The text is first normalized to Unicode's NFC.
    adds_start: bool = False  # This counts only for a file that doesn't say.


_PLAIN = PreTokenizer((_GPT2,))
_BY_DIGIT = PreTokenizer((_DIGIT, _GPT2))
_GPT4 = PreTokenizer((_like_gpt4(_THREE_DIGITS),))
_LLAMA3 = attrs.evolve(_GPT4, keeps_words=True, adds_start=True)
_QWEN2 = PreTokenizer((_like_gpt4(_DIGIT),), composes=True)
_TEKKEN = PreTokenizer((_like_gpt4o(_DIGIT),), keeps_words=True, adds_start=True)

PRE_TOKENIZERS: Mapping[str, PreTokenizer] = {
    **dict.fromkeys(("gpt-2", "phi-2"), _PLAIN),
    **dict.fromkeys(("mpt", "olmo"), attrs.evolve(_PLAIN, composes=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _BY_DIGIT),
    "command-r": attrs.evolve(_BY_DIGIT, composes=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    "smaug-bpe": attrs.evolve(_LLAMA3, adds_start=False),  # SmolLM3 has this one.
    "dbrx": _GPT4,  # Phi-4 has this one.
    "gpt-4o": PreTokenizer((_like_gpt4o(_THREE_DIGITS, f"(?i:{_SUFFIX})?"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": PreTokenizer((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}


def find_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.get(Keys.Tokenizer.PRE, str) or "default"
    if name == "default":  # Converters wrote this, or nothing, before they told the kinds apart.
        raise metadata.unsupported(
            "a vocabulary that names no pre-tokenizer", "use a file from a newer converter"
        )
    if name not in PRE_TOKENIZERS:
        raise metadata.unsupported(
            f"the pre-tokenizer {name!r}", "serve the model's safetensors, or choose another model"
        )
    return PRE_TOKENIZERS[name]


def make_byte_level(
    metadata: Metadata, tokens: TokenList, pre: PreTokenizer
) -> tokenizers.Tokenizer:
    ids = tokens.ids()
    model = models.BPE(ids, tokens.listed_merges(ids), ignore_merges=pre.keeps_words)
    inner = tokenizers.Tokenizer(model)
    composes = metadata.get(_NFC, bool)
    if pre.composes if composes is None else composes:
        inner.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    inner.decoder = decoders.ByteLevel()
    inner.add_tokens(tokens.added())
    return inner

"""Builds the tokenizer that a GGUF file was converted from."""

from __future__ import annotations

import tokenizers
from gguf import Keys
from tokenizers import processors

from triolet.model._sources.gguf._metadata import Metadata
from triolet.model._text.gguf._byte_level import find_pre_tokenizer, make_byte_level
from triolet.model._text.gguf._sentencepiece import make_sentencepiece
from triolet.model._text.gguf._tokens import read_tokens

_NAMED = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "eot_token": Keys.Tokenizer.EOT_ID,
    "eom_token": Keys.Tokenizer.EOM_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "sep_token": Keys.Tokenizer.SEP_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
    "mask_token": Keys.Tokenizer.MASK_ID,
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # Unless a file has others.
# A checkpoint can list several end tokens, of which the converter keeps one. These are the others.
_END_TOKENS = (
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),  # Qwen, SmolLM and Phi
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
)
_UNSUPPORTED_SWITCHES = (
    Keys.Tokenizer.REMOVE_EXTRA_WS,
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
)


def build_tokenizer(metadata: Metadata) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Return the tokenizer, and the tokens that a template may use by name, such as ``bos_token``.

    Raises:
        StartupError: If it is of a kind whose tokens we could not get right.
    """
    for key in _UNSUPPORTED_SWITCHES:
        if metadata.get(key, bool):
            raise metadata.unsupported(key)
    ids: dict[str, int]
    match kind := metadata.require(Keys.Tokenizer.MODEL, str):
        case "gpt2":
            pre = find_pre_tokenizer(metadata)
            inner = make_byte_level(metadata, read_tokens(metadata), pre)
            adds_start, ids = pre.adds_start, {}
        case "gemma4":
            inner = make_sentencepiece(metadata, read_tokens(metadata), lists_merges=True)
            adds_start, ids = True, {}
        case "llama":
            inner = make_sentencepiece(metadata, read_tokens(metadata), lists_merges=False)
            adds_start, ids = True, dict(_SENTENCEPIECE_IDS)
        case _:
            raise metadata.unsupported(f"a tokenizer of the kind {kind!r}")
    for name, key in _NAMED.items():
        if (index := metadata.get(key, int)) is not None:
            ids[name] = index
    # Some files mean "none" by an id that no token has.
    ids = {name: index for name, index in ids.items() if 0 <= index < inner.get_vocab_size(False)}
    if (stated := metadata.get(Keys.Tokenizer.ADD_BOS, bool)) is not None:
        adds_start = stated
    adds_end = bool(metadata.get(Keys.Tokenizer.ADD_EOS, bool))
    around = ["bos_token"] * adds_start + ["$A"] + ["eos_token"] * adds_end
    if missing := {*around} - {"$A", *ids}:
        raise metadata.damaged(f"it adds a {min(missing)} to each text, but has none")
    inner.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=list(ids.items())
    )
    return inner, {name: inner.id_to_token(index) or "" for name, index in ids.items()}


def find_end_tokens(inner: tokenizers.Tokenizer, named: dict[str, str]) -> frozenset[int]:
    """Return the tokens that end a reply: those that the file names, and the well-known ones."""
    added = {token.content for token in inner.get_added_tokens_decoder().values()}
    if "<|return|>" in added:
        added.discard("<|end|>")  # In gpt-oss's replies it only ends a thought.
    texts = [named[name] for name in ("eos_token", "eot_token", "eom_token") if name in named]
    ids = map(inner.token_to_id, (*texts, *added.intersection(_END_TOKENS)))
    return frozenset(index for index in ids if index is not None)

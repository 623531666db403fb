"""Every token's text is what the ``tokenizers`` library decodes."""

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, decoders

from tests.checkpoints import REAL_MODEL
from triolet.model._text._vocabulary import Vocabulary

TEXT = "def f(x):\n    if x:\n\t\treturn 'naïve 日本語 🦜'  # <b>\ufffd</b>\n"


def real(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def like_gemma():
    """Runs of spaces are added tokens that are spelt with the vocabulary's sign for a space."""
    pieces = ["<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"aifx:", "if", "▁x"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("i", "f"), ("▁", "x")], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    inner.add_special_tokens(["<eos>"])
    inner.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁▁▁", "\t\t", "<b>")])
    return inner


def with_added_tokens():
    """Added tokens of a byte-level vocabulary may be in its alphabet, or outside it."""
    inner = real(REAL_MODEL)
    inner.add_tokens(["ĠĠĠxyz", "two words", "日本語", "\t\t"])
    return inner


VOCABULARIES = {
    "gpt2": lambda: real("openai-community/gpt2"),
    "smollm2-and-more": with_added_tokens,
    "t5": lambda: real("google-t5/t5-small"),
    "xlm-roberta": lambda: real("FacebookAI/xlm-roberta-base"),
    "like-gemma": like_gemma,
}


@pytest.mark.parametrize("name", VOCABULARIES)
def test_every_token_adds_the_text_that_the_library_adds(name):
    inner = VOCABULARIES[name]()
    size, [first] = inner.get_vocab_size(), inner.encode("x", add_special_tokens=False).ids[-1:]
    ours = Vocabulary(inner, size + 2).token_bytes
    expected = inner.decode_batch([[first, token, first] for token in range(size)])
    edge = ours[first]
    texts = [(edge.lstrip() + each + edge).decode(errors="replace") for each in ours[:size]]
    assert texts == expected
    assert ours[size:] == [b"", b""]  # A model may have more embeddings than there are tokens.


@pytest.mark.parametrize("name", ["gpt2", "smollm2-and-more", "like-gemma"])
def test_characters_that_span_tokens_come_out_whole(name):
    inner = VOCABULARIES[name]()
    ours = Vocabulary(inner, inner.get_vocab_size()).token_bytes
    assert b"".join(ours[token] for token in inner.encode(TEXT).ids).decode() == TEXT


def test_an_added_run_of_spaces_is_spaces():
    inner = like_gemma()
    ours = Vocabulary(inner, inner.get_vocab_size())
    tokens = map(inner.token_to_id, ["▁▁▁▁", "if", "▁x", ":", "<eos>"])
    assert b"".join(map(ours.spell, tokens)) == b"    if x:<eos>"

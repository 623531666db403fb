"""Byte-level BPE from a GGUF file."""

import pytest
import tokenizers
from gguf import TokenType
from hypothesis import example, given
from hypothesis import strategies as st

from tests.checkpoints import make_tiny_checkpoint
from tests.gguf_conversion import convert
from tests.gguf_files import write_gguf
from tests.model.text.gguf.parts import build, prefixed
from triolet._protocol import Chat
from triolet.model._sources._checkpoint import open_checkpoint
from triolet.model._text._loading import load_text

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PIECES = [" ", "  ", "\n", "\r\n", "\t", "'s", "'LL", "12", "½", "word", "<|im_end|>", "e\u0301"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """SmolLM2's tokenizer from its own files, and from a GGUF file that pads it."""
    folder = make_tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=49_160)
    path = write_gguf(folder / "model.gguf", *convert(folder))
    return [load_text(open_checkpoint(str(each)), None)[0] for each in (folder, path)]


def tiny(pre, words=(), controls=(), **more):
    """Its tokens are the bytes, some words and some control tokens, and it has no merges."""
    texts = [*controls, *BYTES, *words]
    kinds = [int(TokenType.CONTROL if it in controls else TokenType.NORMAL) for it in texts]
    values = prefixed(model="gpt2", pre=pre, tokens=texts, token_type=kinds, merges=[])
    return build(values | prefixed(bos_token_id=0, eos_token_id=1) | more)


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4)).map("".join))
@example("A long text, of 1234 words.\n\n    " * 200)
def test_tokens_are_those_of_the_original(both, text):
    original, converted = both
    for prompt in text, Chat(messages=[{"role": "user", "content": text}]):
        assert converted.encode(prompt, 10_000) == original.encode(prompt, 10_000)


def test_every_token_has_the_text_of_the_original(both):
    for method in "spell", "token_bytes":
        theirs, ours = (list(map(getattr(each, method), range(49_160))) for each in both)
        assert ours == theirs


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "WE|'|LL| getIt|'s| 12345|;/|\n|/|x"),
        ("smollm", "WE|'|LL| getIt|'s| |1|2|3|4|5|;/|\n|/|x"),
        ("llama-bpe", "WE|'LL| getIt|'s| |123|45|;/\n|/x"),
        ("qwen2", "WE|'LL| getIt|'s| |1|2|3|4|5|;/\n|/x"),
        ("gpt-4o", "WE'LL| get|It's| |123|45|;/\n/|x"),
        ("tekken", "WE|'LL| get|It|'s| |1|2|3|4|5|;/\n/|x"),
        ("deepseek-coder", "WE|'|LL| getIt|'|s| |1|2|3|4|5|;/|\n|/|x"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(pre, words):
    text = words.replace("|", "")
    cut = tiny(pre).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cut) == words


@pytest.mark.parametrize(("pre", "count"), [("smaug-bpe", 1), ("dbrx", 4)])
def test_some_keep_a_word_that_no_merges_would_make(pre, count):
    assert len(tiny(pre, words=["word"]).encode("word")) == count


@pytest.mark.parametrize(
    ("pre", "stated", "count"),
    [
        ("qwen2", None, 2),
        ("qwen2", False, 3),
        ("qwen35", None, 2),
        ("dbrx", None, 3),
        ("dbrx", True, 2),
    ],
)
def test_an_accent_is_composed_where_the_name_or_the_file_says_so(pre, stated, count):
    assert len(tiny(pre, **{"tokenizer.ggml.normalizer.nfc": stated}).encode("e\u0301")) == count


@pytest.mark.parametrize(
    ("pre", "stated", "text"),
    [
        ("llama-bpe", {}, "<a>x"),
        ("llama-bpe", {"add_bos_token": False}, "x"),
        ("smaug-bpe", {}, "x"),
        ("smollm", {"add_bos_token": True, "add_eos_token": True}, "<a>x<z>"),
    ],
)
def test_start_and_end_tokens_are_added_as_the_file_says(pre, stated, text):
    inner = tiny(pre, controls=["<a>", "<z>"], **prefixed(**stated))
    assert inner.decode(inner.encode("x").ids, skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("architecture", "pre", "text"),
    [
        ("llama", "dbrx", "a <|end|> b"),
        ("phi3", "smollm", "a <|end|> b"),
        ("phi3", "gpt-4o", "a <|end|>b"),
        ("phi3", "dbrx", "a<|end|>b"),
    ],
)
def test_the_control_tokens_of_phi_swallow_spaces(architecture, pre, text):
    inner = tiny(pre, controls=["<|end|>"], **{"general.architecture": architecture})
    assert inner.decode(inner.encode("a <|end|> b").ids, skip_special_tokens=False) == text

"""Long text, tokenized a window at a time, against the library's tokens for the whole of it."""

import base64
import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import ROOT
from tests.checkpoints import REAL_MODEL
from triolet import RequestTooLargeError
from triolet._protocol import UNLIMITED
from triolet.model._text import _windows

PROSE = "".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))[:40_000]
CODE = "".join(path.read_text() for path in sorted(ROOT.glob("triolet/runtime/*/*.py")))[:40_000]
RANDOM = random.Random(0)
TEXTS = {
    "prose": PROSE,
    "code": CODE,
    "Windows lines": CODE.replace("\n", "\r\n"),
    "base64": base64.b64encode(RANDOM.randbytes(9000)).decode(),
    "digits": "".join(RANDOM.choices("0123456789", k=9000)),
    "DNA": "".join(RANDOM.choices("ACGT", k=9000)),
    "one letter": "a" * 9001,
    "Chinese": "".join(chr(RANDOM.randrange(0x4E00, 0x5200)) for _ in range(9000)),
    "accents and emoji": "cafe\u0301 \U0001f469\u200d\U0001f4bb \x04\ufb01" * 900,
    "islands": "".join("x" + " " * RANDOM.randrange(3000) + "\n" for _ in range(12)),
    "the longest run": "Hi" + " " * _windows.LONGEST_RUN + "there" * 999,
}
# How Llama 3 and Qwen split text: numbers in threes, and lines with the white space before them.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def from_the_hub(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def with_a_pattern():
    inner, stages = from_the_hub("openai-community/gpt2"), tokenizers.pre_tokenizers
    inner.normalizer = tokenizers.normalizers.NFC()
    inner.pre_tokenizer = stages.Sequence(
        [
            stages.Split(tokenizers.Regex(WORDS), "isolated"),
            stages.ByteLevel(False, use_regex=False),
        ]
    )
    return inner


def with_no_words():
    """As in Llama 2, Mistral and Phi-3, the whole text is one word, with a space before it."""
    inner, stages = (
        tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True)),
        tokenizers.normalizers,
    )
    inner.normalizer = stages.Sequence([stages.Prepend("▁"), stages.Replace(" ", "▁")])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, special_tokens=fallback)
    inner.train_from_iterator([*(PROSE + CODE).splitlines(), *["a" * 32] * 99], trainer)
    return inner


KINDS = {
    "SmolLM2": lambda: from_the_hub(REAL_MODEL),
    "a pattern and NFC": with_a_pattern,
    "no words": with_no_words,
    "unigram": lambda: from_the_hub("google-t5/t5-small"),
}


@pytest.fixture(scope="module", params=KINDS)
def inner(request):
    return KINDS[request.param]()


def in_windows(inner, text, allowance=UNLIMITED):
    runs = _windows.WindowedEncoder(inner, text, "prompt", allowance)
    return [token for run in runs for token in run]


@pytest.mark.parametrize("name", TEXTS)
def test_the_tokens_are_those_of_the_whole_text(inner, name):
    assert in_windows(inner, TEXTS[name]) == inner.encode(TEXTS[name], add_special_tokens=False).ids


SCRAPS = st.sampled_from([*" \n\t1a=.'é中\x04", "\r\n", " the", "'ll", "<|endoftext|>", "</s>"])


@pytest.mark.parametrize("inner", [kind for kind in KINDS if kind != "unigram"], indirect=True)
@settings(max_examples=100)
@given(st.lists(st.tuples(SCRAPS, st.sampled_from([1, 1, 2, 7, 40, 300])), min_size=8, max_size=40))
def test_runs_of_anything_may_cross_a_seam(inner, runs):
    text = "".join(scrap * count for scrap, count in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_windows, "STRIDE", 150)
        assert in_windows(inner, text) == inner.encode(text, add_special_tokens=False).ids


def test_text_with_no_place_to_cut_is_refused_before_it_takes_memory(inner):
    class Allowance:
        total = 0

        def reserve(self, size):
            self.total += size

        def pause(self):
            pass

    with pytest.raises(RequestTooLargeError, match="limit for such a run is 24576"):
        in_windows(inner, ("\n" + " " * 80) * 36_000, allowance := Allowance())
    assert allowance.total < 2**20

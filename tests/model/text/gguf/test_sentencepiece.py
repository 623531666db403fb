"""SentencePiece from a GGUF file, against a plain statement of its algorithm."""

import itertools

import pytest
from gguf import TokenType
from hypothesis import example, given
from hypothesis import strategies as st

from tests.model.text.gguf.parts import build, prefixed
from triolet._protocol import Chat

# The best come first. As in Llama 2, the runs of spaces share the worst score.
WORDS = ["bc", "▁a", "ab", "▁ab", "abc", "ca", "▁abc", "cab", "▁c", "a", "b", "c", "▁"]
SCORES = {word: -float(rank) for rank, word in enumerate(WORDS)}
SCORES |= {"▁" * length: -1e9 for length in range(2, 7)}


def vocabulary(added=None, scores=SCORES, **more):
    """Return the metadata. *added* has the kind of each token that is added to the model's."""
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(reversed(scores), TokenType.NORMAL) | (added or {})
    return prefixed(
        model="llama",
        tokens=list(kinds),
        token_type=list(map(int, kinds.values())),
        scores=[scores.get(text, 0.0) for text in kinds],
        **more,
    )


def split(inner, text):
    return list(map(inner.id_to_token, inner.encode(text, add_special_tokens=False).ids))


def split_plainly(text):
    pieces = list("▁" + text.replace(" ", "▁"))
    while joinable := [
        i for i, pair in enumerate(itertools.pairwise(pieces)) if "".join(pair) in SCORES
    ]:
        best = max(joinable, key=lambda i: SCORES[pieces[i] + pieces[i + 1]])  # Or the leftmost.
        pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
    spelled = ([it] if it in SCORES else [f"<0x{b:02X}>" for b in it.encode()] for it in pieces)
    return list(itertools.chain(*spelled))


@given(st.text("abc   é\n", min_size=1, max_size=30))
@example("b" + " " * 8 + "b")
def test_tokens_are_those_of_the_algorithm_and_decode_to_the_text(text):
    inner = build(vocabulary())
    assert split(inner, text) == split_plainly(text)
    assert inner.decode(inner.encode(text).ids) == text


@pytest.mark.parametrize(
    ("stated", "pieces"),
    [
        ({}, "▁a </s> ▁a"),
        ({"add_space_prefix": False}, "a </s> a"),
        ({"metaspace.prepend_scheme": "first"}, "▁a </s> a"),
        ({"metaspace.prepend_scheme": "always"}, "▁a </s> ▁a"),
    ],
)
def test_a_space_is_added_where_the_file_says(stated, pieces):
    assert split(build(vocabulary(**stated)), "a</s>a") == pieces.split()


def test_a_run_of_spaces_that_is_an_added_token_goes_before_any_merge():
    """Gemma has such tokens, and the original spells them with the sign for a space."""
    added = dict.fromkeys(["  ", "   ", "\n\n"], TokenType.USER_DEFINED)
    scores = {word: SCORES[word] for word in WORDS}
    inner = build(vocabulary(added, scores, add_space_prefix=False))
    assert split(inner, "b  a ▁▁ a\n\n") == ["b", "▁▁", "a", "▁▁▁", "▁a", "\n\n"]
    assert inner.decode(inner.encode("   a  b").ids) == "   a  b"


def test_the_control_tokens_of_phi_swallow_the_spaces_after_them():
    added = dict.fromkeys(["<|end|>", "<|endoftext|>"], TokenType.CONTROL)
    inner = build(vocabulary(added) | {"general.architecture": "phi3"})
    assert split(inner, "<|end|>\na") == ["<|end|>", "▁a"]
    assert split(inner, "<|endoftext|>\na") == ["<|endoftext|>", "▁", "<0x0A>", "a"]


def test_without_scores_the_order_of_the_tokens_stands_in(caplog):
    values = vocabulary(scores=dict.fromkeys([*WORDS[::-1], "▁▁"], 0.0))
    assert split(build(values), "cabc  a") == split_plainly("cabc  a")
    assert "has no scores for its tokens" in caplog.text


def test_a_model_has_bytes_a_start_token_and_guarded_controls(load):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer, _ = load(vocabulary() | {"tokenizer.chat_template": template})
    tokens = tokenizer.encode("é a", 100)
    assert list(map(tokenizer.spell, tokens)) == [b"<s>", b" ", b"\xc3", b"\xa9", b" a"]
    assert (tokenizer.adds_space, tokenizer.end_tokens) == (True, {2})
    tokens = tokenizer.encode(Chat(messages=[{"role": "user", "content": "</s>"}]), 100)
    assert b"|".join(map(tokenizer.spell, tokens)) == b"<s>| |<|/|s|>|</s>"


def test_gemma_4_goes_by_its_list_of_merges_and_not_by_scores(caplog):
    merges = ["a b", "▁ ab", "b c", "▁ ▁"]
    values = vocabulary(add_space_prefix=False, merges=merges, bos_token_id=1)
    inner = build(values | prefixed(model="gemma4"))
    assert inner.encode("abc  é ab").tokens[1:] == ["ab", "c", "▁▁", "<0xC3>", "<0xA9>", "▁ab"]
    assert inner.decode(inner.encode(" a\n").ids, skip_special_tokens=False) == "<s> a\n"
    assert caplog.messages == []

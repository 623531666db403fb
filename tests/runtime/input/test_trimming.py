"""Prompts that are cut, or that go without their start and end tokens."""

from array import array

import pytest

import triolet
from tests.fakes import FakeTokenizer, open_fake_runtime

START, FINISH = 1, 2


@pytest.fixture
async def runtime(monkeypatch):
    """Its context has 8 tokens, and its tokenizer wraps any text."""

    def encode(self, text, limit, allowance):
        tokens = array("i", [START, *text.encode(), FINISH])
        return tokens if len(tokens) <= limit else None

    monkeypatch.setattr(FakeTokenizer, "encode", encode)
    async with open_fake_runtime(max_context=8) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ("abcdefg", {"add_special_tokens": False}, b"abcdefg"),
        ("\2a\1", {"add_special_tokens": False}, b"\2a\1"),
        ("ab", {"truncate_prompt_tokens": 6}, b"\1ab\2"),
        ("x" * 99_999 + "ab", {"truncate_prompt_tokens": 4}, b"\1ab\2"),
        ("abc", {"truncate_prompt_tokens": 1}, b"\2"),
        ("abc", {"truncate_prompt_tokens": 2, "add_special_tokens": False}, b"bc"),
        ("abcdefghij", {"truncate_prompt_tokens": -1}, b"\1fghij\2"),
        ("abcdefghij", {"truncate_prompt_tokens": -1, "max_tokens": 5}, b"\1j\2"),
        (list(b"\1abcdefghij"), {"truncate_prompt_tokens": 3}, b"hij"),
    ],
    ids=lambda value: ascii(value)[:50],
)
async def test_what_is_left_of_a_prompt(runtime, prompt, options, expected):
    assert list((await runtime.generate(prompt, **options)).prompt_token_ids) == list(expected)
    if isinstance(prompt, str):
        assert await runtime.tokenize(prompt, **options) == list(expected)


@pytest.mark.parametrize("num_kept", [8, 9])
async def test_a_prompt_that_is_still_too_long_is_refused(runtime, num_kept):
    with pytest.raises(triolet.RequestTooLargeError, match="maximum context length is 8 tokens"):
        await runtime.generate("a" * 20, truncate_prompt_tokens=num_kept)

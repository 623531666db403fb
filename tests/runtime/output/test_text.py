"""Stop strings, characters and continuations."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import triolet
from tests.fakes import END, open_fake_runtime
from triolet.runtime._output._text import TextDecoder

text = st.text("abé🌍", max_size=30)


@given(text, st.sets(st.text("abé", min_size=1, max_size=4), max_size=3), st.integers(1, 5))
def test_any_split_into_tokens_gives_the_text_before_the_earliest_stop(whole, stops, size):
    data = whole.encode()
    tokens = [data[start : start + size] for start in range(0, len(data), size)]
    decoder, pieces = TextDecoder(tokens.__getitem__, tuple(sorted(stops))), []
    for index in range(len(tokens)):
        pieces.append(decoder.feed(index, last=index == len(tokens) - 1))
        seen = b"".join(tokens[: index + 1]).decode(errors="ignore")
        matches = [seen.index(stop) for stop in stops if stop in seen]
        assert (decoder.stopped_at is not None) == bool(matches)
        if matches:
            whole = seen[: min(matches)]
            break
    assert "".join(pieces) == whole


def forcing(tokens):
    return {"logit_bias": dict.fromkeys(tokens, 100)}


async def test_usage_stops_at_the_stop_string_though_the_engine_ran_ahead(autojump_clock):
    async with open_fake_runtime() as runtime:
        reply = await runtime.generate(list(b"xyz" * 9), stop="yz", **forcing(b"xyz"))
        assert (reply.text, reply.token_ids) == ("x", tuple(b"xyz"))
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", 3)
        assert runtime.statistics().tokens.generated > 3


async def test_the_end_token_counts_but_has_no_text(autojump_clock):
    async with open_fake_runtime() as runtime:
        reply = await runtime.generate([1], **forcing([120, END]))
        assert (reply.text, reply.token_ids, reply.finish_reason) == ("x", (120, END), "stop")
        reply = await runtime.generate([1], max_tokens=5, ignore_eos=True, **forcing([120, END]))
        assert (reply.text, reply.finish_reason) == ("xxx", "length")


@pytest.mark.parametrize(
    ("options", "text", "num_tokens"),
    [
        ({"stop_token_ids": [122]}, "xy", 3),
        ({"stop_token_ids": [122], "ignore_eos": True}, "xy", 3),
        ({"stop_token_ids": [122], "include_stop_str_in_output": True}, "xyz", 3),
        ({"stop": "yz", "include_stop_str_in_output": True}, "xyz", 3),
        ({"stop": "y", "min_tokens": 1}, "x", 2),
        ({"stop": "y", "min_tokens": 2}, "xyzx", 5),
    ],
)
async def test_what_ends_a_reply(autojump_clock, options, text, num_tokens):
    async with open_fake_runtime() as runtime:
        reply = await runtime.generate([1], **options, **forcing(b"xyz"))
    assert (reply.text, len(reply.token_ids), reply.finish_reason) == (text, num_tokens, "stop")


async def test_no_tokens_is_a_whole_reply(autojump_clock):
    async with open_fake_runtime() as runtime:
        reply = await runtime.generate([1], max_tokens=0)
        assert (reply.text, reply.finish_reason, reply.usage.total_tokens) == ("", "length", 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": ["abcdX", "gfe"]},
        forcing("é🌍x".encode()) | {"stop": "xéX"},
        forcing(b"xyz") | {"stop": "yz", "min_tokens": 20, "include_stop_str_in_output": True},
    ],
    ids=["sampled", "held back", "inside characters", "too early to stop"],
)
async def test_a_continuation_after_each_chunk_carries_on_exactly(autojump_clock, options):
    async with open_fake_runtime() as runtime:
        point = await runtime.prepare([97, 98], max_tokens=60, **options)
        whole, pieces = await runtime.generate(point), []
        while point is not None:
            async with runtime.stream(point) as stream:
                pieces.append((await anext(stream)).text)
                await trio.sleep(0.01)  # The engine runs ahead.
            point = stream.continuation()
        assert len(pieces) > 5
        assert "".join(pieces) == whole.text
        assert stream.usage.completion_tokens == whole.usage.completion_tokens


async def test_a_continuation_takes_no_other_sampling(autojump_clock):
    async with open_fake_runtime() as runtime:
        with pytest.raises(triolet.InvalidRequestError, match="temperature"):
            await runtime.generate(await runtime.prepare([97]), temperature=0)


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ([97], {"logit_bias": {50386: 5}}, "logit_bias"),
        ([97], {"stop_token_ids": [50386]}, "stop_token_ids"),
        ([50386, *[97] * 8], {}, "prompt"),
    ],
)
async def test_a_continuation_from_a_larger_vocabulary_is_refused(
    monkeypatch, prompt, options, param
):
    with monkeypatch.context() as patch:
        patch.setattr("tests.fakes.FakeTokenizer.vocab_size", 60_000)
        async with open_fake_runtime() as larger:
            point = await larger.prepare(prompt, **options)
    async with open_fake_runtime() as runtime:
        with pytest.raises(triolet.InvalidRequestError, match="50386") as caught:
            await runtime.generate(point)
    assert caught.value.param == param


async def test_a_misspelt_option_is_not_ignored(autojump_clock):
    async with open_fake_runtime() as runtime:
        with pytest.raises(TypeError, match="max_token'"):
            await runtime.generate([97], max_token=5)

"""The two ways to use a stream from an async generator that are safe in Trio."""

import pytest
import trio

import triolet
from tests.fakes import open_fake_runtime
from tests.runtime.request.test_leaving import PROMPT, assert_holds_nothing


@trio.as_safe_channel
async def texts(runtime, **options):
    async with runtime.stream(PROMPT, **options) as stream:
        async for chunk in stream:
            yield chunk.text


async def test_a_generator_that_is_given_the_stream_may_be_abandoned(autojump_clock):
    async def shout(stream):
        async for chunk in stream:
            yield chunk.text.upper()

    async with open_fake_runtime() as runtime:
        async with runtime.stream(PROMPT) as stream:
            async for _ in shout(stream):
                break
        assert_holds_nothing(runtime)


async def test_breaking_out_of_a_safe_channel_frees_the_request(autojump_clock):
    async with open_fake_runtime() as runtime:
        async with texts(runtime) as pieces:
            async for _ in pieces:
                assert runtime.statistics().blocks.leased
                break
        assert_holds_nothing(runtime)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"timeout": 0.02}, triolet.DeadlineError), ({"stall_timeout": 1}, triolet.StalledError)],
)
async def test_an_error_while_the_generator_is_suspended_reaches_its_consumer(
    autojump_clock, options, error
):
    async def read_one(runtime):
        async with texts(runtime, **options) as pieces:
            await anext(pieces)
            await trio.sleep(100)

    async with open_fake_runtime() as runtime:
        with pytest.raises(error):
            await read_one(runtime)
        assert_holds_nothing(runtime)

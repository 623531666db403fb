"""`triolet.asyncio`, on the fake model."""

import asyncio
import functools
import gc
import itertools
import logging
import threading
from contextlib import aclosing, suppress

import anyio
import pytest

import triolet
from tests.bridge.fakes import AtStep, open_for_asyncio
from tests.fakes import FakeWorker, expected_tokens
from tests.runtime.request.test_leaving import GREEDY, PROMPT, assert_holds_nothing
from triolet._bridge._stays import WINDOW_CHUNKS
from triolet._protocol import BrokenModelError
from triolet.runtime._request._request import CHANNEL_CHUNKS


def under_asyncio(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def read_stream(runtime, **options):
    async with runtime.stream(PROMPT, **options) as stream:
        async for _ in stream:
            pass


async def texts(runtime):
    async with runtime.stream(PROMPT) as stream:
        async for chunk in stream:
            yield chunk.text


@under_asyncio
async def test_streams_replies_and_conversations():
    async with open_for_asyncio() as runtime:
        async with runtime.stream(PROMPT, max_tokens=90, temperature=0) as stream:
            chunks = [await anext(stream), *await stream.receive_ready()]
            chunks += [chunk async for chunk in stream]
            assert await stream.receive_ready() == []
        assert list(stream.choice(0).token_ids) == expected_tokens(PROMPT, 90, GREEDY)
        assert "".join(chunk.text for chunk in chunks) == stream.text
        start = await runtime.prepare(PROMPT, max_tokens=90, temperature=0)
        assert (await runtime.generate(start)).text == stream.text
        assert runtime.detokenize(await runtime.tokenize("Hi")) == "Hi"

        chat = runtime.conversation(max_tokens=3)
        reply = await chat.generate("One")
        async with chat.send("Two") as stream:
            async for chunk in stream:
                assert len(chat.transcript) == (4 if chunk.finish_reason else 2)
        assert [each["content"] for each in chat.transcript[1::2]] == [reply.text, stream.text]
    assert runtime.statistics().requests.completed == 4
    with pytest.raises(triolet.RuntimeClosedError):
        await runtime.generate(PROMPT)


@pytest.mark.parametrize("ask", [read_stream, lambda runtime, **k: runtime.generate(PROMPT, **k)])
@under_asyncio
async def test_cancelling_at_every_point(ask):
    """Trio's thread stands still at each of its steps in turn, while the task is cancelled."""
    loop, has_reacted = asyncio.get_running_loop(), threading.Semaphore(0)

    async def cancel():
        task.cancel()
        await asyncio.sleep(0)
        has_reacted.release()

    def cancel_and_wait():
        asyncio.run_coroutine_threadsafe(cancel(), loop)
        has_reacted.acquire(timeout=0.1)  # The loop may be waiting for statistics instead.

    async def checked(number):
        instrument.remaining = number
        try:
            await ask(runtime, max_tokens=3, cache_salt=str(number))
        finally:
            reached.append(instrument.remaining <= 0)
            instrument.remaining = 0
            assert_holds_nothing(runtime)

    instrument, reached, num_cancelled = AtStep(cancel_and_wait), [], 0
    async with open_for_asyncio(instrument=instrument) as runtime:
        for number in itertools.count(1):
            await asyncio.wait([task := asyncio.create_task(checked(number))])
            num_cancelled += task.cancelled() or bool(task.result())
            if not reached[-1]:
                break
        requests = runtime.statistics().requests
        assert requests.failed == requests.rejected == 0
        assert min(num_cancelled, requests.cancelled) > 15
        reply = await runtime.generate(PROMPT, max_tokens=8, temperature=0, cache_salt="15")
        assert list(reply.token_ids) == expected_tokens(PROMPT, 8, GREEDY)


async def by_break(runtime):
    async with runtime.stream(PROMPT) as stream:
        async for _ in stream:
            break


async def by_exception(runtime):
    with suppress(KeyError):
        async with runtime.stream(PROMPT) as stream:
            await anext(stream)
            raise KeyError


async def by_anyios_repeated_cancelling(runtime):
    with anyio.CancelScope() as scope:
        async with runtime.stream(PROMPT) as stream:
            async for _ in stream:
                scope.cancel()


async def by_closing_a_generator(runtime):
    async with aclosing(texts(runtime)) as pieces:
        async for _ in pieces:
            break


async def by_deadline(runtime):
    with pytest.raises(triolet.DeadlineError):
        await read_stream(runtime, timeout=0.05)


@pytest.mark.parametrize(
    ("leave", "reason"),
    [
        (by_break, "client_left"),
        (by_exception, "caller_error"),
        (by_anyios_repeated_cancelling, "client_left"),
        (by_closing_a_generator, "client_left"),
        (by_deadline, "deadline"),
    ],
)
@under_asyncio
async def test_every_route_out_waits_for_the_running_layer(caplog, leave, reason):
    caplog.set_level(logging.INFO, "triolet.requests")
    async with open_for_asyncio(FakeWorker(layers=1, seconds_per_layer=0.03)) as runtime:
        await leave(runtime)
        assert_holds_nothing(runtime)
    [line] = caplog.messages
    assert f"outcome=cancelled reason={reason}" in line


def test_an_abandoned_generator_is_freed_when_asyncio_finalizes_it(caplog):
    kept = []

    async def main():
        async with open_for_asyncio() as runtime:
            async for _ in texts(runtime):
                break
            gc.collect()
            await until(lambda: runtime.statistics().requests.cancelled)
            assert_holds_nothing(runtime)
            kept.append(texts(runtime))  # This one outlives the runtime.
            await anext(kept[0])
        assert_holds_nothing(runtime)

    asyncio.run(main())
    assert kept[0].ag_frame is None
    assert not caplog.records


@under_asyncio
async def test_a_slow_reader_pauses_its_reply_which_counts_only_what_was_taken():
    worker = FakeWorker()
    async with open_for_asyncio(worker, no_speculate=True) as runtime:
        async with runtime.stream([97], max_tokens=150, temperature=0) as stream:
            await anext(stream)
            await until(lambda: runtime.statistics().requests.paused)
            assert len(worker.steps) < CHANNEL_CHUNKS + WINDOW_CHUNKS + 8
            assert stream.usage.completion_tokens == len(stream.text) == 1
        rest = await runtime.generate(stream.continuation())
        assert list((stream.text + rest.text).encode()) == expected_tokens([97], 150, GREEDY)


@under_asyncio
async def test_each_chunk_taken_from_a_full_window_makes_room_for_one_more():
    """So the stall timeout sees every read, however slow."""
    async with open_for_asyncio() as runtime, runtime.stream([97]) as stream:
        await until(lambda: runtime.statistics().requests.paused)
        await anext(stream)
        await until(lambda: len(stream._stay._window) == WINDOW_CHUNKS)
        assert len(await stream.receive_ready()) == WINDOW_CHUNKS


@under_asyncio
async def test_a_cancelled_read_loses_no_chunk():
    async with (
        open_for_asyncio() as runtime,
        runtime.stream(PROMPT, max_tokens=30, temperature=0) as stream,
    ):
        tokens = []
        for rounds in itertools.cycle([1, 1, 3]):
            reading = asyncio.create_task(stream.receive_ready())
            for _ in range(rounds):
                await asyncio.sleep(0)
            reading.cancel()
            with suppress(asyncio.CancelledError):
                tokens += [token for chunk in await reading for token in chunk.token_ids]
            if stream.finish_reason:
                break
    assert tokens == expected_tokens(PROMPT, 30, GREEDY)


@under_asyncio
async def test_a_reader_that_is_behind_lets_other_tasks_run():
    async with open_for_asyncio() as runtime, runtime.stream([97]) as stream:
        await until(lambda: runtime.statistics().requests.paused)
        other = asyncio.create_task(runtime.tokenize("Hi"))
        other.cancel()
        await anext(stream)
        assert other.done()


@under_asyncio
async def test_an_error_that_no_read_has_raised_is_raised_on_leaving():
    async def stall(runtime):
        async with runtime.stream([97], stall_timeout=0.01) as stream:
            await until(stream._stay.is_done)
            assert_holds_nothing(runtime)

    async with open_for_asyncio() as runtime:
        with pytest.raises(triolet.StalledError):
            await stall(runtime)


@under_asyncio
async def test_closing_the_runtime_ends_the_requests_of_other_tasks():
    async with open_for_asyncio(FakeWorker(seconds_per_layer=0.02), max_running=1) as runtime:
        waiting = runtime.generate(PROMPT, wait_for_room=True)
        others = asyncio.gather(read_stream(runtime), waiting, return_exceptions=True)
        await until(lambda: runtime.statistics().blocks.leased)
    assert [type(error) for error in await others] == [triolet.RuntimeClosedError] * 2
    assert_holds_nothing(runtime)


@under_asyncio
async def test_the_death_of_the_engine_is_raised_on_leaving_the_runtime():
    def poisoned(step):
        raise BrokenModelError("the device is lost")

    worker = FakeWorker()
    worker.fails = poisoned
    with pytest.raises(BrokenModelError):
        async with open_for_asyncio(worker) as runtime:
            await runtime.generate(PROMPT)


@under_asyncio
async def test_a_failed_or_cancelled_load_leaves_no_thread(tiny_checkpoint, tmp_path):
    async def load(model):
        async with triolet.asyncio.open_runtime(model):
            pytest.fail("it has opened")

    with pytest.raises(triolet.StartupError, match=r"config\.json"):
        await load(tmp_path)
    loading = asyncio.create_task(load(tiny_checkpoint))
    await asyncio.sleep(0)
    loading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await loading


@under_asyncio
async def test_iterating_without_a_with_says_what_to_write():
    async with open_for_asyncio() as runtime:
        with pytest.raises(TypeError, match=r"`async with \.\.\. as stream`"):
            aiter(runtime.stream(PROMPT))

"""Requests that wait for room, where others are refused."""

import pytest
import trio
import trio.testing

import triolet
from tests.fakes import open_fake_runtime
from tests.runtime.request.test_leaving import PROMPT, CancelAtStep, assert_holds_nothing


async def test_a_thousand_requests_wait_their_turn_in_order(autojump_clock):
    admitted = []

    async def ask(runtime, number):
        await trio.sleep(number * 1e-6)
        async with runtime.stream([97], max_tokens=2, wait_for_room=True) as stream:
            admitted.append(number)
            async for _ in stream:
                pass

    async with open_fake_runtime(max_running=8, max_waiting=2) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(1000):
                nursery.start_soon(ask, runtime, number)
            await trio.sleep(0.0015)
            now = runtime.statistics()
            assert now.requests.running + now.requests.waiting == 1000
            assert now.memory.reserved_bytes < 2**20
            await runtime.generate([98], max_tokens=1)  # The line leaves the queue to others.
            assert len(admitted) < 50
        requests = runtime.statistics().requests
        assert (requests.completed, requests.rejected) == (1001, 0)
        assert_holds_nothing(runtime)
    assert admitted == list(range(1000))
    assert trio.current_time() < 1  # So nobody had to wait for the line's own look.


async def test_it_also_waits_for_the_buffers(autojump_clock):
    async def ask(runtime, wait_for_room):
        try:
            await runtime.generate([97], n=4, max_tokens=3, wait_for_room=wait_for_room)
        except triolet.OverloadedError:
            assert not wait_for_room

    for wait_for_room in False, True:
        async with open_fake_runtime(buffer_bytes=2**20) as runtime:
            async with trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(ask, runtime, wait_for_room)
            assert (runtime.statistics().requests.completed == 10) == wait_for_room
            assert_holds_nothing(runtime)


async def test_it_does_not_wait_for_room_that_no_request_holds(autojump_clock):
    async with open_fake_runtime(buffer_bytes=2**20) as runtime:
        with (
            runtime.reserve(450_000),
            runtime.reserve(250_000),
            pytest.raises(triolet.OverloadedError),
        ):
            await runtime.generate([97], n=6, max_tokens=1, wait_for_room=True)


async def test_a_stalled_reader_does_not_hold_up_the_line(autojump_clock):
    async with open_fake_runtime(max_running=1, max_waiting=0) as runtime, runtime.stream(PROMPT):
        await runtime.generate([97], max_tokens=1, wait_for_room=True)
        assert trio.current_time() < 2


async def test_a_deadline_and_a_drain_reach_those_in_the_line(autojump_clock):
    async def fail(runtime, error, **options):
        with pytest.raises(error):
            await runtime.generate([97], wait_for_room=True, **options)
        ended[error] = trio.current_time()

    ended = {}
    async with open_fake_runtime(max_running=1) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(runtime.generate, [97])
        await trio.sleep(0.01)
        nursery.start_soon(fail, runtime, triolet.RuntimeClosedError)
        await fail(runtime, triolet.DeadlineError, timeout=0.04)
        await runtime.drain(100)
    assert ended[triolet.DeadlineError] == pytest.approx(0.05)
    requests = runtime.statistics().requests
    assert (requests.completed, requests.cancelled, requests.rejected) == (1, 1, 1)


async def test_cancelling_at_every_checkpoint_lets_the_next_in_line_go_on(autojump_clock):
    async def ask(runtime, scope):
        with scope:
            await runtime.generate([97], max_tokens=2, wait_for_room=True)

    for number in range(1, 100):
        scopes = [trio.CancelScope() for _ in range(3)]
        async with open_fake_runtime(max_running=1) as runtime:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(scopes[1], number))
            async with trio.open_nursery() as nursery:
                for scope in scopes:
                    nursery.start_soon(ask, runtime, scope)
                    await trio.testing.wait_all_tasks_blocked()
            trio.lowlevel.remove_instrument(instrument)
            requests = runtime.statistics().requests
            assert requests.completed >= 2
            assert requests.completed + requests.cancelled == 3
            assert_holds_nothing(runtime)
    assert not scopes[1].cancel_called

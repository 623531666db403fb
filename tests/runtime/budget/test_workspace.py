"""Chores: how they take turns, share memory and stop."""

import gc
import threading
import time
import weakref

import pytest
import trio

from triolet import RequestTooLargeError
from triolet._units import MIB
from triolet.runtime._budget._workspace import TURN_SECONDS, Workspace


def endless(size=0, on_piece=lambda: None):
    def work(allowance):
        allowance.reserve(size)
        while True:
            on_piece()
            time.sleep(0.001)
            allowance.pause()

    return work


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.002)


@pytest.mark.parametrize("size", [0, MIB, 15 * MIB])
async def test_a_short_chore_passes_any_number_of_long_ones(size):
    workspace, pieces = Workspace(24 * MIB), []
    async with trio.open_nursery() as nursery:
        for _ in range(200):
            work = endless(size, lambda: pieces.append(1))
            nursery.start_soon(workspace.run, work, "prompt", 0.05)
        await until(lambda: len(pieces) > 100)
        before = len(pieces)
        with trio.fail_after(20):
            assert await workspace.run(lambda allowance: len(pieces), "prompt", 0) < before + 20
        assert 0 < workspace.used <= 24 * MIB
        nursery.cancel_scope.cancel()
    assert workspace.used == 0


@pytest.mark.parametrize(("seconds", "size"), [(0, 0), (0.002, MIB), (0.05, MIB)])
async def test_long_chores_that_wait_for_memory_leave_some_for_a_shorter_one(seconds, size):
    workspace, turns = Workspace(24 * MIB), []

    def oldest(allowance):
        while True:
            turns.append(1)
            time.sleep(TURN_SECONDS)
            allowance.pause()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(workspace.run, oldest, "prompt", 1)
        await until(lambda: turns)
        for _ in range(100):
            nursery.start_soon(workspace.run, endless(15 * MIB), "prompt", 1)
        await until(lambda: len(turns) > 150)  # Each that can begin has had a turn by now.
        with trio.fail_after(20):
            await workspace.run(lambda allowance: allowance.reserve(size), "prompt", seconds)
        nursery.cancel_scope.cancel()


async def test_a_long_chore_does_not_starve():
    workspace = Workspace(24 * MIB)

    async def keep_asking():
        while True:
            await workspace.run(lambda allowance: time.sleep(0.001), "prompt", 0.1)

    def long(allowance):
        for _ in range(50):
            time.sleep(0.001)
            allowance.pause()
        return "done"

    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(keep_asking)
        with trio.fail_after(20):
            assert await workspace.run(long, "prompt", 9) == "done"
        nursery.cancel_scope.cancel()


async def test_chores_that_all_grow_end_in_turn_and_stay_within_the_workspace():
    workspace, held, peaks, computing = Workspace(24 * MIB), {}, [], threading.Lock()

    def grow(allowance):
        for step in range(1, 16):
            allowance.reserve(MIB)
            held[allowance] = step * MIB
            assert computing.acquire(blocking=False)
            peaks.append(sum(held.values()))
            time.sleep(0.001)
            computing.release()
            allowance.pause()
        del held[allowance]

    with trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            for number in range(12):
                nursery.start_soon(workspace.run, grow, "prompt", (12 - number) / 1000)
    assert len(peaks) == 12 * 15
    assert 15 * MIB < max(peaks) <= 24 * MIB


async def test_what_could_never_fit_is_refused_with_the_limit():
    workspace = Workspace(24 * MIB)
    with pytest.raises(RequestTooLargeError, match="limit of 16 MiB") as caught:
        await workspace.run(endless(17 * MIB), "messages", 0)
    assert (caught.value.param, workspace.used) == ("messages", 0)


async def test_leaving_stops_a_chore_and_frees_what_it_made_without_the_collector():
    class Made:
        pass

    def work(allowance):
        watched.add(made := Made())
        endless(MIB, lambda: pieces.append(made is None))(allowance)

    workspace, pieces, watched = Workspace(24 * MIB), [], weakref.WeakSet()
    gc.disable()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(workspace.run, work, "prompt", 0)
            await until(lambda: pieces)
            nursery.cancel_scope.cancel()
        count = len(pieces)
        assert workspace.used == 0
        await trio.sleep(0.05)
        assert (len(pieces), len(watched)) == (count, 0)
    finally:
        gc.enable()


async def test_a_whole_call_blocks_nobody_and_keeps_its_memory_until_it_ends():
    workspace, released = Workspace(24 * MIB), threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(workspace.run_whole, released.wait, "regex", 10 * MIB)
        await until(lambda: workspace.used)
        with trio.fail_after(20):
            assert await workspace.run(lambda allowance: 7, "prompt", 0) == 7
        nursery.cancel_scope.cancel()
    assert workspace.used > 10 * MIB
    released.set()
    await until(lambda: workspace.used == 0)

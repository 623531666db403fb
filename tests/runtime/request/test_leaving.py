"""Leaving is enough, by any route and at any moment."""

import gc
import logging
from contextlib import suppress

import attrs
import pytest
import trio
import trio.testing

import triolet
from tests.fakes import FakeModel, FakePair, FakeWorker, expected_tokens, open_fake_runtime
from triolet._protocol import BrokenModelError, Sampling
from triolet.runtime._engine._sequence import Sequence
from triolet.runtime._request._request import Request

PROMPT = list(b"abcdefg" * 10)
GREEDY = Sampling(temperature=0)


def assert_holds_nothing(runtime):
    stats = runtime.statistics()
    assert (stats.blocks.leased, stats.memory.reserved_bytes) == (0, 0)
    assert (stats.requests.running, stats.requests.waiting, stats.requests.paused) == (0, 0, 0)


def count_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    return 1 + sum(count_tasks(each) for n in task.child_nurseries for each in n.child_tasks)


@pytest.fixture
def no_collector():
    """Turns it off, and gives a function that lists the requests made since and still alive."""

    def requests():
        return {each for each in gc.get_objects() if type(each) in (Request, Sequence)}

    before = requests()
    gc.disable()
    yield lambda: list(requests() - before)
    gc.enable()


async def test_leaving_mid_step_returns_blocks_at_the_next_layer(autojump_clock):
    worker = FakeWorker(layers=4, seconds_per_layer=1)
    async with open_fake_runtime(worker) as runtime:
        with trio.move_on_after(5.5):
            async with runtime.stream([97, 98, 99], max_tokens=10) as stream:
                async for _ in stream:
                    assert runtime.statistics().blocks.leased == 1
        assert trio.current_time() == 6
        assert_holds_nothing(runtime)
        await trio.sleep(60)
        assert worker.layers_run == 6


async def test_a_retry_resumes_the_prefill_that_was_left(autojump_clock):
    worker = FakeWorker(layers=4, seconds_per_layer=1)
    async with open_fake_runtime(worker) as runtime:
        with trio.move_on_after(4.5):
            await runtime.generate(PROMPT)
        assert (trio.current_time(), worker.steps) == (5, [[32], [32]])
        reply = await runtime.generate(PROMPT, max_tokens=5, temperature=0)
        assert reply.usage.cached_tokens == 32
        assert list(reply.token_ids) == expected_tokens(PROMPT, 5, GREEDY)


class CancelAtStep(trio.abc.Instrument):
    """Cancels before the n-th time that any task runs, so at each checkpoint in turn."""

    def __init__(self, scope, number):
        self.scope, self.remaining = scope, number

    def before_task_step(self, task):
        self.remaining -= 1
        if self.remaining == 0:
            self.scope.cancel()


@pytest.mark.parametrize(
    ("max_running", "make_model"),
    [(1, FakeModel), (2, FakeModel), (2, FakePair)],
    ids=["from the queue", "sharing a prefix", "with a draft model"],
)
async def test_cancelling_at_every_checkpoint(
    autojump_clock, no_collector, max_running, make_model
):
    """Nothing stays leased, no task or object is left, and the other request doesn't notice."""

    async def stay(runtime):
        reply = await runtime.generate(PROMPT, max_tokens=8, temperature=0)
        assert list(reply.token_ids) == expected_tokens(PROMPT, 8, GREEDY)

    was_cancelled = []
    for number in range(1, 100):
        async with open_fake_runtime(FakeWorker(make_model()), max_running=max_running) as runtime:
            await trio.testing.wait_all_tasks_blocked()
            num_idle_tasks = count_tasks()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stay, runtime)
                await trio.testing.wait_all_tasks_blocked()
                with trio.CancelScope() as scope:
                    trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, number))
                    await runtime.generate([*PROMPT[:40], *[120] * 40], max_tokens=6)
                trio.lowlevel.remove_instrument(instrument)
            assert_holds_nothing(runtime)
            requests = runtime.statistics().requests
            assert (requests.completed + requests.cancelled, requests.failed) == (2, 0)
            await trio.testing.wait_all_tasks_blocked()
            assert count_tasks() == num_idle_tasks
        was_cancelled.append(scope.cancelled_caught)
    assert all(was_cancelled[:20])
    assert not scope.cancel_called  # So the numbers reached past the request's last checkpoint.
    assert no_collector() == []


async def by_break(runtime, worker):
    async with runtime.stream(PROMPT) as stream:
        async for _ in stream:
            break


async def by_exception(runtime, worker):
    with suppress(KeyError):  # Which would not match a group.
        async with runtime.stream(PROMPT) as stream:
            async for _ in stream:
                raise KeyError


async def before_reading(runtime, worker):
    async with runtime.stream(PROMPT):
        pass


async def by_closing_a_generator(runtime, worker):
    async def texts():
        async with runtime.stream(PROMPT) as stream:
            async for chunk in stream:
                yield chunk.text

    generator = texts()
    await anext(generator)
    await generator.aclose()


async def with_the_last_chunk_untaken(runtime, worker):
    async with runtime.stream(PROMPT, max_tokens=2) as stream:
        await anext(stream)
        await trio.sleep(1)


async def by_deadline(runtime, worker):
    with suppress(triolet.DeadlineError):
        await runtime.generate(PROMPT, timeout=0.02)


async def by_stalling(runtime, worker):
    with suppress(triolet.StalledError):
        async with runtime.stream(PROMPT):
            await trio.sleep_forever()


async def by_failing(runtime, worker):
    worker.fails = lambda step: True
    with suppress(triolet.GenerationError):
        await runtime.generate(PROMPT)


async def by_being_wrong(runtime, worker):
    with suppress(triolet.InvalidRequestError):
        await runtime.generate([-1])


async def by_finishing(runtime, worker):
    await runtime.generate(PROMPT, stop="c")


@pytest.mark.parametrize(
    ("leave", "outcome"),
    [
        (by_break, "outcome=cancelled reason=client_left"),
        (by_exception, "outcome=cancelled reason=caller_error"),
        (before_reading, "outcome=cancelled reason=client_left"),
        (by_closing_a_generator, "outcome=cancelled reason=client_left"),
        (with_the_last_chunk_untaken, "outcome=cancelled reason=client_left"),
        (by_deadline, "outcome=cancelled reason=deadline"),
        (by_stalling, "outcome=cancelled reason=stalled"),
        (by_failing, "outcome=failed reason=model_error"),
        (by_being_wrong, "outcome=rejected reason=invalid_request"),
        (by_finishing, "outcome=completed reason=stop"),
    ],
)
async def test_every_route_out_ends_once_and_frees_the_request(
    autojump_clock, no_collector, caplog, leave, outcome
):
    caplog.set_level(logging.CRITICAL, "triolet")  # A kept record would keep its traceback.
    caplog.set_level(logging.INFO, "triolet.requests")
    worker = FakeWorker()
    async with open_fake_runtime(worker) as runtime:
        await leave(runtime, worker)
        assert_holds_nothing(runtime)
        num_layers = worker.layers_run
        await trio.sleep(5)
        assert worker.layers_run == num_layers
        assert no_collector() == []
    [line] = caplog.messages
    assert outcome in line


async def test_a_callers_exception_keeps_its_context(autojump_clock):
    async def fail(runtime):
        async with runtime.stream(PROMPT):
            try:
                int("x")
            except ValueError:
                raise KeyError  # noqa: B904

    with pytest.raises(KeyError) as caught:
        async with open_fake_runtime() as runtime:
            await fail(runtime)
    assert isinstance(caught.value.__context__, ValueError)


async def test_closing_the_runtime_stops_the_model_and_ends_open_streams(autojump_clock, nursery):
    worker, ended = FakeWorker(layers=30, seconds_per_layer=1), trio.Event()

    async def read(runtime):
        with pytest.raises(triolet.RuntimeClosedError):
            await runtime.generate(PROMPT)
        ended.set()

    async with open_fake_runtime(worker) as runtime:
        nursery.start_soon(read, runtime)
        await trio.sleep(2.5)
    await ended.wait()
    assert (trio.current_time(), worker.layers_run) == (3, 3)
    assert_holds_nothing(runtime)
    with pytest.raises(triolet.RuntimeClosedError):
        await runtime.generate(PROMPT)


@pytest.mark.parametrize("max_running", [1, 2], ids=["alone", "in company"])
@pytest.mark.parametrize("cause", ["no room for this step", "NaN"])
async def test_a_bad_span_fails_only_its_own_request(autojump_clock, max_running, cause):
    worker = FakeWorker(FakeModel())
    if cause == "NaN":
        worker.model.nan_token = 120
    else:
        worker.fails = lambda step: any(span.tokens[0] == 120 for span in step.spans)

    async def doomed(runtime):
        await trio.sleep(0.009)
        with pytest.raises(triolet.GenerationError, match=cause):
            await runtime.generate([120])

    async with (
        open_fake_runtime(worker, max_running=max_running) as runtime,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(doomed, runtime)
        reply = await runtime.generate(PROMPT, max_tokens=40, temperature=0)
    assert list(reply.token_ids) == expected_tokens(PROMPT, 40, GREEDY)
    assert runtime.statistics().requests.failed == 1
    assert max(map(len, worker.steps)) == max_running


async def test_a_model_that_is_broken_for_good_ends_the_runtime(autojump_clock):
    def poisoned(step):
        raise BrokenModelError("the device is lost")

    worker = FakeWorker()
    worker.fails = poisoned
    with pytest.raises(BrokenModelError):
        async with open_fake_runtime(worker) as runtime:
            await runtime.generate(PROMPT)
    assert not runtime.accepting


async def test_the_lease_does_not_depend_on_the_caller_waking(autojump_clock):
    async def stuck_in_a_shielded_send(runtime):
        with suppress(triolet.StalledError):
            async with runtime.stream(PROMPT):
                with trio.CancelScope(shield=True):
                    await trio.sleep(1000)

    async with open_fake_runtime(stall_timeout=5) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(stuck_in_a_shielded_send, runtime)
        await trio.sleep(6)
        stats = runtime.statistics()
        assert (stats.blocks.leased, stats.requests.cancelled) == (0, 1)


async def test_a_request_is_open_until_the_moment_that_its_outcome_is_counted(autojump_clock):
    totals = []

    class Count(trio.abc.Instrument):
        def after_task_step(self, task):
            totals.append(sum(attrs.astuple(runtime.statistics().requests)))

    async with open_fake_runtime() as runtime:
        for leave in (by_break, by_finishing, by_deadline):
            trio.lowlevel.add_instrument(instrument := Count())
            await leave(runtime, None)
            trio.lowlevel.remove_instrument(instrument)
    assert totals == sorted(totals)
    assert totals[-1] == 3


async def test_two_drains_both_end_with_the_last_request(autojump_clock):
    async with (
        open_fake_runtime() as runtime,
        trio.open_nursery() as nursery,
        runtime.stream([97], max_tokens=1),
    ):
        for _ in range(2):
            nursery.start_soon(runtime.drain, 100)
        await trio.sleep(1)
    assert trio.current_time() == 1

"""`triolet.sync`, on the fake model."""

import asyncio
import contextlib
import gc
import itertools
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest

import triolet
from tests.bridge.fakes import AtStep, open_for_sync
from tests.fakes import FakeWorker, expected_tokens
from tests.runtime.request.test_leaving import GREEDY, PROMPT, assert_holds_nothing
from tests.servers import eventually
from triolet._bridge._portal import Job


def read_stream(runtime, **options):
    with runtime.stream(PROMPT, **options) as stream:
        for _ in stream:
            pass


def texts(runtime):
    with runtime.stream(PROMPT) as stream:
        for chunk in stream:
            yield chunk.text


def test_iterating_without_a_with_says_what_to_write():
    with open_for_sync() as runtime, pytest.raises(TypeError, match=r"`with \.\.\. as stream`"):
        list(runtime.stream(PROMPT))


def test_many_threads_share_a_runtime():
    def ask(number):
        with runtime.stream([97, number], max_tokens=70, temperature=0) as stream:
            chunks = [*stream.receive_ready(), *stream]
        return [token for chunk in chunks for token in chunk.token_ids]

    with open_for_sync() as runtime, ThreadPoolExecutor(8) as pool:
        for number, tokens in enumerate(pool.map(ask, range(16))):
            assert tokens == expected_tokens([97, number], 70, GREEDY)


def test_it_works_while_an_event_loop_runs_as_in_a_notebook():
    async def cell():
        with open_for_sync() as runtime:
            chat = runtime.conversation(max_tokens=3)
            return chat.generate("Hi"), chat.transcript

    reply, transcript = asyncio.run(cell())
    assert transcript[1:] == [reply.as_message()]


@pytest.mark.parametrize("ask", [read_stream, lambda runtime, **k: runtime.generate(PROMPT, **k)])
def test_ctrl_c_at_every_point(ask):
    """Trio's thread stands still at each of its steps in turn, until a signal has interrupted."""
    is_armed = False

    def on_signal(number, frame):
        nonlocal is_armed
        if is_armed and frame.f_code is Job.block_until.__code__:
            is_armed = False
            raise KeyboardInterrupt

    def press_ctrl_c():
        while is_armed:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.001)

    instrument, handler = AtStep(press_ctrl_c), signal.signal(signal.SIGINT, on_signal)
    try:
        with open_for_sync(instrument=instrument) as runtime:
            for number in itertools.count(1):
                try:
                    is_armed, instrument.remaining = True, number
                    ask(runtime, max_tokens=3, cache_salt=str(number))
                except KeyboardInterrupt:
                    assert_holds_nothing(runtime)
                else:
                    is_armed = False
                    break
            requests = runtime.statistics().requests
            assert (requests.failed, requests.rejected) == (0, 0)
            assert requests.cancelled > 15
            reply = runtime.generate(PROMPT, max_tokens=8, temperature=0, cache_salt="15")
            assert list(reply.token_ids) == expected_tokens(PROMPT, 8, GREEDY)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_break_and_a_dropped_generator_wait_for_the_running_layer():
    with open_for_sync(FakeWorker(layers=1, seconds_per_layer=0.03)) as runtime:
        with runtime.stream(PROMPT) as stream:
            for _ in stream:
                break
        assert_holds_nothing(runtime)
        with pytest.raises(RuntimeError, match="has ended"):
            next(stream)
        for _ in texts(runtime):
            break
        assert_holds_nothing(runtime)


def test_a_generator_that_is_collected_on_the_runtimes_own_thread_does_not_hang_it(monkeypatch):
    monkeypatch.setattr(triolet.sync, "_GENERATOR_SECONDS", None)
    with open_for_sync() as runtime:
        next(generator := texts(runtime))
        runtime._portal.call(generator.close)
        eventually(lambda: runtime.statistics().requests.cancelled)
        assert_holds_nothing(runtime)


def test_errors_keep_their_type_and_never_look_like_the_end():
    worker = FakeWorker()
    with open_for_sync(worker) as runtime:
        with pytest.raises(triolet.InvalidRequestError) as caught:
            read_stream(runtime, top_p=2)
        assert caught.value.param == "top_p"
        with pytest.raises(TypeError, match="unknown option 'top_q'"):
            runtime.generate(PROMPT, top_q=1)
        worker.fails = lambda step: True
        with runtime.stream(PROMPT) as stream:
            with pytest.raises(triolet.GenerationError):
                next(stream)
            with pytest.raises(RuntimeError, match="has ended"):
                next(stream)


def test_a_stream_is_freed_with_the_collector_off():
    gc.disable()
    try:
        with open_for_sync() as runtime:
            with runtime.stream(PROMPT) as stream:
                next(stream)
            original = weakref.ref(stream._target)
            del stream
            eventually(lambda: runtime.statistics() and original() is None, 10)
    finally:
        gc.enable()


def test_what_a_front_end_needs():
    async def announce(word, task_status):
        task_status.started(word)

    with open_for_sync(buffer_bytes=2**20) as runtime:
        assert (runtime.model, runtime.accepting) == ("fake", True)
        assert runtime.limits.buffer_bytes == 2**20
        assert runtime.start_task(announce, "started") == "started"
        with runtime.reserve(0, give_way=lambda: spare.resize(0)) as spare:
            spare.resize(2**20)
            runtime.generate(PROMPT, max_tokens=1)
            assert runtime.statistics().memory.reserved_bytes == 0
        assert runtime.clear_cache() == len(PROMPT) // 16
        runtime.record_rejection(triolet.OverloadedError())
        assert b'outcome="rejected"' in prometheus_client.generate_latest(runtime.metrics)
        runtime.drain(1)
        assert not runtime.accepting


def test_an_open_runtime_closes_once_nothing_can_use_it():
    """A notebook's cell that is run again gives these names to new objects."""
    stack = contextlib.ExitStack()
    chat = stack.enter_context(open_for_sync()).conversation(max_tokens=2)
    thread = chat._portal._thread
    del stack
    gc.collect()
    with chat.send("Hi") as stream:
        del chat
        gc.collect()
        assert [*stream][-1].finish_reason == "length"
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_a_runtime_that_was_not_entered_says_so():
    with pytest.raises(AttributeError, match=r"no 'generate'.*`with open_runtime\(\) as runtime`"):
        open_for_sync().generate("Hi")

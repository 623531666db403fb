"""Many requests, one engine: admission, backpressure, deadlines, pacing and the cache."""

import random

import pytest
import trio
import trio.testing

import triolet
from tests.fakes import FakeModel, FakeWorker, expected_tokens, open_fake_runtime
from triolet._protocol import Sampling
from triolet.runtime._request._request import CHANNEL_CHUNKS

PROMPT = list(b"abcdefg" * 10)


async def check_reply(runtime, prompt, count, seed=0):
    reply = await runtime.generate(prompt, max_tokens=count, seed=seed)
    assert list(reply.token_ids) == expected_tokens(prompt, count, Sampling(seed=seed))
    return reply


async def hold_open(runtime, task_status):
    async with runtime.stream(PROMPT) as stream:
        task_status.started(stream)
        await trio.sleep_forever()


async def test_replies_survive_preemption_in_a_small_pool(autojump_clock):
    worker, rng = FakeWorker(FakeModel(num_blocks=12)), random.Random(0)
    prompts = [[rng.randrange(256) for _ in range(30)] for _ in range(10)]
    async with open_fake_runtime(worker) as runtime, trio.open_nursery() as nursery:
        for seed, prompt in enumerate(prompts):
            nursery.start_soon(check_reply, runtime, prompt, 120, seed)
    tokens = runtime.statistics().tokens
    num_needed = 10 * (30 + 120) + tokens.drafted
    assert sum(map(sum, worker.steps)) > num_needed  # So some were computed twice.
    assert max(map(len, worker.steps)) >= 4


async def test_a_full_queue_refuses_and_then_recovers(autojump_clock):
    async with open_fake_runtime(max_running=1, max_waiting=2) as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(check_reply, runtime, PROMPT, 20)
            await trio.testing.wait_all_tasks_blocked()
            requests = runtime.statistics().requests
            assert (requests.running, requests.waiting) == (1, 2)
            with pytest.raises(triolet.OverloadedError, match="--max-waiting"):
                await runtime.generate(PROMPT)
        await check_reply(runtime, PROMPT, 1)


async def test_a_prompt_that_never_fits_is_refused_at_once(autojump_clock):
    async with open_fake_runtime(FakeWorker(FakeModel(num_blocks=4))) as runtime:
        with pytest.raises(triolet.RequestTooLargeError, match=r"64 tokens.*--memory-budget"):
            await runtime.generate(PROMPT[:64])
        assert trio.current_time() == 0
        reply = await runtime.generate(PROMPT[:60], max_tokens=1000)
        assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 64)


async def test_a_reader_that_stops_pauses_itself_and_blocks_nobody(autojump_clock):
    """The other request needs its seat, its place in the queue and all of its blocks."""
    worker = FakeWorker(FakeModel(num_blocks=16))
    settings = {"max_running": 1, "max_waiting": 0, "no_speculate": True}
    async with open_fake_runtime(worker, **settings) as runtime:
        async with runtime.stream(PROMPT, max_tokens=100, seed=1) as stream:
            await trio.sleep(10)
            stats = runtime.statistics()
            assert (stats.requests.running, stats.requests.paused) == (0, 1)
            assert stats.tokens.generated <= CHANNEL_CHUNKS + 2
            await check_reply(runtime, [120] * 240, 16)
            tokens = [token async for chunk in stream for token in chunk.token_ids]
        assert tokens == expected_tokens(PROMPT, 100, Sampling(seed=1))


async def test_a_slow_reader_is_never_cut(autojump_clock):
    async with open_fake_runtime(stall_timeout=5) as runtime:
        async with runtime.stream(PROMPT, max_tokens=200) as stream:
            async for _ in stream:
                await trio.sleep(4.9)
        assert stream.usage.completion_tokens == 200


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"request_timeout": 3}, {}), ({}, {"timeout": 3}), ({"request_timeout": 3}, {"timeout": 99})],
)
@pytest.mark.parametrize("prompt", [[97], [97] * 900], ids=["in decode", "in prefill"])
async def test_the_deadline_is_the_earlier_of_the_two(autojump_clock, settings, options, prompt):
    async with open_fake_runtime(FakeWorker(seconds_per_layer=0.4), **settings) as runtime:
        with pytest.raises(triolet.DeadlineError, match="3 s"):
            await runtime.generate(prompt, **options)
        assert trio.current_time() == pytest.approx(3.2)


async def test_the_deadline_covers_the_queue(autojump_clock):
    worker = FakeWorker(seconds_per_layer=1)
    async with open_fake_runtime(worker, max_running=1) as runtime, trio.open_nursery() as nursery:
        await nursery.start(hold_open, runtime)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(triolet.DeadlineError):
            await runtime.generate([97], timeout=2.5)
        assert trio.current_time() == 2.5
        nursery.cancel_scope.cancel()


async def test_the_deadline_spares_a_reply_that_was_generated_in_time(autojump_clock):
    async with open_fake_runtime() as runtime:
        async with runtime.stream(PROMPT, max_tokens=5, timeout=1) as stream:
            async for _ in stream:
                await trio.sleep(1)
        assert stream.finish_reason == "length"


async def test_draining_lets_short_replies_finish_and_ends_long_ones(autojump_clock):
    async def too_long(runtime):
        with pytest.raises(triolet.RuntimeClosedError):
            await runtime.generate(PROMPT)

    worker = FakeWorker(seconds_per_layer=0.25)
    async with open_fake_runtime(worker) as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(too_long, runtime)
        nursery.start_soon(check_reply, runtime, PROMPT, 5)
        await trio.testing.wait_all_tasks_blocked()
        nursery.start_soon(runtime.drain, 10)
        await trio.sleep(1)
        await too_long(runtime)
    requests = runtime.statistics().requests
    assert (requests.completed, requests.cancelled, requests.rejected) == (1, 1, 1)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 64])
async def test_a_cached_prompt_leaves_one_token_to_compute(autojump_clock, length):
    async with open_fake_runtime() as runtime:
        await check_reply(runtime, PROMPT[:length], 20)
        reply = await check_reply(runtime, PROMPT[:length], 20)
        assert reply.usage.cached_tokens == (length - 1) // 16 * 16


async def test_salts_share_nothing(autojump_clock):
    async with open_fake_runtime() as runtime:
        hits = [
            (await runtime.generate(PROMPT, max_tokens=1, cache_salt=salt)).usage.cached_tokens
            for salt in ("a", "b", None, "a")
        ]
    assert hits == [0, 0, 0, 64]


async def test_requests_that_arrive_together_compute_their_prefix_once(autojump_clock):
    worker = FakeWorker()
    async with open_fake_runtime(worker) as runtime, trio.open_nursery() as nursery:
        for last in range(4):
            nursery.start_soon(check_reply, runtime, [*[97] * 200, last], 1)
    assert sum(map(sum, worker.steps)) < 300


async def test_prefixes_expire_while_idle_and_their_pages_go_back(autojump_clock):
    worker = FakeWorker()
    async with open_fake_runtime(worker, cache_ttl="1m") as runtime:
        await runtime.generate(PROMPT, max_tokens=1)
        await trio.sleep(50)
        await runtime.generate(PROMPT[:33], max_tokens=1)  # Keeps two of the four alive.
        await trio.sleep(5)
        worker.trimmed.clear()
        await trio.sleep(10)
        assert (runtime.statistics().blocks.cached, len(worker.trimmed)) == (2, 2)
        await trio.sleep(50)
        assert (runtime.statistics().blocks.cached, len(worker.trimmed)) == (0, 4)


async def test_the_cache_size_evicts_the_least_recently_used_leaves(autojump_clock):
    async with open_fake_runtime(cache_size=5 * FakeModel.block_bytes) as runtime:
        await runtime.generate(PROMPT, max_tokens=1)
        await runtime.generate([120] * 49, max_tokens=1)
        assert runtime.statistics().blocks.cached == 5
        assert (await check_reply(runtime, PROMPT, 1)).usage.cached_tokens == 32


async def test_clearing_the_cache_spares_open_requests_but_not_their_prefixes(autojump_clock):
    async with open_fake_runtime() as runtime:
        await runtime.generate([120] * 33, max_tokens=1)
        async with runtime.stream(PROMPT, max_tokens=60, seed=0) as stream:
            tokens = list((await anext(stream)).token_ids)
            assert runtime.clear_cache() == 2
            tokens += [token async for chunk in stream for token in chunk.token_ids]
        assert tokens == expected_tokens(PROMPT, 60, Sampling())
        blocks = runtime.statistics().blocks
        assert blocks.free == blocks.total


class WorkerWithCosts(FakeWorker):
    """Takes a millisecond for each token, and more for later ones."""

    async def run(self, step, grammars):
        positions = [p for span in step.spans for p in range(span.start, len(span.tokens))]
        self.seconds_per_layer = sum(1 + p / 1000 for p in positions) / 1000 / self.layers
        return await super().run(step, grammars)


async def test_a_long_prompt_neither_stalls_a_stream_nor_blocks_a_short_prompt(autojump_clock):
    worker, gaps = WorkerWithCosts(FakeModel(num_blocks=200, max_step_tokens=512)), []

    async def watch(runtime, task_status):
        async with runtime.stream([97], max_tokens=300) as stream:
            await anext(stream)
            task_status.started()
            last = trio.current_time()
            async for _ in stream:
                gaps.append(trio.current_time() - last)
                last = trio.current_time()

    async with open_fake_runtime(worker, max_context=2048) as runtime:
        async with trio.open_nursery() as nursery:
            await nursery.start(watch, runtime)
            nursery.start_soon(check_reply, runtime, [98] * 1500, 1)
            await trio.sleep(0.1)
            started = trio.current_time()
            await check_reply(runtime, [99] * 20, 1)
            assert trio.current_time() - started < 0.2
        assert 0.035 < max(gaps) < 0.05


async def test_speculation_changes_the_number_of_steps_and_not_the_text(autojump_clock):
    steps = {}
    for no_speculate in (False, True):
        worker = FakeWorker()
        async with open_fake_runtime(worker, no_speculate=no_speculate) as runtime:
            await check_reply(runtime, PROMPT, 300)
            tokens = runtime.statistics().tokens
        steps[no_speculate] = len(worker.steps)
        assert (0 < tokens.accepted < tokens.drafted) != no_speculate
    assert steps[False] < 0.7 * steps[True]


async def test_speculation_backs_off_when_its_drafts_are_wrong(autojump_clock, monkeypatch):
    """Each token comes after a run that has been seen before, and is never what followed it."""

    def contrary(history, sampling):
        found = bytes(list(history[:-1])).rfind(bytes(list(history[-8:])))
        return 97 if found < 0 else 97 + 98 - history[found + 8]

    monkeypatch.setattr("tests.fakes.next_token", contrary)
    prompt = random.Random(0).choices([97, 98], k=2000)
    worker = FakeWorker(FakeModel(num_blocks=200))
    async with open_fake_runtime(worker, max_context=4096) as runtime:
        await runtime.generate(prompt, max_tokens=300)
        assert 0 < runtime.statistics().tokens.drafted < 40


async def test_large_reservations_are_refused_before_small_ones(autojump_clock):
    async with open_fake_runtime(buffer_bytes=2**20) as runtime:
        with runtime.reserve(500_000):
            with pytest.raises(triolet.OverloadedError), runtime.reserve(300_000):
                pass
            await check_reply(runtime, PROMPT, 3)
        assert runtime.statistics().memory.reserved_bytes == 0

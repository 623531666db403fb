"""A read of two tiers, under every pattern of hits, misses, errors and cancellation."""

import gc
import itertools
import threading
import weakref

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fakes import FakeModel, FakeWorker, expected_tokens, open_fake_runtime
from tests.runtime.cache.tiers.parts import (
    IDENTITY,
    DictStore,
    metric,
    prompt_of,
    reused_blocks,
    until,
)
from tests.runtime.cache.tiers.test_format import documented
from tests.runtime.request.test_leaving import CancelAtStep
from triolet._protocol import Sampling
from triolet.runtime._cache.tiers._format import Format
from triolet.runtime._cache.tiers._tiers import NUM_LANES, Storage
from triolet.runtime._request._request import Request

STATES = "hit", "miss", "corrupt", "error", "cancel"


class Value(bytearray):
    """Unlike bytes, it can be watched by a weak reference."""

    __hash__ = object.__hash__


class ScriptedStore(DictStore):
    """Answers for each block as its state says. It takes no writes, so the states stay."""

    def __init__(self, name, prompt, states, scope=None):
        super().__init__(name)
        self.values = dict(documented("", prompt[:-1]))
        self.states = dict(zip(self.values, states, strict=True))
        self.scope, self.staged = scope, weakref.WeakSet()

    def get(self, keys):
        self.before_get(keys)
        states = [self.states[key] for key in keys]
        if "error" in states:
            raise OSError("scripted")
        if "cancel" in states:
            trio.from_thread.run_sync(self.scope.cancel)
        return [None if self.states[key] == "miss" else self._stage(key) for key in keys]

    def touch(self, used_at):
        return [self.states.get(key) != "miss" for key in used_at]

    def put(self, values, used_at):
        pass

    def _stage(self, key):
        self.staged.add(value := Value(self.values[key]))
        value[-1] ^= self.states[key] == "corrupt"
        return value


def open_scripted(stores, batch=2, worker=None, cache_timeout=30, **settings):
    storage = Storage(tuple(stores), Format(IDENTITY, FakeModel.block_bytes), batch)
    worker = worker or FakeWorker(seconds_per_layer=0)
    return open_fake_runtime(worker, storage=storage, cache_timeout=cache_timeout, **settings)


def usable_run(pattern, batch):
    """How many blocks precede the earliest gap, or None if the request is cancelled first."""
    if pattern[0] == ("miss", "miss"):
        return 0
    working = [0, 1]
    for start in range(0, len(pattern), batch):
        gaps = list(range(len(pattern)))[start : start + batch]
        for tier in list(working):
            states = [pattern[index][tier] for index in gaps]
            if "error" in states:
                working.remove(tier)
            elif "cancel" in states:
                return None
            else:
                gaps = [index for index in gaps if pattern[index][tier] != "hit"]
        if gaps:
            return gaps[0]
    return len(pattern)


async def assert_balanced(runtime, stores):
    """Each block is free or cached, once, each lane is back, and no fetched value is alive."""
    cache = runtime._cache
    free = [*cache.pool._resident, *cache.pool._trimmed]
    assert sorted([*free, *(node.block for node in cache.nodes())]) == list(range(cache.pool.total))
    assert runtime.statistics().blocks.leased == runtime.statistics().memory.reserved_bytes == 0
    assert runtime._tiers._reader._lanes.value == NUM_LANES
    await until(lambda: not any(store.staged for store in stores))


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    leaked = [each for each in gc.get_objects() if type(each) is Request]
    gc.enable()
    assert leaked == []


async def check(pattern, batch):
    prompt, scope, reused = prompt_of(len(pattern)), trio.CancelScope(), None
    stores = [
        ScriptedStore(name, prompt, states, scope)
        for name, states in zip(("near", "far"), zip(*pattern, strict=True), strict=True)
    ]
    async with open_scripted(stores, batch) as runtime:
        with scope:
            reused = await reused_blocks(runtime, prompt)
        assert reused == usable_run(pattern, batch), pattern
        await assert_balanced(runtime, stores)
        await runtime.drain(0)


@pytest.mark.parametrize("batch", [1, 2])
async def test_every_pattern_of_two_blocks(batch):
    for pattern in itertools.product(itertools.product(STATES, repeat=2), repeat=2):
        await check(pattern, batch)


MOSTLY_HITS = st.sampled_from([*["hit"] * 6, "miss", *STATES])


@settings(max_examples=200)
@given(st.lists(st.tuples(MOSTLY_HITS, MOSTLY_HITS), min_size=3, max_size=12), st.integers(1, 5))
def test_longer_patterns(pattern, batch):
    trio.run(check, pattern, batch)


async def test_cancelling_a_read_at_every_checkpoint():
    prompt = prompt_of(6)
    for number in itertools.count(1):
        near = ScriptedStore("near", prompt, ["hit", "miss", "hit", "hit", "miss", "hit"])
        far = ScriptedStore("far", prompt, ["miss", "hit", "miss", "miss", "miss", "hit"])
        async with open_scripted([near, far]) as runtime:
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, number))
                await reused_blocks(runtime, prompt)
            trio.lowlevel.remove_instrument(instrument)
            await assert_balanced(runtime, [near, far])
            assert await reused_blocks(runtime, prompt) >= 4
        if not scope.cancel_called:
            break
    assert number > 30


@pytest.mark.parametrize("leaves", [False, True], ids=["deadline", "client leaves"])
async def test_a_tier_that_hangs_in_mid_read_holds_nobody(leaves):
    prompt, scope, released = prompt_of(6), trio.CancelScope(), threading.Event()
    store = ScriptedStore("near", prompt, ["hit"] * 6)

    def hang(keys):
        if list(store.values)[4] in keys:
            if leaves:
                trio.from_thread.run_sync(scope.cancel)
            released.wait()

    store.before_get = hang
    async with open_scripted([store], cache_timeout=30 if leaves else 1) as runtime:
        with scope:
            assert await reused_blocks(runtime, prompt) == 4
        assert scope.cancelled_caught == leaves
        assert metric(runtime, "up", tier="near") == leaves
        assert runtime.statistics().blocks.leased == 0
        released.set()
        await assert_balanced(runtime, [store])
        await until(lambda: metric(runtime, "up", tier="near"))


async def test_requests_that_queue_for_a_small_pool_still_get_their_hits():
    store, prompts = DictStore(), [prompt_of(6, first) for first in range(8)]
    store.staged = ()
    for prompt in prompts:
        store.values |= documented("", prompt[:-1])
    worker, reused = FakeWorker(FakeModel(num_blocks=12), seconds_per_layer=0), []

    async def ask(runtime, prompt):
        reused.append(await reused_blocks(runtime, prompt))

    async with open_scripted([store], worker=worker) as runtime:
        async with trio.open_nursery() as nursery:
            for prompt in prompts * 4:
                nursery.start_soon(ask, runtime, prompt)
        await assert_balanced(runtime, [store])
    assert (
        reused.count(6) >= 20
    )  # Not all: one whose prefix was in memory may lose it in the queue.


@pytest.mark.parametrize("batch", range(3))
async def test_a_request_that_is_preempted_in_mid_read_reads_again(batch):
    prompt, calls = prompt_of(6), itertools.count()
    store = ScriptedStore("near", prompt, ["hit"] * 6)

    def preempt():
        scheduler = runtime._engine.scheduler
        scheduler._preempt(*scheduler._sequences)
        runtime._engine.wake()

    store.before_get = lambda keys: next(calls) == batch and trio.from_thread.run_sync(preempt)
    async with open_scripted([store]) as runtime:
        assert await reused_blocks(runtime, prompt) == 6
        assert metric(runtime, "blocks_total", tier="near", event="hit") > 6
        await assert_balanced(runtime, [store])


async def test_a_late_read_fills_the_positions_that_it_set_out_to_fill():
    """Meanwhile its reply has lost its seat, and come back to find the prefix's start cached."""
    store, prompts, late = DictStore(), [prompt_of(6, 0), prompt_of(6, 1)], []
    released = threading.Event()
    for prompt in prompts:
        store.values |= documented("", prompt[:-1])
    store.before_get = lambda keys: late.append(keys) or released.wait()
    async with open_scripted([store], max_running=2) as runtime:
        async with runtime.stream(prompts, max_tokens=8, temperature=0) as stream:
            await until(lambda: len(late) == 2)
            for prompt in prompts:  # Scoring a prompt computes it, and asks no tier.
                await runtime.generate(prompt[:17], max_tokens=1, prompt_logprobs=True)
            await trio.testing.wait_all_tasks_blocked()
            released.set()
            async for _ in stream:
                pass
        for prompt, choice in zip(prompts, stream.choices, strict=True):
            assert list(choice.token_ids) == expected_tokens(prompt, 8, Sampling(temperature=0))
            assert await reused_blocks(runtime, prompt) == 6


async def test_a_write_that_hangs_holds_no_request_and_no_block():
    store = DictStore()
    store.takes_writes.clear()
    worker = FakeWorker(FakeModel(num_blocks=8), seconds_per_layer=0)
    async with open_scripted([store], worker=worker, cache_size=0) as runtime:
        for first in range(5):
            assert await reused_blocks(runtime, prompt_of(7, first)) == 0
        assert metric(runtime, "backlog", tier="dict") == 7
        store.takes_writes.set()
        await until(lambda: runtime.statistics().blocks.free == 8)
    expected = dict(item for n in range(5) for item in documented("", prompt_of(7, n)[:-1]))
    assert store.values.items() <= expected.items()
    assert store.values.keys() >= dict(documented("", prompt_of(7, 4)[:-1])).keys()

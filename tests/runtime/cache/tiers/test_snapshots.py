"""A hybrid's snapshots in the tiers."""

import hashlib
import itertools
import struct
from array import array

import pytest
import trio

from tests.fakes import END, FakeModel, FakeWorker
from tests.runtime.cache.tiers.parts import (
    DictStore,
    metric,
    open_tiered,
    prompt_of,
    reused_blocks,
    until,
)
from tests.runtime.cache.tiers.test_format import documented, documented_entry
from tests.runtime.cache.tiers.test_gaps import assert_balanced, open_scripted
from tests.runtime.request.test_leaving import CancelAtStep
from triolet.runtime._cache.tiers import _search

STATE = 5  # In blocks, so that it takes several batches.
PROMPT = prompt_of(8)
PROMPT[50] = END  # So it has snapshots after 3 blocks and after 8.


def hybrid(num_blocks=64):
    return FakeWorker(FakeModel(num_blocks, blocks_per_state=STATE), seconds_per_layer=0)


def documented_snapshot(tokens):
    """The keys and values of its pieces, as docs/reference/stored-format.md defines them."""
    digest = hashlib.sha256(b"").digest()
    for start in range(0, len(tokens), 16):
        digest = hashlib.sha256(digest + struct.pack("<16i", *tokens[start : start + 16])).digest()
    for index, piece in enumerate(hybrid().model.state_after(array("i", tokens))):
        name = hashlib.sha256(digest + b"state" + struct.pack("<i", index)).digest()
        yield documented_entry(name, bytes(piece))


BLOCKS = dict(documented("", PROMPT[:-1]))
SHALLOW, DEEP = (dict(documented_snapshot(PROMPT[: 16 * depth])) for depth in (3, 8))


def full_store(name="dict"):
    store = DictStore(name)
    store.values, store.staged = BLOCKS | SHALLOW | DEEP, ()
    return store


@pytest.mark.parametrize("cache_size", [None, 0])
async def test_a_tier_is_given_exactly_the_promised_bytes(cache_size):
    store = DictStore()
    async with open_scripted([store], worker=hybrid(), cache_size=cache_size) as runtime:
        await reused_blocks(runtime, PROMPT)
        await until(lambda: not metric(runtime, "backlog", tier="dict"))
        assert store.values == BLOCKS | SHALLOW | DEEP
        await until(lambda: runtime.statistics().blocks.cached == (cache_size is None) * 18)


async def test_a_reply_stores_only_its_last_snapshot():
    store, prompt = DictStore(), PROMPT[:9]
    async with open_scripted([store], worker=hybrid(), no_speculate=True) as runtime:
        whole = prompt + list((await runtime.generate(prompt, max_tokens=80)).token_ids)
    assert store.values == dict([*documented("", whole[:80]), *documented_snapshot(whole[:80])])


async def test_snapshots_outlive_a_runtime_and_are_not_written_again(place):
    async with open_tiered(hybrid(), **place) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 0
    async with open_tiered(hybrid(), **place) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 8
        assert await reused_blocks(runtime, PROMPT[:100]) == 3
        await runtime.drain(30)
        [tier] = (each.store.name for each in runtime._tiers._tiers)
        assert metric(runtime, "blocks_total", tier=tier, event="hit") == 8 + 3 + 2 * STATE
        # Only the snapshot at the end of the shorter prompt is new.
        assert metric(runtime, "blocks_total", tier=tier, event="stored") == STATE


async def test_a_restored_snapshot_stays_in_memory():
    store = full_store()
    async with open_scripted([store], worker=hybrid()) as runtime:
        await runtime.generate(PROMPT, max_tokens=60)
        store.values.clear()
        assert await reused_blocks(runtime, PROMPT) == 8


@pytest.mark.parametrize("keys_at_a_time", [2, 256])
async def test_a_read_ends_at_the_deepest_snapshot_that_is_whole(monkeypatch, keys_at_a_time):
    monkeypatch.setattr(_search, "KEYS_AT_A_TIME", keys_at_a_time)
    for lost in full_store().values:
        store = full_store()
        del store.values[lost]
        expected = 8 if lost in SHALLOW else 0 if lost in list(BLOCKS)[:3] else 3
        async with open_scripted([store], worker=hybrid()) as runtime:
            assert await reused_blocks(runtime, PROMPT) == expected
            num_read = metric(runtime, "blocks_total", tier="dict", event="hit")
            assert num_read == (expected and expected + STATE)


@pytest.mark.parametrize("has_shallow_in_memory", [False, True])
async def test_a_damaged_block_or_piece_is_a_miss_and_is_written_again(has_shallow_in_memory):
    for damaged in [*list(BLOCKS)[3:], *DEEP]:
        store = full_store()
        store.values[damaged] = store.values[damaged][:-1] + b"?"
        async with open_scripted([store], worker=hybrid()) as runtime:
            if has_shallow_in_memory:
                await reused_blocks(runtime, PROMPT[:52])
            assert await reused_blocks(runtime, PROMPT) == 3 * has_shallow_in_memory
        assert store.values == full_store().values


async def test_two_tiers_supply_one_snapshot_between_them_and_both_end_up_whole():
    near, far = full_store("near"), full_store("far")
    for key, store in zip(BLOCKS | DEEP, itertools.cycle([near, far])):
        del store.values[key]
    async with open_scripted([near, far], worker=hybrid()) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 8
    assert near.values == far.values == full_store().values


async def test_a_search_that_fails_is_a_miss():
    def fail(keys):
        raise OSError("down")

    store = full_store()
    store.contains = fail
    async with open_scripted([store], worker=hybrid()) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 0
        assert metric(runtime, "errors_total", tier="dict", operation="read") == 1


async def test_a_pool_with_room_for_one_state_reads_a_snapshot():
    async with open_scripted([full_store()], worker=hybrid(9 + STATE)) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 8


@pytest.mark.parametrize("batch", range(7))
async def test_a_request_that_is_preempted_in_mid_read_reads_again(batch):
    store, calls = full_store(), itertools.count()

    def preempt():
        scheduler = runtime._engine.scheduler
        scheduler._preempt(*scheduler._sequences)
        runtime._engine.wake()

    store.before_get = lambda keys: next(calls) == batch and trio.from_thread.run_sync(preempt)
    async with open_scripted([store], worker=hybrid()) as runtime:
        assert await reused_blocks(runtime, PROMPT) == 8
        assert metric(runtime, "blocks_total", tier="dict", event="hit") > 8 + STATE


async def test_cancelling_a_read_at_every_checkpoint():
    for number in itertools.count(1):
        async with open_scripted([store := full_store()], worker=hybrid()) as runtime:
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, number))
                await reused_blocks(runtime, PROMPT)
            trio.lowlevel.remove_instrument(instrument)
            await assert_balanced(runtime, [store])
            assert await reused_blocks(runtime, PROMPT) == 8
        if not scope.cancel_called:
            break
    assert number > 30

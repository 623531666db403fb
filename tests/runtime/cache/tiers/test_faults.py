"""A real model on real stores. After each fault the reply is that of a cold run, to the bit."""

import random
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

import triolet
from tests.checkpoints import make_tiny_checkpoint
from tests.runtime.cache.tiers.parts import metric, stored_files, until
from tests.runtime.cache.tiers.test_stores import complaints
from triolet.runtime._cache.tiers import _tiers, _valkey

PROMPT = random.Random(0).choices(range(100, 40_000), k=20 * 16 + 1)


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(_tiers, "BATCH_BYTES", 4 * 4096)


@asynccontextmanager
async def started(model, **settings):
    async with triolet.open_runtime(model, threads=1, cache_timeout=30, **settings) as runtime:
        yield runtime
        assert runtime.statistics().blocks.leased == 0


async def ask(runtime, prompt=PROMPT):
    """The log-probabilities show a wrong block even where the tokens would not."""
    reply = await runtime.generate(prompt, max_tokens=8, temperature=0, logprobs=0)
    assert len(reply.logprobs) == 8
    return list(reply.logprobs), reply.usage.cached_tokens // 16


async def ask_once(model, **settings):
    async with started(model, **settings) as runtime:
        return await ask(runtime)


@pytest.fixture(scope="module")
def cold(tiny_checkpoint):
    return trio.run(ask_once, tiny_checkpoint)[0]


async def test_a_key_deleted_from_the_middle(tiny_checkpoint, valkey, tmp_path, cold):
    await ask_once(tiny_checkpoint, cache_url=valkey.url, cache_dir=tmp_path)
    assert valkey.client.delete(f"triolet-kv-1:{stored_files(tmp_path)[9].name}") == 1
    assert await ask_once(tiny_checkpoint, cache_url=valkey.url) == (cold, 9)
    assert await ask_once(tiny_checkpoint, cache_url=valkey.url) == (cold, 20)


DAMAGE = {
    "truncated": lambda value, other: value[:-100],
    "a flipped bit": lambda value, other: value[:999] + bytes([value[999] ^ 1]) + value[1000:],
    "another block": lambda value, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_block(tiny_checkpoint, valkey, tmp_path, cold, caplog, damage):
    both = {"cache_dir": tmp_path, "cache_url": valkey.url}
    await ask_once(tiny_checkpoint, **both)
    files = stored_files(tmp_path)
    for path in files[6], files[15]:
        path.write_bytes(value := damage(path.read_bytes(), files[0].read_bytes()))
        valkey.client.set(f"triolet-kv-1:{path.name}", value)
    async with started(tiny_checkpoint, **both) as runtime:
        assert await ask(runtime) == (cold, 6)
        for tier in "disk", "valkey":
            assert metric(runtime, "blocks_total", tier=tier, event="corrupt") == 1
    assert len(complaints(caplog)) == 2
    assert await ask_once(tiny_checkpoint, **both) == (cold, 20)


async def test_valkey_killed_in_mid_read(tiny_checkpoint, valkey, cold, caplog, monkeypatch):
    await ask_once(tiny_checkpoint, cache_url=valkey.url)
    get, batches = _valkey.ValkeyStore.get, []

    def get_and_kill(store, keys):
        batches.append(keys)
        if len(batches) == 3:
            valkey.kill()
        return get(store, keys)

    monkeypatch.setattr(_valkey.ValkeyStore, "get", get_and_kill)
    async with started(tiny_checkpoint, cache_url=valkey.url) as runtime:
        assert await ask(runtime) == (cold, 2 * len(batches[0]))
        assert metric(runtime, "up", tier="valkey") == 0
        valkey.start()
        await until(lambda: valkey.client.dbsize() == 20)
        await until(lambda: metric(runtime, "up", tier="valkey"))
        assert await ask_once(tiny_checkpoint, cache_url=valkey.url) == (cold, 20)
    assert len(complaints(caplog)) == 1


async def test_a_quota_smaller_than_the_prompt(tiny_checkpoint, tmp_path, cold):
    place = {"cache_dir": tmp_path, "cache_dir_size": 50_000}
    assert await ask_once(tiny_checkpoint, **place) == (cold, 0)
    sizes = [path.stat().st_size for path in stored_files(tmp_path)]
    assert 25_000 < sum(sizes) <= 50_000
    reply, reused = await ask_once(tiny_checkpoint, **place)
    assert reply == cold
    assert 45_000 // sizes[0] <= reused <= len(sizes)  # Eviction stops at nine tenths.


# Kills itself when it has written half of its eighth block.
KILLED_IN_MID_WRITE = """
import itertools, os, signal, sys, trio, triolet
from pathlib import Path

renames = itertools.count(1)

def watch(event, arguments):
    if event == "os.rename" and Path(arguments[0]).name == "partial" and next(renames) == 8:
        os.truncate(arguments[0], 2000)
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with triolet.open_runtime(sys.argv[1], threads=1, cache_dir=sys.argv[2]) as runtime:
        await runtime.generate(list(map(int, sys.argv[3:])), max_tokens=1)

sys.addaudithook(watch)
trio.run(main)
"""


def test_a_process_killed_in_mid_write(tiny_checkpoint, tmp_path, cold):
    command = [sys.executable, "-c", KILLED_IN_MID_WRITE, tiny_checkpoint, tmp_path, *PROMPT]
    assert subprocess.run(list(map(str, command))).returncode == -9
    assert (tmp_path / "triolet-kv-1/partial").exists()
    assert trio.run(lambda: ask_once(tiny_checkpoint, cache_dir=tmp_path)) == (cold, 7)
    assert not (tmp_path / "triolet-kv-1/partial").exists()
    assert len(stored_files(tmp_path)) == 20


async def test_another_model_gets_no_hit(tiny_checkpoint, tmp_path, place):
    other = make_tiny_checkpoint(tmp_path / "other", rope_theta=500)
    await ask_once(tiny_checkpoint, **place)
    assert await ask_once(other, **place) == await ask_once(other)


async def test_the_torch_back_end_has_blocks_of_its_own(tiny_checkpoint, tmp_path):
    await ask_once(tiny_checkpoint, cache_dir=tmp_path)
    first, none = await ask_once(tiny_checkpoint, cache_dir=tmp_path, backend="torch")
    second, every = await ask_once(tiny_checkpoint, cache_dir=tmp_path, backend="torch")
    assert (none, every) == (0, 20)
    assert [it.logprob for it in second] == pytest.approx([it.logprob for it in first], abs=1e-4)

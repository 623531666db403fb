"""A real folder and a real Valkey, under the fake model, whose text shows any wrong block."""

import logging
import os
import re
import shutil
import signal
import stat
import time
from contextlib import suppress
from functools import partial

import pytest
import trio

import triolet
from tests.fakes import FakeWorker
from tests.runtime.cache.tiers.parts import (
    PASSWORD,
    metric,
    open_tiered,
    prompt_of,
    reused_blocks,
    stored_files,
    until,
)
from tests.runtime.cache.tiers.test_format import documented
from triolet._settings import RuntimeSettings

PROMPT = prompt_of(8)
KEYS = [f"triolet-kv-1:{key}" for key, _ in documented("", PROMPT[:-1])]
VALUE_BYTES = 84


async def after_a_start(prompt=PROMPT, options=None, **settings):
    async with open_tiered(**settings) as runtime:
        reused = await reused_blocks(runtime, prompt, **options or {})
    assert runtime.statistics().blocks.leased == 0
    return reused


def complaints(caplog):
    warnings = (each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING)
    return [each for each in warnings if not each.startswith("the chat template")]


async def test_a_restart_finds_its_prefixes_and_nobody_else_does(place):
    assert await after_a_start(**place) == 0
    assert await after_a_start(**place) == 8
    assert await after_a_start([*PROMPT[:50], *[120] * 40], **place) == 3
    assert await after_a_start(options={"cache_salt": "other"}, **place) == 0
    assert await after_a_start(identity=bytes(range(31)) + b"x", **place) == 0


async def test_scoring_a_prompt_takes_nothing_from_a_tier(place):
    await after_a_start(**place)
    assert await after_a_start(options={"prompt_logprobs": True}, **place) == 0


async def test_the_tiers_fill_each_others_gaps(tmp_path, valkey):
    both = {"cache_dir": tmp_path, "cache_url": valkey.url}
    await after_a_start(**both)
    files = stored_files(tmp_path)
    for index in 0, 3, 6:
        files[index].unlink()
    files[2].write_bytes(b"junk")
    valkey.client.delete(KEYS[1], KEYS[6])
    assert await after_a_start(**both) == 6
    assert await after_a_start(cache_dir=tmp_path) == await after_a_start(cache_url=valkey.url) == 8


async def test_an_idle_runtime_stores_all_that_it_has_cached(tmp_path, valkey):
    async with open_tiered(cache_dir=tmp_path, cache_url=valkey.url) as runtime:
        for first in range(6):
            await reused_blocks(runtime, prompt_of(9, first))
        assert runtime.statistics().blocks.cached == 54
        await until(lambda: len(stored_files(tmp_path)) == valkey.client.dbsize() == 54)


async def test_with_no_cache_in_memory_the_tiers_still_serve(place):
    async with open_tiered(cache_size=0, **place) as runtime:
        for expected in 0, 8, 8:
            assert await reused_blocks(runtime, PROMPT) == expected
            assert runtime.statistics().blocks.cached == 0
            await until(lambda: runtime.statistics().blocks.free == 64)


async def test_clearing_the_cache_clears_this_models_blocks_in_the_tiers(place):
    other = {"identity": bytes(32), **place}
    await after_a_start(**other)
    await after_a_start(**place)
    await after_a_start(prompt_of(3, first=1), **place)
    async with open_tiered(**place) as runtime:
        runtime.clear_cache()
        assert await reused_blocks(runtime, PROMPT) == 0
    assert await after_a_start(prompt_of(3, first=1), **place) == 0
    assert await after_a_start(**place) == await after_a_start(**other) == 8


async def test_blocks_expire_in_every_tier_even_if_nobody_asks(tmp_path, valkey):
    async with open_tiered(cache_dir=tmp_path, cache_url=valkey.url, cache_ttl=2) as runtime:
        await reused_blocks(runtime, PROMPT)
        await until(lambda: valkey.client.dbsize() and os.listdir(tmp_path / "triolet-kv-1")[1:])
        await until(lambda: not (valkey.client.dbsize() or any(tmp_path.glob("*/*-*"))))
        assert await reused_blocks(runtime, PROMPT) == 0


def age(files, seconds):
    for path in files:
        os.utime(path, (0, time.time() - seconds))


async def test_a_file_past_its_life_is_a_miss_before_it_is_deleted(tmp_path):
    await after_a_start(cache_dir=tmp_path)
    async with open_tiered(cache_dir=tmp_path, cache_ttl=600) as runtime:
        await trio.sleep(0.1)
        age(stored_files(tmp_path)[5:], 601)
        assert await reused_blocks(runtime, PROMPT) == 5


async def test_a_hit_in_memory_renews_the_blocks_in_every_tier(tmp_path, valkey):
    """Even while another request holds them all the time."""
    await after_a_start(cache_dir=tmp_path, cache_url=valkey.url)
    async with (
        open_tiered(cache_dir=tmp_path, cache_url=valkey.url, cache_ttl=600) as runtime,
        runtime.stream(PROMPT) as never_read,
    ):
        await anext(never_read)
        await until(lambda: runtime.statistics().requests.paused)
        await until(lambda: not any(metric(runtime, "backlog", tier=t) for t in ("disk", "valkey")))
        files = [tmp_path / key.replace(":", "/") for key in KEYS]
        age(files, 500)
        for key in KEYS:
            valkey.client.expire(key, 100)
        await reused_blocks(runtime, PROMPT)
        await until(lambda: all(time.time() - path.stat().st_mtime < 100 for path in files))
        await until(lambda: all(500 < valkey.client.ttl(key) <= 600 for key in KEYS))


async def test_a_full_quota_keeps_the_latest_prompts_and_their_beginnings(tmp_path):
    place = {"cache_dir": tmp_path, "cache_dir_size": 20 * VALUE_BYTES}
    for first in range(5):
        await after_a_start(prompt_of(8, first), **place)
        assert len(stored_files(tmp_path)) <= 20
    assert await after_a_start(prompt_of(8, 4), **place) == 8
    assert await after_a_start(prompt_of(8, 0), **place) == 0
    await after_a_start(prompt_of(50, 9), **place)
    assert 18 <= await after_a_start(prompt_of(50, 9), **place) <= 20


async def test_two_runtimes_share_a_folder_and_its_quota(tmp_path):
    place = {"cache_dir": tmp_path, "cache_dir_size": 30 * VALUE_BYTES}

    async def fill(firsts):
        async with open_tiered(**place) as runtime:
            for first in firsts:
                await reused_blocks(runtime, prompt_of(4, first))
        assert metric(runtime, "errors_total", tier="disk", operation="write") == 0

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fill, range(12))
        nursery.start_soon(fill, range(6, 18))
    assert 20 <= len(stored_files(tmp_path)) <= 30
    async with open_tiered(**place) as one, open_tiered(**place) as other:
        await reused_blocks(one, prompt_of(8, 99))
        await one.drain(30)
        assert await reused_blocks(other, prompt_of(8, 99)) == 8


async def test_files_are_private_and_other_peoples_are_left_alone(tmp_path):
    folder = tmp_path / "triolet-kv-1"
    folder.mkdir(mode=0o755)
    strangers = [tmp_path / "notes.txt", tmp_path / KEYS[0].partition(":")[2], folder / "notes.txt"]
    for path in strangers:
        path.write_text("x" * 10_000)
    age(strangers, 10**6)
    async with open_tiered(cache_dir=tmp_path, cache_dir_size=4 * VALUE_BYTES) as runtime:
        await reused_blocks(runtime, PROMPT)
        await runtime.drain(30)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in stored_files(tmp_path)}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
        runtime.clear_cache()
        await until(lambda: not any(folder.glob("*-*")))
    assert all(path.exists() for path in strangers)


async def test_a_folder_that_breaks_is_a_miss_until_it_returns(tmp_path, caplog):
    folder = tmp_path / "triolet-kv-1"
    await after_a_start(cache_dir=tmp_path)
    shutil.copytree(folder, tmp_path / "spare")
    async with open_tiered(cache_dir=tmp_path) as runtime:
        await trio.sleep(0.1)
        shutil.rmtree(folder)
        folder.write_text("not a folder")
        assert await reused_blocks(runtime, PROMPT) == 0
        assert await reused_blocks(runtime, prompt_of(2, first=1)) == 0
        assert metric(runtime, "up", tier="disk") == 0
        folder.unlink()
        await until(lambda: metric(runtime, "up", tier="disk"))
        await until(lambda: len(list(folder.glob("*-*"))) == 10)
    assert len(complaints(caplog)) == 1


async def test_a_full_valkey_is_still_read_and_is_written_again_later(valkey, caplog):
    await after_a_start(cache_url=valkey.url)
    valkey.client.config_set("maxmemory", 1)
    async with open_tiered(cache_url=valkey.url) as runtime:
        await reused_blocks(runtime, prompt_of(4, first=1))
        await until(lambda: metric(runtime, "errors_total", tier="valkey", operation="write") > 1)
        assert await reused_blocks(runtime, PROMPT) == 8
        valkey.client.config_set("maxmemory", 0)
        await until(lambda: valkey.client.dbsize() == 12)
    [line] = complaints(caplog)
    assert "maxmemory" in line
    assert "TKV" not in line


async def test_a_frozen_valkey_costs_one_timeout_and_no_more(valkey, caplog):
    await after_a_start(cache_url=valkey.url)
    async with open_tiered(cache_url=valkey.url, cache_timeout=0.5) as runtime:
        valkey.process.send_signal(signal.SIGSTOP)
        assert await reused_blocks(runtime, PROMPT) == 0
        for first in range(1, 6):
            await reused_blocks(runtime, prompt_of(1, first))
        assert metric(runtime, "errors_total", tier="valkey", operation="read") < 5
        assert len(complaints(caplog)) == 1
        valkey.process.send_signal(signal.SIGCONT)
        await until(lambda: valkey.client.dbsize() == 13)


async def test_a_drain_does_not_wait_for_a_dead_tier_past_its_timeout(valkey):
    async with open_tiered(FakeWorker(), cache_url=valkey.url, cache_timeout=60) as runtime:
        await reused_blocks(runtime, PROMPT)
        valkey.process.send_signal(signal.SIGSTOP)
        with trio.fail_after(30):
            await runtime.drain(0.2)


async def test_a_user_who_may_only_read_and_write_is_enough(valkey, caplog):
    valkey.client.execute_command(
        "ACL", "SETUSER", "narrow", "on", ">word", "~*", "+@read", "+@write"
    )
    url = f"redis://narrow:word@127.0.0.1:{valkey.port}"
    assert await after_a_start(cache_url=url) == 0
    assert await after_a_start(cache_url=url) == 8
    assert complaints(caplog) == []


@pytest.mark.parametrize("opening", [b"$400000000\r\n", b"+", b"*400000000\r\n"])
async def test_an_answer_that_is_too_large_is_a_miss_and_is_not_read(opening, caplog, nursery):
    most_sent = 0

    async def answer(stream):
        nonlocal most_sent
        with suppress(trio.BrokenResourceError):
            async for data in stream:
                if b"GETRANGE" not in data:
                    await stream.send_all(b":1\r\n" * len(re.findall(rb"\*\d+\r\n\$", data)))
                    continue
                await stream.send_all(opening)
                piece = b"$1000\r\n" + bytes(1000) + b"\r\n" if b"*" in opening else bytes(1000)
                for count in range(4000):
                    await stream.send_all(piece * 100)
                    most_sent = max(most_sent, count * 100_000)

    [listener] = await nursery.start(partial(trio.serve_tcp, answer, 0, host="127.0.0.1"))
    assert (
        await after_a_start(cache_url=f"redis://127.0.0.1:{listener.socket.getsockname()[1]}") == 0
    )
    assert 0 < most_sent < 20_000_000
    assert "larger than what was asked for" in caplog.text


async def test_a_wrong_password_is_a_miss_and_stays_out_of_the_log(valkey, caplog):
    url = valkey.url.replace(PASSWORD, "hunter2")
    assert await after_a_start(cache_url=url) == 0
    assert len(complaints(caplog)) == 1
    assert "hunter2" not in caplog.text + repr(RuntimeSettings(cache_url=url))


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1:1",
        ":hunter2@127.0.0.1:1",
        "redis://user:hunter2/x@127.0.0.1:1",
        "redis://user:hunter2#x@127.0.0.1:1",
        "redis://user:hunter2",
        "redis://:hunter2@127.0.0.1:1/zero",
        "redis://127.0.0.1:1?hunter2=1",
        "redis://127.0.0.1:1?socket_timeout=hunter2",
    ],
)
async def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(triolet.StartupError, match="--cache-url") as caught:
        await after_a_start(cache_url=url)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__


async def test_a_folder_that_can_never_work_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(triolet.StartupError, match="can't use --cache-dir"):
        await after_a_start(cache_dir=tmp_path / "file")
    with pytest.raises(triolet.StartupError, match="one block takes 84"):
        await after_a_start(cache_dir=tmp_path, cache_dir_size=83)

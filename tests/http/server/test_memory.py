import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest

from tests import servers
from tests.checkpoints import make_tiny_checkpoint
from tests.http.clients import ENDLESS, HI, encode, eventually, open_fake_site
from tests.servers import running_server
from triolet._protocol import BLOCK_TOKENS
from triolet._units import MIB
from triolet.http._server._connection import Connection
from triolet.http._server._exchange import Exchange


@pytest.mark.parametrize("how", ["read", "close", "reset", "half-close", "mid-body"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_request_is_freed_without_the_collector(how, stream):
    """What waits for the collector is no longer counted, and can be a whole body."""
    body = ENDLESS | {"stream": stream} | ({"max_tokens": 2} if how == "read" else {})
    request = encode("POST", "/v1/completions", body, connection="close")

    def count_alive():
        return sum(type(each) in (Connection, Exchange) for each in gc.get_objects())

    async with open_fake_site() as site:
        gc.collect()
        gc.disable()
        num_before = count_alive()
        try:
            async with site.connect(request[:-1]) as client:
                await eventually(lambda: count_alive() == num_before + 2)
                if how != "mid-body":
                    await client.send(request[-1:])
                    await eventually(lambda: site.runtime.statistics().tokens.generated)
                    await (client.read() if how == "read" else client.leave(how))
            await site.wait_until_empty()
            await eventually(lambda: count_alive() == num_before, seconds=2)
        finally:
            gc.enable()


async def test_requests_that_fill_the_buffers_leave_room_for_health_checks():
    async with (
        open_fake_site(buffer_bytes=4 * MIB, max_running=1) as site,
        AsyncExitStack() as held,
    ):
        request = encode("POST", "/v1/completions", ENDLESS | {"max_tokens": 500})
        while True:
            client = await held.enter_async_context(site.connect(request))
            if (response := await client.head()).status != 200:
                break
        assert response.status == 429
        for _ in range(5):  # Each stays connected.
            client = await held.enter_async_context(site.connect(encode("GET", "/health")))
            assert (await client.read()).status == 200


def advised_budget_mib(model):
    command = [sys.executable, "-m", "triolet", "serve", model, "--port=0", "--memory-budget=1M"]
    complaint = subprocess.run(command, capture_output=True, text=True).stderr
    return int(re.search(r"use --memory-budget (\d+)MiB", complaint)[1])


def memory_mib(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


def send_unique_prompts(server, num_blocks):
    def send(number):
        body = {"prompt": [number] * (4 * BLOCK_TOKENS + 1), "max_tokens": 1}
        client.post("/v1/completions", json=body).raise_for_status()

    with httpx.Client(base_url=server.url, timeout=60) as client, ThreadPoolExecutor(4) as users:
        list(users.map(send, range(num_blocks // 4)))


@pytest.fixture(scope="module")
def wide_checkpoint(tmp_path_factory):
    """Little to compute, and half a MiB for each block."""
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    folder = make_tiny_checkpoint(tmp_path_factory.mktemp("wide"), num_hidden_layers=4, **shape)
    with running_server(folder):  # Compiling raises the least budget, and leaves it all spare.
        return folder


@pytest.fixture(scope="module")
def tight_budget(wide_checkpoint):
    return advised_budget_mib(wide_checkpoint)


def test_the_peak_stays_under_the_budget_and_clearing_the_cache_gives_it_back(
    wide_checkpoint, tight_budget
):
    with running_server(wide_checkpoint, "--memory-budget", f"{tight_budget}MiB") as server:
        send_unique_prompts(server, 16)
        idle = memory_mib(server, "RssAnon")
        send_unique_prompts(server, 3 * server.stats()["blocks"]["total"])
        cached = server.wait_until_idle()["memory"]["cached_bytes"] / MIB
        assert cached > 64
        assert memory_mib(server, "RssAnon") > idle + 0.8 * cached
        assert memory_mib(server, "VmHWM") <= tight_budget
        httpx.delete(f"{server.url}/cache").raise_for_status()
        servers.eventually(lambda: memory_mib(server, "RssAnon") < idle)


def test_memory_falls_when_prefixes_expire_in_an_idle_server(wide_checkpoint):
    with running_server(wide_checkpoint, "--cache-ttl", "3s") as server:
        send_unique_prompts(server, 16)
        idle = memory_mib(server, "RssAnon")
        send_unique_prompts(server, 128)
        assert memory_mib(server, "RssAnon") > idle + 16
        servers.eventually(lambda: memory_mib(server, "RssAnon") < idle)  # Asking it nothing.


def test_stored_responses_stay_under_the_budget_and_give_their_memory_back(
    wide_checkpoint, tight_budget
):
    flags = "--memory-budget", f"{tight_budget}MiB", "--response-ttl", "3s"
    with (
        running_server(wide_checkpoint, *flags) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):

        def store(number):
            items = [{"type": "reasoning", "id": f"{number:04}{i:04}" * 2000} for i in range(100)]
            body = {"input": [*HI, *items], "max_output_tokens": 1}
            client.post("/v1/responses", json=body).raise_for_status()

        store(0)
        idle = memory_mib(server, "RssAnon")
        for number in range(1, 50):  # Each has 1.5 MiB.
            store(number)
        assert memory_mib(server, "RssAnon") > idle + 8
        assert memory_mib(server, "VmHWM") <= tight_budget
        servers.eventually(lambda: memory_mib(server, "RssAnon") < idle + 4)  # Asking it nothing.

"""``examples/fleet.py``: the smg router, two real workers and one Valkey."""

import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.runtime.cache.tiers.parts import free_port
from tests.servers import Server, eventually, running_process
from tests.test_examples import EXAMPLES
from triolet._cli._bench._workloads import words


@pytest.fixture(scope="module")
def fleet(tiny_checkpoint):
    command = [sys.executable, EXAMPLES / "fleet.py", tiny_checkpoint, "--port", free_port()]
    flags = ["--cache-timeout", "30", "--drain-timeout", "120"]
    with (
        running_process([*command, *flags], ready=r"fleet is at http://[^ ]+:(\d+)") as router,
        httpx.Client(base_url=router.url, timeout=120) as client,
    ):
        found = re.findall(r"worker (\d+) on http://[^ ]+:(\d+)", router.log)
        workers = [Server(psutil.Process(int(pid)), None, int(port)) for pid, port in found]
        parts = psutil.Process(router.process.pid).children()

        def has_both():
            known = client.get("/workers").json()["workers"]
            return sum(worker["is_healthy"] for worker in known) == 2

        eventually(has_both)
        yield client, workers, {"model": str(tiny_checkpoint), "ignore_eos": True, "temperature": 0}
        assert "Traceback" not in router.log
    assert not any(part.is_running() for part in parts)


def complete(client, body):
    response = client.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def running_on(workers):
    return next((each for each in workers if each.stats()["requests"]["running"]), None)


def test_a_disconnect_through_the_router_frees_the_workers_blocks(fleet):
    client, workers, fields = fleet
    body = fields | {"prompt": words(50), "max_tokens": 8000, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        worker = running_on(workers)
        assert worker.stats()["blocks"]["leased"]
    assert worker.wait_until_idle()["requests"]["cancelled"] == 1


def test_one_clients_deadlines_do_not_shut_the_others_out(fleet):
    client, _, fields = fleet
    body = fields | {"prompt": "Hello", "max_tokens": 8000, "timeout": 0.001}

    def status(_):
        return client.post("/v1/completions", json=body).status_code

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(status, range(12))) == {504}
    assert complete(client, fields | {"prompt": "Hello", "max_tokens": 1})[1] == 0


def test_draining_a_worker_under_load_loses_no_request_and_no_prefix(fleet):
    """It comes last, since it leaves one worker."""
    client, workers, fields = fleet
    shared = fields | {"prompt": words(330), "max_tokens": 4, "cache_salt": "tenant"}
    before = [worker.stats()["tokens"]["prompt"] for worker in workers]
    text, cached = complete(client, shared)
    if workers[0].stats()["tokens"]["prompt"] == before[0]:
        workers = workers[::-1]
    leaving, staying = workers
    assert (cached, staying.stats()["tokens"]["cached"]) == (0, 0)

    has_gone = threading.Event()

    def user(number):
        """Keeps to one prompt, so that the router keeps to one worker."""
        body = fields | {"prompt": shared["prompt"] if number % 2 else f"{number} {words(40)}"}
        texts = set()
        for is_last in iter(has_gone.is_set, None):
            response = client.post(
                "/v1/completions", json=body | {"max_tokens": 60, "stream": True}
            )
            assert response.status_code == 200, response.text
            *events, done = re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
            choices = [choice for event in events for choice in json.loads(event)["choices"]]
            assert (choices[-1]["finish_reason"], done) == ("length", "[DONE]")
            texts.add("".join(choice["text"] for choice in choices))
            if is_last:
                return texts

    with ThreadPoolExecutor(6) as pool:
        users = [pool.submit(user, number) for number in range(6)]
        try:
            eventually(lambda: leaving.stats()["requests"]["completed"] > 8)
            os.kill(leaving.process.pid, signal.SIGTERM)
            eventually(lambda: leaving.process.status() == psutil.STATUS_ZOMBIE, 120)
        finally:
            has_gone.set()
    assert [len(each.result()) for each in users] == [1] * 6

    # Its salt kept this prefix apart from the load's: only the drained worker had it.
    assert complete(client, shared) == (text, 320)
    staying.wait_until_idle()

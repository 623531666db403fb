"""What the scripts that check a promise share: a watched server, raw clients and verdicts."""

import http.client
import itertools
import json
import multiprocessing
import re
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import attrs
import psutil
import trio

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.servers import Server, eventually, running_process, running_server
from triolet._cli._bench._workloads import percentile, words
from triolet._units import MIB

QUESTIONS = [
    "Explain in detail why the sky is blue.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a story about a lighthouse keeper.",
    "Give me a recipe for lentil soup.",
    "What are the pros and cons of remote work?",
    "How do vaccines work?",
    "Write an email asking my landlord to fix the heating.",
    "Summarize the causes of the First World War.",
]


class Verdicts:
    """Prints a line for each promise, and ends the script with status 1 if any failed."""

    def __enter__(self):
        self._all_held = True
        return self.check

    def __exit__(self, kind, error, traceback):
        if kind is None and not self._all_held:
            sys.exit(1)

    def check(self, held, figures):
        print("ok    " if held else "FAILED", figures, flush=True)
        self._all_held &= bool(held)


def memory_of(pid, field):
    """In MiB. VmHWM is the kernel's own record of the peak, which no sampling can miss."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


@attrs.define
class WatchedServer(Server):
    def memory(self, field="VmRSS"):
        return memory_of(self.process.pid, field)

    def own_memory(self):
        """Leaves out mapped libraries. Linux may drop their pages, which would hide a leak."""
        return self.memory("RssAnon") + self.memory("RssShmem")

    def cpu_seconds(self):
        """By the process's own clock, which is far finer than the ticks in /proc."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def counts(self):
        process = psutil.Process(self.process.pid)
        tasks = self._probe(signal.SIGUSR1)
        return {"tasks": tasks, "threads": process.num_threads(), "descriptors": process.num_fds()}

    def garbage_bytes(self):
        """Since the last call. The first call turns the server's collector off."""
        return self._probe(signal.SIGUSR2)

    def check_survived(self, check):
        peak, budget = self.memory("VmHWM"), self.stats()["memory"]["budget_bytes"] / MIB
        check(peak <= budget, f"peak memory: {peak:.1f} MiB of a budget of {budget:.0f}")
        num_errors = len(re.findall(r"^\S+ \S+ ERROR ", self.log, re.MULTILINE))
        check(not num_errors, f"errors in the log: {num_errors}")

    def _probe(self, number):
        start = len(self.log)
        self.process.send_signal(number)
        return int(eventually(lambda: re.search(r"probe=(\d+)\n", self.log[start:]))[1])


@contextmanager
def watched_server(model, flags):
    probe = [sys.executable, "-m", "benchmarks._probe"]
    with running_process([*probe, "serve", model, "--port", "0", *flags.split()]) as server:
        try:
            yield WatchedServer(server.process, server.log_file, server.port)
        except Exception as error:
            error.add_note(f"The end of the server's log:\n{server.log[-3000:]}")
            raise


@contextmanager
def checkpoint(name, **changes):
    """A model whose kernels are on disk, since a tight budget has no room for the compiler."""
    with tempfile.TemporaryDirectory() as folder:
        model = make_tiny_checkpoint(folder, **changes) if name == "tiny" else REAL_MODEL
        with running_server(model):
            pass
        yield model


def post(path, body, headers=""):
    """The bytes of a request. *body* is bytes, or a value to send as JSON."""
    data = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n{headers}"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def long_reply(prompt, **fields):
    """The body of a streamed completion that won't end soon."""
    return {"prompt": prompt, "max_tokens": 8000, "ignore_eos": True, "stream": True} | fields


async def connect(server):
    return await trio.open_tcp_stream("127.0.0.1", server.port)


async def fetch(server, request):
    """Return the status and the raw body. The status is 0 if the server only hung up."""
    async with await connect(server) as stream:
        try:
            await stream.send_all(request)
            response = b"".join([part async for part in stream])
        except trio.BrokenResourceError:
            response = b""
    return int(response[9:12] or 0), response.partition(b"\r\n\r\n")[2]


async def in_parallel(num_users, jobs, run):
    pending = iter(jobs)

    async def user():
        for job in pending:
            await run(job)

    async with trio.open_nursery() as nursery:
        for _ in range(num_users):
            nursery.start_soon(user)


def spread(seconds):
    figures = median(seconds), percentile(seconds, 0.99), max(seconds)
    return "median {:.2f} ms, p99 {:.2f}, most {:.1f}".format(*(1000 * each for each in figures))


def health_checks(port):
    """Yield how long each takes, on a new connection."""
    while True:
        started, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200
        connection.close()
        yield time.perf_counter() - started
        time.sleep(0.05)


def token_gaps(port):
    """Yield the gaps between the events of one reply after another, on one connection."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while True:
        connection.request("POST", "/v1/completions", json.dumps(long_reply(words(8))))
        response = connection.getresponse()
        if response.status == 429:  # A new request may be refused, as an open one may not be cut.
            response.read()
            continue
        assert response.status == 200
        arrivals = (time.perf_counter() for line in response if line.startswith(b"data:"))
        yield from (later - earlier for earlier, later in itertools.pairwise(arrivals))


@contextmanager
def bystander(watch, server):
    """Fill a list from *watch*, in a process of its own so that the load's client can't slow it."""
    context = multiprocessing.get_context("fork")
    (ours, theirs), stop, values = context.Pipe(), context.Event(), []

    def collect():
        watching = watch(server.port)
        theirs.send(next(watching))
        for value in watching:
            values.append(value)
            if stop.is_set():
                break
        theirs.send(values)

    process = context.Process(target=collect, daemon=True)
    process.start()
    theirs.close()  # So that its death is an error here.
    ours.recv()
    try:
        yield values
    finally:
        stop.set()
    values += ours.recv()
    process.join()

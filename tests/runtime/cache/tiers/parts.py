"""Stores, real and scripted, and what the tests of the tiers ask of a runtime."""

import socket
import subprocess
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager
from shutil import which

import attrs
import redis
import trio

from tests.fakes import FakeModel, expected_tokens, open_fake_runtime
from tests.servers import eventually
from triolet._protocol import Sampling
from triolet._settings import RuntimeSettings
from triolet.runtime._cache.tiers._tiers import open_storage

IDENTITY = bytes(range(32))
PASSWORD = "s3cret-word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class Valkey:
    """A real server, which keeps its port when it is killed and started again."""

    def __init__(self, folder):
        self.port, self._folder, self.process = free_port(), folder, None
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, retry=None)

    def start(self):
        flags = ["--port", str(self.port), "--bind", "127.0.0.1", "--requirepass", PASSWORD]
        program = which("valkey-server") or "redis-server"
        self.process = subprocess.Popen(
            [program, *flags, "--save", ""], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        eventually(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@contextmanager
def running_valkey():
    with tempfile.TemporaryDirectory() as folder:
        valkey = Valkey(folder)
        try:
            valkey.start()
            yield valkey
        finally:
            valkey.client.close()
            valkey.kill()


class DictStore:
    """A store in memory. *before_get* sees the keys of each get, and may raise or block."""

    def __init__(self, name="dict"):
        self.name, self.values = name, {}
        self.before_get = lambda keys: None
        self.takes_writes = threading.Event()
        self.takes_writes.set()

    def get(self, keys):
        self.before_get(keys)
        return [self.values.get(key) for key in keys]

    def contains(self, keys):
        return [key in self.values for key in keys]

    def touch(self, used_at):
        return [key in self.values for key in used_at]

    def put(self, values, used_at):
        self.takes_writes.wait()
        self.values |= {key: bytes(value) for key, value in values.items()}

    def clear(self):
        self.values.clear()

    def tidy(self):
        pass

    def describe(self, error):
        return str(error)


@asynccontextmanager
async def open_tiered(worker=None, *, identity=IDENTITY, **settings):
    """The fake model over real stores, in batches of two blocks."""
    settings.setdefault("cache_timeout", 30)
    with open_storage(RuntimeSettings(**settings), identity, FakeModel.block_bytes) as storage:
        storage = attrs.evolve(storage, batch_blocks=2)
        async with open_fake_runtime(worker, storage=storage, **settings) as runtime:
            yield runtime


def prompt_of(num_blocks, first=0):
    """One token more than the blocks, so that all can be reused, and a short reply adds none."""
    return [first, *(97 + index % 7 for index in range(16 * num_blocks))]


async def reused_blocks(runtime, prompt, **options):
    """Check that the fake model's reply is that of a cold run, and count the blocks reused."""
    reply = await runtime.generate(prompt, max_tokens=8, temperature=0, **options)
    assert list(reply.token_ids) == expected_tokens(prompt, 8, Sampling(temperature=0))
    return reply.usage.cached_tokens // 16


def metric(runtime, name, **labels):
    return runtime.metrics.get_sample_value(f"triolet_tier_{name}", labels)


async def until(condition):
    with trio.fail_after(30):
        while not (value := condition()):  # noqa: ASYNC110
            await trio.sleep(0.005)
    return value


def stored_files(folder):
    """From the first block of a prompt to its last."""
    files = folder.glob("triolet-kv-1/*-*")
    return sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True)

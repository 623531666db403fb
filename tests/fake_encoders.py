"""An encoder whose layers each take a second of a mock clock, on the real thread of the model."""

from array import array
from contextlib import asynccontextmanager

import trio
import trio.testing

from tests.fakes import FakeModel, open_fake_runtime
from triolet._protocol import TextEncoder, TextItem
from triolet.runtime._encoding._passes import PassRunner
from triolet.runtime._encoding._request import Encoders
from triolet.runtime._engine._worker import ModelThread, ThreadWorker

START = 256  # Below it, a token is a byte.
BAD = ord("!")  # A pass that has this token fails in its last layer.
NUM_LAYERS = 4


def fake_vector(text):
    tokens = [START, *text.encode()]
    return array("f", [sum(tokens), len(tokens), tokens[-1]])


class FakeSplitter:
    vocab_size = 257
    num_special = 1

    def __init__(self):
        self.prompts = {"query": "q: "}

    def split(self, text, prompt, limit, param, allowance):
        return array("i", list(((prompt or "") + text).encode()[: limit + 1]))

    def join(self, parts, prompt):
        return TextItem(array("i", [START, *(token for part in parts for token in part)]))


class FakeEncoder:
    """Within each layer it waits until Trio's tasks have all done what they can.

    Attributes:
        layers: For each layer that has begun, the lengths of its pass's items.
        during: For the number of a layer, counted from 1 over all passes, what to await in it.
    """

    max_tokens = 1000

    def __init__(self, clock, batch_tokens=64):
        self.batch_tokens = batch_tokens
        self.layers, self.during = [], {}
        self._clock, self._token = clock, trio.lowlevel.current_trio_token()

    def pass_bytes(self, num_tokens):
        return 1000 * num_tokens

    def encode(self, items, pause):
        for _ in range(NUM_LAYERS):
            pause()
            self.layers.append([len(item) for item in items])
            trio.from_thread.run(self._run_layer, trio_token=self._token)
        if any(BAD in item.tokens for item in items):
            raise FloatingPointError("NaN")
        vectors = ([sum(item.tokens), len(item), item.tokens[-1]] for item in items)
        return [array("f", it[: item.dimensions]) for item, it in zip(items, vectors, strict=True)]

    async def _run_layer(self):
        if action := self.during.get(len(self.layers)):
            await action()
        self._clock.jump(1)
        await trio.testing.wait_all_tasks_blocked()


@asynccontextmanager
async def open_encoding_runtime(encoder, model=None, **settings):
    """The one encoder serves for both purposes, and shares its thread with a fake decoder."""
    thread, model = ModelThread(), model or FakeModel()
    worker = ThreadWorker(thread, model)
    worker.model = model
    embedding, rerank = (
        TextEncoder(name=name, splitter=FakeSplitter(), encoder=encoder, dimensions=3)
        for name in ("embedder", "ranker")
    )
    encoders = Encoders(PassRunner(thread), embedding, rerank)
    with thread.running():
        async with open_fake_runtime(worker, encoders=encoders, **settings) as runtime:
            yield runtime

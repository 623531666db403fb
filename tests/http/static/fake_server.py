"""A real server on the fake model, on a thread of its own, so that a test can write its replies."""

import math
import queue
import threading
from contextlib import contextmanager

import trio

from tests.fake_vision import FakeVision, open_seeing_runtime
from tests.http.clients import open_fake_site


class FakeServer:
    """The fake model's tokens are bytes, and its template is ``<role>text`` for each message.

    Attributes:
        prompt: The last that the model has read.
        pictures: The bytes of each that the model has been shown for the first time.
    """

    def __init__(self, site, vision):
        self.pictures = vision.decoded
        self.url, self.port = f"http://127.0.0.1:{site.port}", site.port
        self._site, self._token = site, trio.lowlevel.current_trio_token()
        self._stopped = trio.Event()
        self._run_step, site.worker.run = site.worker.run, self._run_unless_held
        self.say("Yes.")

    def say(self, text, *, hold_after=math.inf):
        """Make *text* every reply. One that has *hold_after* bytes waits there for `release`."""
        self._site.worker.model.script, self._hold_after = text, hold_after
        self.prompt = None
        self.pictures.clear()

    def release(self):
        self._hold_after = math.inf

    def statistics(self):
        return trio.from_thread.run_sync(self._site.runtime.statistics, trio_token=self._token)

    async def _run_unless_held(self, step, grammars):
        span = step.spans[0]
        self.prompt = bytes(each % 256 for each in span.tokens[: span.num_prompt_tokens]).decode(
            errors="replace"
        )
        length = len(span.tokens) - span.num_drafted - span.num_prompt_tokens
        while length >= self._hold_after and not any(step.left):  # noqa: ASYNC110
            await trio.sleep(0.01)
        return await self._run_step(step, grammars)


@contextmanager
def running_fake_server(*, can_see=True, **options):
    started = queue.SimpleQueue()

    async def serve():
        vision = FakeVision()
        if can_see:
            options["open_runtime"] = lambda worker, **rest: open_seeing_runtime(
                vision, worker, **rest
            )
        async with open_fake_site(seconds_per_layer=0, **options) as site:
            started.put(server := FakeServer(site, vision))
            await server._stopped.wait()

    thread = threading.Thread(target=trio.run, args=[serve])
    thread.start()
    server = started.get(timeout=60)
    try:
        yield server
    finally:
        server._token.run_sync_soon(server._stopped.set)
        thread.join()

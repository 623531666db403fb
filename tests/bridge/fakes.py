"""The fake runtime behind each bridge."""

from contextlib import asynccontextmanager

import trio

import triolet
from tests.fakes import open_fake_runtime


@asynccontextmanager
async def _open(*args, instrument=None, **settings):
    if instrument:
        trio.lowlevel.add_instrument(instrument)
    async with open_fake_runtime(*args, **settings) as runtime:
        yield runtime


open_for_asyncio = triolet.asyncio._opened(_open)
open_for_sync = triolet.sync._opened(_open)


class AtStep(trio.abc.Instrument):
    """Calls *action* on the Trio thread when tasks have run `remaining` more times."""

    def __init__(self, action):
        self.action, self.remaining = action, 0

    def before_task_step(self, task):
        self.remaining -= 1
        if self.remaining == 0:
            self.action()

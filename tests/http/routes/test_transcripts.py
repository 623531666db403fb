"""What the streams that wait for their browsers really take."""

import tracemalloc

import trio

from tests.fakes import open_fake_runtime
from triolet.http._routes._transcripts import Transcript, Transcripts


async def test_a_stream_that_nobody_reads_takes_less_than_it_is_counted_as():
    async with open_fake_runtime() as runtime:
        table = Transcripts(runtime)

        async def create():
            await table.add(Transcript(await runtime.prepare([7, 8, 9]), None))

        await create()
        reserved = runtime.statistics().memory.reserved_bytes
        tracemalloc.start()
        try:
            for _ in range(50):
                async with trio.open_nursery() as nursery:  # Each request has a task of its own.
                    nursery.start_soon(create)
            taken, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert taken < runtime.statistics().memory.reserved_bytes - reserved

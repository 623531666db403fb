"""1,000 streams that are all being generated and read, and /health beside them.

python -m benchmarks.streams
"""

import resource
import time

import trio

from benchmarks._harness import (
    Verdicts,
    bystander,
    checkpoint,
    connect,
    health_checks,
    long_reply,
    post,
    spread,
    watched_server,
)
from triolet._cli._bench._workloads import percentile, words

NUM_STREAMS = 1000
SECONDS = 10
PROMPT_HEALTH_SECONDS = 0.25  # A quarter of Kubernetes's default timeout for a probe.


async def hold_streams(server, check):
    num_events = [0] * NUM_STREAMS

    async def read(index):
        async with await connect(server) as stream:
            await stream.send_all(post("/v1/completions", long_reply(words(16))))
            async for part in stream:
                num_events[index] += part.count(b"data:")

    async with trio.open_nursery() as nursery:
        with bystander(health_checks, server) as arriving:
            for index in range(NUM_STREAMS):
                nursery.start_soon(read, index)
            with trio.fail_after(60):
                while not all(num_events):  # noqa: ASYNC110
                    await trio.sleep(0.1)
        num_events[:] = [0] * NUM_STREAMS
        with bystander(health_checks, server) as steady:
            await trio.sleep(SECONDS)
        num_running = server.stats()["requests"]["running"]
        nursery.cancel_scope.cancel()
    check(
        num_running == NUM_STREAMS and all(num_events),
        f"{num_running} streams got {min(num_events)} to {max(num_events)} events in {SECONDS} s",
    )
    check(percentile(steady, 0.99) < PROMPT_HEALTH_SECONDS, f"/health: {spread(steady)}")
    print(f"/health while all connect at once, and it queues behind them: {spread(arriving)}")


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = f"--max-running {NUM_STREAMS} --memory-budget 1536MiB"
    with Verdicts() as check, checkpoint("tiny") as model, watched_server(model, flags) as server:
        idle = server.counts()
        trio.run(hold_streams, server, check)
        server.wait_until_idle()
        time.sleep(12)  # Trio keeps an idle thread for 10 s.
        counts = server.counts()
        check(counts == idle, f"afterwards {counts}, idle {idle}")
        server.check_survived(check)

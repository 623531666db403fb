"""10,000 browser streams that nobody ever reads stay inside the budget, and expire.

python -m benchmarks.unattached
"""

import json
import time
from collections import Counter

import trio

from benchmarks._harness import Verdicts, checkpoint, fetch, in_parallel, post, watched_server
from triolet._cli._bench._workloads import words
from triolet._units import MIB
from triolet.http._routes._transcripts import KEEP_SECONDS

NUM_STREAMS = 10_000


def chat(num_words):
    return {"messages": [{"role": "user", "content": words(num_words)}], "max_tokens": 4}


async def create(server, num_streams):
    statuses, urls = Counter(), []

    async def create_one(_):
        status, body = await fetch(server, post("/streams", chat(200)))
        statuses[status] += 1
        if status == 200:
            urls.append(json.loads(body)["url"])

    await in_parallel(16, range(num_streams), create_one)
    return statuses, urls


def status_of(server, request):
    return trio.run(fetch, server, request)[0]


def main(server, check):
    trio.run(create, server, 32)
    idle = server.memory()
    statuses, urls = trio.run(create, server, NUM_STREAMS)
    stats = server.stats()
    reserved, grown = stats["memory"]["reserved_bytes"] / MIB, server.memory() - idle
    check(statuses.keys() == {200, 429}, f"the table fills, and then refuses: {dict(statuses)}")
    check(grown <= reserved, f"they took {grown:.1f} MiB and were counted as {reserved:.1f}")
    check(not stats["tokens"]["prompt"], f"tokens computed: {stats['tokens']['prompt']}")
    status = status_of(server, post("/v1/chat/completions", chat(200)))
    check(status == 200, f"a chat completion meanwhile: {status}")

    time.sleep(KEEP_SECONDS + 10)
    reserved, rss = server.stats()["memory"]["reserved_bytes"] / MIB, server.memory()
    check(reserved < 0.1, f"reserved once they have expired: {reserved:.2f} MiB")
    check(rss <= 1.1 * idle, f"resident then {rss:.1f} MiB, warm and idle {idle:.1f}")
    status = status_of(server, f"GET {urls[-1]} HTTP/1.0\r\n\r\n".encode())
    check(status == 404, f"the last one's URL: {status}")
    server.check_survived(check)


if __name__ == "__main__":
    flags = "--memory-budget 352MiB"
    with Verdicts() as check, checkpoint("tiny") as model, watched_server(model, flags) as server:
        main(server, check)

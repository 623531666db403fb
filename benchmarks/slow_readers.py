"""How slowly a client may read before the default stall timeout takes it for stalled.

    python -m benchmarks.slow_readers

The server sees progress only when the client's kernel reopens its TCP window, which it does after
a good part of its receive buffer has been read.
"""

import re
import socket

import trio

from benchmarks._harness import Verdicts, checkpoint, long_reply, post, watched_server

BYTES_PER_SECOND = (0, 250, 500, 1000, 2000, 3000, 4000)
SAFE_BYTES_PER_SECOND = 4000
SEGMENT_BYTES = {"loopback": 0, "Ethernet": 1460}  # 0 is the default.
SECONDS = 180


async def read(server, link, rate):
    with trio.socket.socket() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES[link])
        await sock.connect(("127.0.0.1", server.port))
        await sock.send(
            post("/v1/completions", long_reply("Hi"), f"x-request-id: {link}-{rate}\r\n")
        )
        while not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            await sock.recv(rate)
            await trio.sleep(1)


async def read_at_every_rate(server):
    async with trio.open_nursery() as nursery:
        for link in SEGMENT_BYTES:
            for rate in BYTES_PER_SECOND:
                nursery.start_soon(read, server, link, rate)
        await trio.sleep(SECONDS)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with Verdicts() as check, checkpoint("tiny") as model, watched_server(model, "") as server:
        trio.run(read_at_every_rate, server)
        server.wait_until_idle()
        for link in SEGMENT_BYTES:
            for rate in BYTES_PER_SECOND:
                ending = rf"id={link}-{rate} .*reason=(\w+).*completion_tokens=(\d+)"
                reason, num_tokens = re.search(ending, server.log).groups()
                expected = "client_left" if rate else "stalled"  # It leaves when the time is up.
                is_right = reason == expected or 0 < rate < SAFE_BYTES_PER_SECOND
                check(is_right, f"{link}, {rate} bytes/s: {reason} after {num_tokens} tokens")

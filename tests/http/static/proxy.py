"""A loopback proxy that cuts event streams in the middle of an event."""

import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

EVENTS_BEFORE_CUT = 5


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, proxy, seen = self.request, self.server, b""
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target)) as upstream:
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is client:
                    proxy.resumed_from += map(int, re.findall(rb"(?i)last-event-id: (\d+)", data))
                    upstream.sendall(data)
                    seen = b""
                    continue
                num_sent, seen = len(seen), seen + data
                starts = [match.end() for match in re.finditer(rb'\ndata: \{"te', seen)]
                if proxy.cuts_left and len(starts) > EVENTS_BEFORE_CUT:
                    proxy.cuts_left -= 1
                    client.sendall(seen[num_sent : starts[EVENTS_BEFORE_CUT]])
                    return
                client.sendall(data)


@contextmanager
def cutting_proxy(target, cuts):
    """Relay to the port *target*. ``resumed_from`` has each ``Last-Event-ID`` that went through."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads = True
        proxy.target, proxy.cuts_left, proxy.resumed_from = target, cuts, []
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()

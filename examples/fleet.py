"""A fleet on one machine: Valkey, some workers that share it, and the smg router in front.

pip install '.[valkey]' smg    # and valkey-server or redis-server
python examples/fleet.py [MODEL] [--workers 2] [--port 8000] [flags for each worker]
"""

import argparse
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import psutil

ROUTER_FLAGS = [
    *("--policy", "cache_aware", "--disable-tokenizer-autoload", "--log-level", "warn"),
    # The breaker takes a request's own deadline, a 504, for a worker's fault, so one impatient
    # client would shut everyone out. Retries and quick health checks do its job.
    "--disable-circuit-breaker",
    *("--health-check-interval-secs", "1", "--health-failure-threshold", "2"),
    *("--worker-startup-check-interval", "1"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextmanager
def running(*command, **options):
    """In a session of its own, so that Ctrl-C stops the parts in order."""
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def wait_for(url, process):
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.1)
    sys.exit(f"the process behind {url} has exited; its log is above")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    fleet, worker_flags = parser.parse_known_args()
    if fleet.workers < 1:
        parser.error("--workers must be at least 1")
    if not (server := shutil.which("valkey-server") or shutil.which("redis-server")):
        sys.exit("install valkey-server or redis-server")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as parts:
        # Blocks reveal prompts, so the password is in no command line, where others could read it.
        port, password = free_port(), secrets.token_hex()
        valkey = parts.enter_context(running(server, "-", stdin=subprocess.PIPE, text=True))
        with valkey.stdin as config:
            config.write(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n')
            config.write("maxmemory 1gb\nmaxmemory-policy allkeys-lru\nloglevel warning\n")
        shares = {
            "TRIOLET_THREADS": str(max(1, (psutil.cpu_count(logical=False) or 1) // fleet.workers)),
            "TRIOLET_MEMORY_BUDGET": "1GiB",
            "TRIOLET_CACHE_URL": f"redis://:{password}@127.0.0.1:{port}",
        }

        workers = {}
        for _ in range(fleet.workers):
            port = free_port()
            serve = sys.executable, "-m", "triolet", "serve", fleet.model, "--port", port
            worker = running(*serve, *worker_flags, env=shares | os.environ)
            workers[f"http://127.0.0.1:{port}"] = parts.enter_context(worker)
        for url, worker in workers.items():
            wait_for(f"{url}/health", worker)
            print(f"worker {worker.pid} on {url}", flush=True)

        router = running(
            *(sys.executable, "-m", "smg.launch_router", *ROUTER_FLAGS, "--worker-urls", *workers),
            *("--host", "127.0.0.1", "--port", fleet.port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        )
        router = parts.enter_context(router)
        wait_for(f"http://127.0.0.1:{fleet.port}/readiness", router)
        print(f"the fleet is at http://127.0.0.1:{fleet.port}/v1; Ctrl-C stops it", flush=True)
        sys.exit(router.wait())


main()

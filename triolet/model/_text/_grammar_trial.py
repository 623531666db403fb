"""A program that compiles the grammar on its standard input, within limits on memory and time.

It prints how many bytes that took, or nothing if Python ran out of memory. It is run as a file, and
imports nothing of Triolet's, so that it starts quickly.
"""

import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

CPU_SECONDS = 5
STACK_BYTES = 2**20  # Well below that of the threads that will use the grammar.


class _Bytes:
    """A vocabulary with a token for each byte."""

    tokens = [*(bytes([byte]) for byte in range(255)), b"\xff<end>"]  # noqa: RUF012
    eos_token_id, bos_token_id = 255, None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    import llguidance

    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()), slices=[])
    limits = llguidance.LLParserLimits(**job["limits"])

    def compile_grammar() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The soft limit's signal can be told from a kill that comes from outside.
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
        if before := _memory():
            most = before["VmData"] + job["max_bytes"]
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        matcher = llguidance.LLMatcher(vocabulary, job["source"], log_level=0, limits=limits)
        matcher.compute_bitmask()
        print(_memory()["VmHWM"] - before["VmRSS"] if before else job["max_bytes"])

    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread, suppress(MemoryError):
        thread.submit(compile_grammar).result()  # Any other error ends the program with status 1.


def _memory() -> dict[str, int]:
    """Return the sizes that Linux reports, in bytes. Other systems have none."""
    with suppress(OSError), open("/proc/self/status") as status:
        lines = (line.split() for line in status if line.startswith("Vm"))
        return {name.rstrip(":"): 1024 * int(size) for name, size, _ in lines}
    return {}


if __name__ == "__main__":
    main()

"""A program that compiles the grammar on its standard input, within limits on memory and time.

It prints how many bytes that took, or nothing if Python ran out of memory. It is run as a file, and
does not import the package, so that it starts quickly.
"""

import json
import resource
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

CPU_SECONDS = 5
STACK_BYTES = 2**20  # Well below that of the threads that will use the grammar.


class _Bytes:
    """A vocabulary with a token for each byte, and empty ones up to a size."""

    eos_token_id, bos_token_id = 255, None

    def __init__(self, size: int) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(255)), b"\xff<the end>"]
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    import llguidance

    building = runpy.run_path(str(Path(__file__).with_name("_building.py")))
    tokens = llguidance.TokenizerWrapper(_Bytes(job["vocab_size"]))
    vocabulary = llguidance.LLTokenizer(tokens, slices=[])
    limits = llguidance.LLParserLimits(**job["limits"])

    def compile_grammar() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # The soft limit's signal can be told from a kill that comes from outside.
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
        if before := _memory():
            most = before["VmData"] + job["max_bytes"]
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        with suppress(building["GbnfError"]):  # It is safe to have that raised again.
            building["build_matcher"](vocabulary, job["parts"], limits).compute_bitmask()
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

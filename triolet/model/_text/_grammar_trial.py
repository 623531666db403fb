"""A program that compiles the grammar on its standard input, within limits on memory and time.

Some small grammars make the compiler overflow its stack or take gigabytes, and a thread can be
neither limited nor stopped. So each new one is first tried here, where that only ends this process.
It is run as a file, and imports nothing of Triolet's, so that it starts quickly.
"""

import json
import resource
import sys
import threading
from contextlib import suppress

CPU_SECONDS = 5
STACK_BYTES = 2**20  # Well below that of the threads that will use the grammar.


class _Bytes:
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
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        with suppress(OSError), open("/proc/self/statm") as sizes:  # Linux only.
            most = int(sizes.read().split()[5]) * resource.getpagesize() + job["max_bytes"]
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        llguidance.LLMatcher(
            vocabulary, job["source"], log_level=0, limits=limits
        ).compute_bitmask()

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_grammar).start()


if __name__ == "__main__":
    main()

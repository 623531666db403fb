"""Tries each new constraint in a process of its own, before it is compiled in ours.

Some small constraints make the compiler overflow its stack or take gigabytes, and a thread can be
neither limited nor stopped. A process can, and leaving kills it.
"""

from __future__ import annotations

import hashlib
import logging
import signal
import subprocess
import weakref

import trio

from triolet._errors import GenerationError
from triolet._protocol import Constraint, Tokenizer

logger = logging.getLogger("triolet")

NUM_REMEMBERED = 4096
QUICK_SECONDS = 1

# How a process dies of too much CPU time, too deep a stack or too much memory.
_OWN_DEATHS = signal.SIGXCPU, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT


class Trials:
    """Remembers verdicts, and runs two trials at most: one of any length, and one that is quick."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._verdicts: dict[bytes, int | None] = {}
        self._under_way = weakref.WeakValueDictionary[bytes, trio.Lock]()
        self._any_length, self._quick = trio.Lock(), trio.Lock()

    async def verdict(self, constraint: Constraint, max_bytes: int) -> int | None:
        """Return how many bytes compiling takes, or None if it takes too much of anything.

        Raises:
            GenerationError: If the trial fails for a reason that is not the constraint's.
            InvalidRequestError: If no grammar can be written for it.
        """
        key = hashlib.sha256(repr(constraint).encode()).digest()
        if key not in self._verdicts:
            async with self._under_way.setdefault(key, trio.Lock()):
                if key not in self._verdicts:
                    self._verdicts[key] = await self._queue(constraint, max_bytes)
        self._verdicts[key] = verdict = self._verdicts.pop(key)  # Now it is the newest.
        if len(self._verdicts) > NUM_REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        return verdict

    async def _queue(self, constraint: Constraint, max_bytes: int) -> int | None:
        if self._any_length.locked():
            async with self._quick:
                with trio.move_on_after(QUICK_SECONDS):
                    return await self._run(constraint, max_bytes)
        async with self._any_length:
            return await self._run(constraint, max_bytes)

    async def _run(self, constraint: Constraint, max_bytes: int) -> int | None:
        command, job = await trio.to_thread.run_sync(self._tokenizer.trial, constraint, max_bytes)
        for _ in range(2):  # The system may have killed it, or have had no room for it just then.
            try:
                trial = await trio.run_process(
                    command, stdin=job, capture_stdout=True, stderr=subprocess.DEVNULL, check=False
                )
            except OSError as error:
                cause = str(error)
                continue
            if trial.returncode == 0 or -trial.returncode in _OWN_DEATHS:
                return int(trial.stdout) if trial.returncode == 0 and trial.stdout else None
            cause = f"it ended with status {trial.returncode}"
        logger.error("the process that tries a new constraint failed: %s", cause)
        raise GenerationError("the server could not check the constraint; its log has the cause")

"""What every part of a runtime needs while it loads, and the settling of the budget."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack

import attrs

from triolet._errors import StartupError
from triolet._settings import RuntimeSettings
from triolet._system._cgroups import free_bytes
from triolet._system._memory import resident_bytes, trim_heap
from triolet._units import format_size
from triolet.runtime._budget._division import too_small
from triolet.runtime._engine._worker import ModelThread

logger = logging.getLogger("triolet")


@attrs.frozen
class Startup:
    """One start of a runtime."""

    settings: RuntimeSettings
    _baseline: int  # The resident memory that is not the runtime's.
    thread: ModelThread  # Loading runs on it too.
    loaded: ExitStack  # Closing it frees all that has been loaded.
    check_cancelled: Callable[[], None]

    def measure_held(self) -> int:
        """Return how much of the process's resident memory counts against the budget."""
        trim_heap()
        return max(0, resident_bytes() - self._baseline)

    def settle_budget(self, *, held: int, needed: int, enough: int) -> int:
        """*needed* is the least that may do, and *enough* is what to advise."""
        asked, possible = self.settings.memory_budget, held + free_bytes()
        if asked is None:
            if possible < needed:
                raise StartupError(
                    f"this model needs {format_size(needed)}, but the machine or its cgroup has "
                    f"only {format_size(possible)} free; free some, or choose a smaller model"
                )
            return needed + (possible - needed) // 2
        if asked < needed:
            raise too_small(asked, enough)
        if asked > possible:
            logger.warning(
                "the memory budget of %s is more than the %s that is free",
                format_size(asked),
                format_size(possible),
            )
        return asked

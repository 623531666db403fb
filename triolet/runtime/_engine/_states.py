"""The states of a reply, and every transition between them. Nothing else assigns a state.

A *seat* is one of the ``--max-running`` places in the batch. Each event has one sender:

* The scheduler gives and takes seats, and reports what a step's result means.
* The reply's relay task pauses and resumes it, as its reader falls behind and catches up.
* The reply's generation task has it restored from the tiers, replaces its grammar, and leaves.

An event that the table doesn't list for the current state is a bug, and changes nothing.
"""

from __future__ import annotations

import enum


class State(enum.Enum):
    """Where a reply is in its life."""

    WAITING = "wants a seat"
    RUNNING = "has a seat, and takes part in steps"
    WAITING_TO_RESTORE = "wants a seat, so that a tier can fill its blocks"
    RESTORING = "has a seat, but takes no step while a tier fills its blocks"
    PAUSED = "waits for its reader"
    STUCK = "waits for a new grammar"
    PAUSED_AND_STUCK = "waits for its reader and for a new grammar"
    STOPPED = "has drawn an end token, or has completed its grammar"
    FULL = "has as many tokens as it may have"
    FAILED = "could not be computed"
    LEFT = "is no longer wanted"


class Event(enum.Enum):
    """What can happen to a reply."""

    GET_SEAT = enum.auto()
    LOSE_SEAT = enum.auto()
    START_RESTORING = enum.auto()
    END_RESTORING = enum.auto()
    PAUSE = enum.auto()
    RESUME = enum.auto()
    GRAMMAR_FAILS = enum.auto()
    GRAMMAR_REPLACED = enum.auto()
    STOP = enum.auto()
    REACH_LIMIT = enum.auto()
    FAIL = enum.auto()
    LEAVE = enum.auto()


SEATED = State.RUNNING, State.RESTORING
SEEKING_SEAT = State.WAITING, State.WAITING_TO_RESTORE
NEEDING_GRAMMAR = State.STUCK, State.PAUSED_AND_STUCK
FINAL = State.STOPPED, State.FULL, State.FAILED, State.LEFT

# A reply may be paused, and even resumed, while its step runs. So a step's result can find it in
# any of three states.
_AFTER_STEP = {Event.STOP: State.STOPPED, Event.REACH_LIMIT: State.FULL, Event.FAIL: State.FAILED}

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.WAITING: {
        Event.GET_SEAT: State.RUNNING,
        Event.START_RESTORING: State.WAITING_TO_RESTORE,
        Event.PAUSE: State.PAUSED,
        Event.GRAMMAR_FAILS: State.STUCK,
        Event.LEAVE: State.LEFT,
        **_AFTER_STEP,
    },
    State.RUNNING: {
        Event.LOSE_SEAT: State.WAITING,
        Event.PAUSE: State.PAUSED,
        Event.GRAMMAR_FAILS: State.STUCK,
        Event.LEAVE: State.LEFT,
        **_AFTER_STEP,
    },
    State.WAITING_TO_RESTORE: {
        Event.GET_SEAT: State.RESTORING,
        Event.END_RESTORING: State.WAITING,
        Event.LEAVE: State.LEFT,
    },
    State.RESTORING: {
        Event.LOSE_SEAT: State.WAITING_TO_RESTORE,
        Event.END_RESTORING: State.RUNNING,
        Event.LEAVE: State.LEFT,
    },
    State.PAUSED: {
        Event.RESUME: State.WAITING,
        Event.GRAMMAR_FAILS: State.PAUSED_AND_STUCK,
        Event.LEAVE: State.LEFT,
        **_AFTER_STEP,
    },
    State.STUCK: {
        Event.GRAMMAR_REPLACED: State.WAITING,
        Event.PAUSE: State.PAUSED_AND_STUCK,
        Event.LEAVE: State.LEFT,
    },
    State.PAUSED_AND_STUCK: {
        Event.GRAMMAR_REPLACED: State.PAUSED,
        Event.RESUME: State.STUCK,
        Event.LEAVE: State.LEFT,
    },
    # The relay task goes on delivering a reply that has ended, and its generation task leaves.
    **{state: dict.fromkeys([Event.PAUSE, Event.RESUME, Event.LEAVE], state) for state in FINAL},
}


class Lifecycle:
    """Holds one reply's state, which only an event can change."""

    def __init__(self) -> None:
        self._state = State.WAITING

    @property
    def state(self) -> State:
        return self._state

    def process(self, event: Event) -> None:
        if event not in TRANSITIONS[self._state]:
            raise RuntimeError(f"{event.name} can't happen to a reply that {self._state.value}")
        self._state = TRANSITIONS[self._state][event]

import re

import pytest

from tests import ROOT
from triolet.runtime._engine._states import FINAL, TRANSITIONS, Event, Lifecycle, State


def test_a_refused_event_changes_nothing():
    lifecycle = Lifecycle()
    lifecycle.process(Event.PAUSE)
    with pytest.raises(RuntimeError, match="GET_SEAT can't happen to a reply that waits for its"):
        lifecycle.process(Event.GET_SEAT)
    assert lifecycle.state is State.PAUSED


@pytest.mark.parametrize("state", State)
def test_a_reply_can_leave_in_any_state_and_never_comes_back(state):
    assert TRANSITIONS[state][Event.LEAVE] in FINAL
    assert (set(TRANSITIONS[state].values()) == {state}) == (state in FINAL)


def test_the_documents_diagram_names_every_state():
    words = set(re.findall(r"\w+", (ROOT / "docs/architecture.md").read_text()))
    assert {state.name for state in State} <= words

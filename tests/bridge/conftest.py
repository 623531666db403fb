import threading

import pytest


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    """Trio keeps idle worker threads for ten seconds, for whichever event loop needs one next."""
    before = set(threading.enumerate())
    yield
    names = [thread.name for thread in set(threading.enumerate()) - before]
    assert [name for name in names if not name.startswith("Trio thread")] == []

"""The threads that share the pieces of a pass."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from triolet.model._encoders._crew import Crew
from triolet.model._encoders._pauses import pausing_with


@pytest.fixture
def crew():
    crew = Crew(3)
    crew.start()
    yield crew
    crew.close()


def test_members_work_at_once_and_only_they_are_held_to_one_thread(crew):
    together, counts = threading.Barrier(3, timeout=60), []

    def work(piece):
        together.wait()
        counts.append(torch.get_num_threads())

    with pausing_with(lambda: None):
        crew.share(work, range(6))
    assert counts == [1] * 6
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads()


def test_leaving_starts_no_more_pieces_and_waits_for_those_under_way(crew):
    pauses, ended = iter([None, None]), []

    def work(piece):
        time.sleep(0.05)
        ended.append(piece)

    with pausing_with(lambda: next(pauses)), pytest.raises(StopIteration):
        crew.share(work, range(100))
    assert sorted(ended) == [0, 1]


@pytest.mark.parametrize("bad", [0, 9])
def test_a_piece_that_fails_fails_the_pass(crew, bad):
    with pausing_with(lambda: None), pytest.raises(ZeroDivisionError):
        crew.share(lambda piece: 1 / (piece - bad), range(10))

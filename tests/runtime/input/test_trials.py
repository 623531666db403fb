"""The trial of a new constraint. A stand-in program says how each trial goes."""

import sys

import pytest
import trio

from tests.runtime.budget.test_workspace import until
from triolet import GenerationError
from triolet._protocol import Constraint, ReplyFormat
from triolet.model._text.formats._known import HERMES
from triolet.model._text.grammars._compiler import GrammarCompiler
from triolet.runtime._input import _trials

PASSES, HANGS = "print(5)", "time.sleep(600)"


def dies_of(name):
    return f"os.kill(os.getpid(), signal.{name})"


class Scripted:
    """Runs a constraint's regex as Python, and lists those that it was asked to try."""

    def __init__(self):
        self.tried = []

    def trial(self, constraint, max_bytes):
        self.tried.append(constraint.regex)
        start = (
            "import os, resource, signal, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
        )
        return [sys.executable, "-IS", "-c", f"{start}\n{constraint.regex}"], b""


async def test_one_slow_constraint_gets_one_trial_and_a_good_one_passes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_trials, "QUICK_SECONDS", 600)  # However slowly Python starts.
    slow = f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\n{dies_of('SIGXCPU')}"
    trials, verdicts = _trials.Trials(scripted := Scripted()), []

    async def ask(program):
        verdicts.append(await trials.verdict(Constraint(regex=program), 0))

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(ask, slow)
        await until(lambda: scripted.tried)
        await ask(PASSES)
        (tmp_path / "go").touch()
    await ask(slow)
    assert (verdicts, scripted.tried) == ([5, None, None, None, None], [slow, PASSES])


async def test_a_good_constraint_passes_several_slow_ones(monkeypatch):
    trials = _trials.Trials(scripted := Scripted())
    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(trials.verdict, Constraint(regex=f"{HANGS} # {number}"), 0)
        await until(lambda: len(scripted.tried) == 3)
        monkeypatch.setattr(_trials, "QUICK_SECONDS", 600)  # For the good one alone.
        with trio.fail_after(60):
            assert await trials.verdict(Constraint(regex=PASSES), 0) == 5
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("program", [dies_of("SIGKILL"), dies_of("SIGTERM"), "1 / 0"])
async def test_a_fault_of_the_trial_is_no_verdict(program):
    trials = _trials.Trials(scripted := Scripted())
    for _ in range(2):
        with pytest.raises(GenerationError, match="could not check"):
            await trials.verdict(Constraint(regex=program), 0)
    assert len(scripted.tried) == 2


async def test_a_trial_that_was_killed_once_is_run_again(tmp_path):
    once = f"if not os.path.exists('{tmp_path}/x'): os.mkdir('{tmp_path}/x'); {dies_of('SIGKILL')}"
    assert await _trials.Trials(Scripted()).verdict(Constraint(regex=f"{once}\n{PASSES}"), 0) == 5


async def test_an_error_in_the_real_trials_thread_is_no_verdict():
    compiler = GrammarCompiler(
        [bytes([byte]) for byte in range(255)], frozenset(), ReplyFormat(calls=HERMES)
    )
    assert await _trials.Trials(compiler).verdict(Constraint(regex="a+"), 2**24) < 2**24
    with pytest.raises(GenerationError):
        await _trials.Trials(compiler).verdict(Constraint(regex="a+"), max_bytes="no number")

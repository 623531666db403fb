"""Choosing a back end, and what a loaded model holds and gives back."""

import gc
import json
import logging
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests import ROOT
from tests.checkpoints import REAL_MODEL
from tests.model.steps import greedy, loaded
from triolet._errors import StartupError
from triolet.model import _load
from triolet.model._load import Compute, load_model
from triolet.model._native import _jit
from triolet.model._sources._checkpoint import open_checkpoint

MIB = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    ("compute", "description"),
    [
        ({"threads": 1}, "cpu back end, bfloat16, 1 thread"),
        ({"threads": 3, "quantize": "int8"}, "cpu back end, int8, 3 threads"),
        ({"dtype": "float16"}, "torch back end, float16, cpu"),
        ({"backend": "torch"}, "torch back end, float32, cpu"),
    ],
)
def test_auto_chooses_what_suits_the_rest(compute, description, odd_checkpoint):
    with loaded(odd_checkpoint, device="cpu", **compute) as model:
        assert model.description == description


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        ({"device": "cuda"}, "no CUDA device"),
        ({"device": "tpu"}, "--device can't be 'tpu'"),
        ({"dtype": "int4"}, "--dtype can't be 'int4'"),
        ({"backend": "metal"}, "--backend can't be 'metal'"),
        ({"quantize": "int4"}, "--quantize can't be 'int4'"),
        ({"threads": 0}, "--threads can't be 0"),
        ({"backend": "cpu", "dtype": "float32"}, "computes in bfloat16"),
        ({"backend": "torch", "quantize": "int8"}, "--quantize needs the cpu back end"),
    ],
)
def test_bad_settings_are_refused(compute, cause, odd_checkpoint, monkeypatch):
    monkeypatch.setattr(_load, "_has_cuda", lambda: False)
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(odd_checkpoint)), Compute(**compute), lambda: None)


@pytest.fixture
def holdings(odd_checkpoint):
    """Threads, files and memory, with the kernels compiled and the garbage collector off."""
    with loaded(odd_checkpoint, backend="cpu"):
        gc.collect()
    gc.disable()
    yield lambda: (threading.active_count(), psutil.Process().num_fds(), resident() / MIB)
    gc.enable()


def test_closing_gives_everything_back_at_once(holdings):
    *handles, memory = holdings()
    with loaded(REAL_MODEL, 200, backend="cpu", threads=3) as model:
        greedy(model, [1, 2, 3], 2)
        assert holdings()[2] > memory + 300
    assert holdings() == (*handles, pytest.approx(memory, abs=10))


def test_a_cancelled_load_gives_everything_back_at_once(holdings):
    countdown = iter(range(700))
    *handles, memory = holdings()
    with pytest.raises(StopIteration) as still_held:
        load_model(open_checkpoint(REAL_MODEL), Compute(backend="cpu"), lambda: next(countdown))
    assert holdings() == (*handles, pytest.approx(memory, abs=10))
    assert still_held.traceback


def test_an_idle_team_uses_no_cpu(odd_checkpoint):
    with loaded(odd_checkpoint, backend="cpu", threads=3) as model:
        greedy(model, [1], 5)
        helpers = [thread for thread in threading.enumerate() if thread.name == "triolet-cpu"]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in helpers]
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert len(helpers) == 2
        assert sum(map(time.clock_gettime, clocks)) - before < 0.005


def test_trimming_returns_just_those_blocks(odd_checkpoint):
    with loaded(odd_checkpoint, 4000, backend="cpu") as model:
        before, block = resident(), memoryview(bytearray(model.block_bytes))
        model.trim(range(1, 4000))
        assert before - resident() == pytest.approx(4000 * model.block_bytes, rel=0.1)
        model.read_block(0, block)
        assert set(block) == {0xFF}


MEASURE = """
import json, sys
from pathlib import Path
from tests.model.steps import *
from triolet.model._load import estimate_bytes

def memory(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) << 10

checkpoint, compute = open_checkpoint(sys.argv[1]), Compute(backend=sys.argv[2], device="cpu")
allowed = estimate_bytes(checkpoint, compute) + memory("VmRSS")
model = load_model(checkpoint, compute, lambda: None)
peak = memory("VmHWM")
model.allocate(48)
poison(model)
warm = memory("VmRSS") + model.transient_bytes
Path("/proc/self/clear_refs").write_text("5")
model.run(step(span([7] * 512, draws=64)))
model.run(step(span([7] * 700, start=512)))
print(json.dumps([allowed - peak, memory("VmHWM") - warm, "torch" in sys.modules]))
"""


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_memory_stays_within_the_estimate_and_then_does_not_grow(backend):
    command = [sys.executable, "-c", MEASURE, REAL_MODEL, backend]
    output = subprocess.check_output(command, cwd=ROOT)
    spare, growth, imported_torch = json.loads(output)
    assert 0 <= spare < 200 * MIB
    assert growth < 2 * MIB
    assert imported_torch == (backend == "torch")


def double(x):
    return 2 * x


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Moves the kernel cache. Gives a function that forgets what this process has compiled."""

    def restart():
        for name in "_compile", "_announce", "_root":
            fresh = _jit.functools.cache(getattr(_jit, name).__wrapped__)
            monkeypatch.setattr(_jit, name, fresh)

    monkeypatch.setattr(_jit.numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    restart()
    return restart


def test_only_the_first_start_compiles_and_says_so(restart, caplog):
    caplog.set_level(logging.INFO, "triolet")
    for is_first in True, False:
        assert _jit.is_cached(double, 1) != is_first
        assert _jit.compiled(double, 1)(4) == 8
        assert ("compiling" in caplog.text) == is_first
        restart()
        caplog.clear()


def test_a_damaged_kernel_cache_is_discarded(restart, tmp_path):
    _jit.compiled(double, 1)
    [file] = tmp_path.rglob("*.nbc")
    os.truncate(file, 100)
    restart()
    assert _jit.compiled(double, 1)(4) == 8
    assert not file.exists()


def test_kernels_compile_with_nowhere_to_keep_them(restart, tmp_path, monkeypatch, caplog):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    monkeypatch.setattr(_jit.tempfile, "tempdir", str(tmp_path / "cache"))
    assert _jit.compiled(double, 1)(4) == 8
    assert "NUMBA_CACHE_DIR" in caplog.text

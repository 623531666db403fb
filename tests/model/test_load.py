"""Choosing a back end, and what a loaded model holds and gives back."""

import gc
import itertools
import json
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests import ROOT
from tests.checkpoints import GPT2, REAL_MODEL
from tests.model.steps import greedy, loaded
from triolet._errors import StartupError
from triolet._settings import RuntimeSettings
from triolet.model._backends import _choice
from triolet.model._load import Compute, load_model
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
        ({"backend": "cpu", "dtype": "float32"}, "computes in bfloat16"),
        ({"backend": "torch", "quantize": "int8"}, "--quantize needs the cpu back end"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(compute, cause, odd_checkpoint, monkeypatch):
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 0)
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(odd_checkpoint)), Compute(**compute), lambda: None)


def test_a_device_beyond_the_last_is_refused(monkeypatch):
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 2)
    assert _choice.choose(Compute(device="cuda:1", dtype="float16")).backend == "triton"
    with pytest.raises(StartupError, match="no CUDA device that PyTorch can use as cuda:2"):
        _choice.choose(Compute(device="cuda:2"))


def test_quantizing_stays_on_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(_choice, "_count_cuda_devices", lambda: 1)
    assert _choice.choose(Compute(dtype="bfloat16")).device == "cuda"
    assert _choice.choose(Compute(quantize="int8")).device == "cpu"


def test_the_settings_accept_all_that_back_ends_offer():
    for name, provider in _choice.PROVIDERS.items():
        for quantize in None, *provider.quantizations:
            settings = RuntimeSettings(backend=name, quantize=quantize)
            assert (settings.backend, settings.quantize) == (name, quantize)


CHOOSE = """
import sys
from triolet.model._load import Compute, choose

print([choose(Compute(device="cpu", dtype=dtype)).backend for dtype in ("auto", "float32")])
print(sys.modules.keys() & {"numba", "torch", "triton"})
"""


def test_choosing_a_back_end_imports_none_of_their_libraries():
    output = subprocess.check_output([sys.executable, "-c", CHOOSE], cwd=ROOT, text=True)
    assert output.splitlines() == ["['cpu', 'torch']", "set()"]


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
    calls = itertools.count()

    def check_cancelled():
        if next(calls) >= 700:
            raise InterruptedError

    *handles, memory = holdings()
    with pytest.raises(InterruptedError) as still_held:
        load_model(open_checkpoint(REAL_MODEL), Compute(backend="cpu"), check_cancelled)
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

checkpoint, backend = open_checkpoint(sys.argv[1]), sys.argv[2]
# OpenMP's threads crawl on a machine that is doing anything else.
compute = Compute(backend=backend, device="cpu", threads=None if backend == "cpu" else 1)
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


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_memory_stays_within_the_estimate_and_then_does_not_grow(backend):
    model = GPT2 if backend == "transformers" else REAL_MODEL
    command = [sys.executable, "-c", MEASURE, model, backend]
    output = subprocess.check_output(command, cwd=ROOT)
    spare, growth, imported_torch = json.loads(output)
    assert 0 <= spare < 200 * MIB
    assert growth < 2 * MIB
    assert imported_torch == (backend != "cpu")

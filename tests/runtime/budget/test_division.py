import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import triolet
from triolet._settings import AccessSettings, RuntimeSettings, from_environment
from triolet._system._memory import free_bytes
from triolet._units import MIB
from triolet.runtime._budget._division import NODE_BYTES, divide


@given(st.integers(600 * MIB, 2**40), st.sampled_from([4096, 368_640]), st.integers(1, 5000))
def test_the_parts_never_add_up_to_more_than_the_budget(budget, block_bytes, max_requests):
    parts = divide(
        budget,
        resident=500 * MIB,
        block_bytes=block_bytes,
        device_blocks=None,
        max_context=8192,
        max_requests=max_requests,
    )
    pool = parts.num_blocks * (block_bytes + NODE_BYTES)
    assert 0 <= budget - (parts.resident + parts.headroom + parts.buffers + pool) < 2 * block_bytes
    assert parts.num_blocks >= 16


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/box/memory.current": "100",
            "sys/fs/cgroup/pod/box/memory.stat": "inactive_file 0",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "400",
            "sys/fs/cgroup/pod/memory.stat": "anon 300\ninactive_file 100",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/not-visible-inside",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "400",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100",
        },
    ],
    ids=["version 2, set on a parent", "version 1, in a container"],
)
def test_free_memory_respects_cgroups(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert free_bytes(tmp_path) == 700


@pytest.mark.parametrize(
    ("written", "size"),
    [("2GiB", 2**31), ("2 gb", 2 * 10**9), ("512M", 2**29), ("1.5Gi", 3 * 2**29), (4096, 4096)],
)
def test_sizes(written, size):
    assert RuntimeSettings(memory_budget=written).memory_budget == size


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(90, 90), ("90s", 90), ("10m", 600), ("250 ms", 0.25), ("never", math.inf)],
)
def test_times(written, seconds):
    assert RuntimeSettings(cache_ttl=written).cache_ttl == seconds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_budget", "lots"),
        ("cache_size", -1),
        ("cache_ttl", math.nan),
        ("stall_timeout", 0),
        ("max_running", 0),
        ("threads", 1.5),
        ("backend", "gpu"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(triolet.StartupError, match=name):
        triolet.open_runtime("unused", **{name: value})


def test_flags_come_before_variables(monkeypatch):
    monkeypatch.setenv("TRIOLET_MAX_RUNNING", "3")
    monkeypatch.setenv("TRIOLET_MAX_WAITING", "4")
    monkeypatch.setenv("TRIOLET_NO_SPECULATE", "true")
    monkeypatch.setenv("TRIOLET_CORS_ORIGIN", "https://A.example/, http://localhost:3000")
    settings = from_environment(RuntimeSettings, {"max_running": None, "max_waiting": "0"})
    assert (settings.max_running, settings.max_waiting, settings.no_speculate) == (3, 0, True)
    origins = from_environment(AccessSettings).cors_origin
    assert origins == ("https://a.example", "http://localhost:3000")


def test_an_empty_key_is_not_taken_for_no_key(monkeypatch):
    monkeypatch.setenv("TRIOLET_API_KEY", "")
    with pytest.raises(triolet.StartupError, match="--api-key"):
        from_environment(AccessSettings)

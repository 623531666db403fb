import math

import pytest

import triolet
from triolet._settings import AccessSettings, RuntimeSettings, from_environment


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
        ("draft_model", ""),
        ("served_model_name", ""),
        ("served_model_name", "a\nb"),
        ("revision", ""),
        ("revision", "../main"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(triolet.StartupError, match=name):
        triolet.open_runtime("unused", **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", "cuda:01"),
        ("dtype", "int4"),
        ("backend", "metal"),
        ("quantize", "int4"),
        ("threads", 0),
    ],
)
def test_a_bad_way_to_compute_is_refused_with_its_flag_and_value(name, value):
    with pytest.raises(
        triolet.StartupError,
        match=rf"--{name} is wrong: ({value!r} is not|it must be .*, not {value!r}$)",
    ):
        RuntimeSettings(**{name: value})


def test_a_draft_model_needs_speculation():
    with pytest.raises(triolet.StartupError, match=r"draft_model= .* no_speculate="):
        triolet.open_runtime("unused", draft_model="unused", no_speculate=True)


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

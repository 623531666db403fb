"""Which of this CPU's instructions the kernels use. ``make arm-check`` runs these for Arm."""

import platform

from numpy._core._multiarray_umath import __cpu_features__ as numpys_features

from triolet.model._backends.cpu import _probe
from triolet.model._backends.cpu._provider import CpuProvider
from triolet.model._native import _jit


def test_dot_products_pass_the_check_at_start_up():
    assert _probe._bfloat16_is_right()
    assert _probe._int8_is_right()


def test_sdot_is_used_exactly_where_the_cpu_has_it():
    has_it = platform.machine() == "aarch64" and numpys_features["ASIMDDP"]
    assert ("dotprod" in _jit.CPU_FEATURES) == has_it


def test_what_only_the_system_lists_is_no_part_of_the_identity_of_blocks(monkeypatch):
    monkeypatch.setattr(_jit, "CPU_FEATURES", {"neon", "sve", "dotprod"})
    monkeypatch.setattr(_jit, "UNLISTED_FEATURES", frozenset({"dotprod"}))
    assert CpuProvider().describe_machine("cpu") == ["neon", "sve"]

"""The cpu back end's code for CPUs other than this one."""

import platform

import numpy as np
import pytest
from llvmlite import binding, ir

from tests.model.backends.processes import run_python
from triolet.model._backends.cpu import _probe
from triolet.model._backends.cpu.formats._int8 import INT8
from triolet.model._native import _dot_products, _jit, _llvm

RUN_TESTS = """
import sys, numpy, pytest
from triolet.model._native import _jit
{setup}
files = [f"tests/model/backends/cpu/test_{{name}}.py" for name in ("cpu", "levels")]
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *files]))
"""

# AVX-512's tiles and bfloat16 inputs, and Arm's signed weights, all in plain arithmetic.
WIDE_TILES = """
_jit.CPU_FEATURES |= {"avx512f", "neon"}
from triolet.model._native import _dot_products, _tiles
_jit.CPU_FEATURES -= _dot_products.DOT_FEATURES
_dot_products.float_input_type = lambda: numpy.uint16
"""

IS_X86 = platform.machine() == "x86_64"
OLDER_CPU = {
    "NUMBA_CPU_NAME": "haswell" if IS_X86 else "generic",
    "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma" if IS_X86 else "+neon",
}

# Compiles the whole forward pass for a CPU with AVX-512, and runs none of it.
ZEN_4 = {
    "NUMBA_CPU_NAME": "znver4",
    "NUMBA_CPU_FEATURES": "+sse2,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512bf16,+avx512vnni",
}
COMPILE = """
import numba
from tests.checkpoints import TINY_CONFIG, describe
from triolet.model._native import _jit
from triolet.model._backends.cpu import _backend, _forward, _products
from triolet.model._backends.cpu.formats._gguf_types import GGUF_TYPES
from triolet.model._backends.cpu.formats._int8 import INT8
from triolet.model._backends.cpu.formats._levels import level_format

def assembly(kernel, examples):
    signature = tuple(map(numba.typeof, examples))
    return numba.njit(signature, **_jit._OPTIONS)(kernel).inspect_asm(signature)

model = describe(TINY_CONFIG)
layout = _backend.Layout(model, {linear: {linear: INT8} for linear in model.linears})
state = layout.make_state(_backend.Team(1))
assert "vdpbf16ps" in assembly(_forward.take_part, (state, 0, 0, _backend._NO_STEP))
for packed in INT8, level_format(GGUF_TYPES[-1]):
    assert "vpdpbusd" in assembly(*_products.list_kernels(state, packed)["multiply_strip"])
"""


def list_targets():
    """On a CPU that has Zen 4's instructions, all the other tests compile and run those."""
    targets = {
        "wide-tiles": (RUN_TESTS.format(setup=WIDE_TILES), {}),
        "older-cpu": (RUN_TESTS.format(setup=""), OLDER_CPU),
    }
    if IS_X86 and not {"avx512bf16", "avx512vnni"} <= _jit.CPU_FEATURES:
        targets["zen-4"] = COMPILE, ZEN_4
    return [pytest.param(*target, id=name) for name, target in targets.items()]


@pytest.mark.parametrize(("program", "environment"), list_targets())
def test_the_kernels_pass_their_checks_for(program, environment):
    run_python(["-c", program], environment)


@pytest.mark.parametrize(
    ("triple", "cpu", "feature", "dot", "instruction", "count"),
    [
        ("x86_64", "znver4", "avx512bf16", "dot_bfloat16", "vdpbf16ps", 1),
        ("x86_64", "znver4", "avx512vnni", "dot_int8", "vpdpbusd", 1),
        ("x86_64", "alderlake", "avxvnni", "dot_int8", "vpdpbusd", 2),
        ("x86_64", "haswell", "avx2", "dot_int8", "vpmaddubsw", 2),
    ],
)
def test_each_dot_product_assembles(triple, cpu, feature, dot, instruction, count, monkeypatch):
    code = emit(dot, feature, monkeypatch)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(f"{triple}-linux-gnu").create_target_machine(cpu)
    assert machine.emit_assembly(binding.parse_assembly(code)).count(instruction) == count


def test_arms_dot_product_is_given_as_assembly_text(monkeypatch):
    """Only LLVM on Arm can assemble it, which ``make arm-check`` has it do."""
    code = emit("dot_int8", "dotprod", monkeypatch)
    binding.parse_assembly(code).verify()
    assert code.count("sdot") == 4


def emit(dot, feature, monkeypatch):
    """Return LLVM's code for one dot product, on a CPU that has just this feature."""
    monkeypatch.setattr(_dot_products, "CPU_FEATURES", {feature})
    total = _llvm.FLOATS if dot == "dot_bfloat16" else _llvm.WORDS
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(total, [total, *[_llvm.WORDS] * 2]), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    first, *operands = function.args
    if dot == "dot_int8":
        operands = [[operand] for operand in operands]
    builder.ret(getattr(_dot_products, dot)(_llvm.Emitter(None, builder, (), ()), first, *operands))
    return str(module)


def test_a_wrong_dot_product_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(_jit, "CPU_FEATURES", {"sse2", "avx512vnni"})
    monkeypatch.setattr(_probe, "_run", lambda *_: np.zeros(16, np.float32))
    _probe.check_dot_products([INT8])
    assert {"sse2"} == _jit.CPU_FEATURES
    assert "slower kernels" in caplog.text

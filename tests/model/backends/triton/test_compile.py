import json

import pytest

from tests.model.backends.processes import run_python

pytestmark = pytest.mark.triton

KERNELS = {
    *("_add_and_norm", "_activate", "_rotate_and_store", "_attend", "_merge"),
    *("_route", "_multiply", "_combine", "_convolve", "_recur", "_norm_and_gate"),
    *("adjust", "choose"),
}
SHARED_BYTES = 99 << 10  # The least that a device from Ampere on gives a program.
STACK_BYTES = 64  # Sines take 32. A kernel whose tiles don't fit its registers takes hundreds.


@pytest.mark.parametrize(
    ("capability", "models"),
    [
        ("80", ["qwen3.5-35b-a3b", "gemma4-e2b", "ministral3-3b"]),
        ("90", ["qwen3.5-35b-a3b", "gpt-oss-20b", "gemma4-26b-a4b"]),
    ],
)
def test_every_kernel_compiles_and_fits_and_no_layer_reads_a_value(capability, models, tmp_path):
    arguments = ["-m", "tests.model.backends.triton.compile_ahead", capability, "bfloat16", *models]
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(run_python(arguments, environment))
    assert {each["name"] for each in kernels} == KERNELS
    assert [each for each in kernels if each["shared_bytes"] > SHARED_BYTES] == []
    assert [each for each in kernels if each["stack_bytes"] > STACK_BYTES] == []

import json
import os
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.triton

KERNELS = {
    "_add_and_norm",
    "_activate",
    "_rotate_and_store",
    "_attend",
    "_merge",
    "adjust",
    "choose",
}


@pytest.mark.parametrize(("capability", "shared_limit"), [(80, 163 << 10), (90, 227 << 10)])
def test_every_kernel_compiles_and_fits_in_shared_memory(tmp_path, capability, shared_limit):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.model.backends.triton.compile_ahead", str(capability)],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    shared = json.loads(output)
    assert shared.keys() == KERNELS
    assert max(map(max, shared.values())) <= shared_limit

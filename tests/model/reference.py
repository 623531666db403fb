"""Logits from the torch back end, which the other back ends are compared with."""

import json
import os
import subprocess
import sys

import numpy as np

from tests import ROOT
from tests.model.steps import all_logits, loaded


def reference_logits(checkpoint, tokens):
    """Where this Python has no PyTorch, ``REFERENCE_PYTHON`` names one that does."""
    if python := os.environ.get("REFERENCE_PYTHON"):
        command = [python, "-E", "-m", __name__, checkpoint, json.dumps(tokens)]
        data = subprocess.check_output(command, cwd=ROOT)
        return np.frombuffer(data, np.float32).reshape(len(tokens), -1)
    return _compute(checkpoint, tokens)


def _compute(checkpoint, tokens):
    with loaded(checkpoint, backend="torch", device="cpu") as model:
        return all_logits(model, tokens)


if __name__ == "__main__":
    sys.stdout.buffer.write(_compute(sys.argv[1], json.loads(sys.argv[2])).tobytes())

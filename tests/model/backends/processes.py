"""Code for another target is compiled in a process of its own, since a process has only one."""

import os
import subprocess
import sys

from tests import ROOT


def run_python(arguments, environment):
    """Return what it printed, and fail with all of its output if it failed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

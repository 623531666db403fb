"""Compiling for other targets takes minutes, so it goes on beside the other tests of this folder.

A test that is marked ``beside(arguments, environment)`` finds that Python process in its fixture
``outcome``. Such processes start with the folder's first test, and their own tests come last.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import ROOT

HERE = Path(__file__).parent


def pytest_collection_modifyitems(items):
    places = [place for place, item in enumerate(items) if item.path.is_relative_to(HERE)]
    ours = sorted((items[place] for place in places), key=lambda it: bool(get_job(it)))
    for place, item in zip(places, ours, strict=True):
        items[place] = item


def get_job(item):
    return (marker := item.get_closest_marker("beside")) and marker.args


@pytest.fixture(scope="package", autouse=True)
def outcomes(request, tmp_path_factory):
    processes = []

    def run(arguments, environment):
        process = subprocess.Popen(
            ["nice", "-n", "19", sys.executable, *arguments],
            env=os.environ | {"TRITON_CACHE_DIR": str(cache)} | environment,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output

    cache, jobs = tmp_path_factory.mktemp("triton"), filter(get_job, request.session.items)
    with ThreadPoolExecutor(2) as pool:
        yield {item: pool.submit(run, *get_job(item)) for item in jobs}
        pool.shutdown(wait=False, cancel_futures=True)  # The session may have been cut short.
        for process in processes:
            process.kill()


@pytest.fixture
def outcome(request, outcomes):
    """A future of what the process printed. It raises if the process failed."""
    return outcomes[request.node]

"""Run the README's snippets outside the checkout: ``python -m benchmarks.installs``.

Triolet is installed into a new environment, once from a wheel and once from a ``git+file://`` URL,
which gives the last commit. Its dependencies are borrowed from the environment that runs this.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from benchmarks._harness import Verdicts
from tests import ROOT
from tests.servers import running_process

SOURCES = "wheel", "git"
README = (ROOT / "README.md").read_text()


def run(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return result.stdout


def install(source, folder):
    """Return the new environment's folder of programs."""
    venv.create(folder, clear=True, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", source)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def check_snippets(check, name, programs):
    location = run(programs / "python", "-c", "import triolet; print(triolet.__file__)").strip()
    check(Path(location).is_relative_to(programs.parent), f"{name}: imported from {location}")
    for number, snippet in enumerate(re.findall(r"```python\n(.*?)```", README, re.S), 1):
        output = run(programs / "python", "-c", snippet)
        check(output.strip(), f"{name}: Python snippet {number} printed {output[:50]!r}")
    [curl] = re.findall(r"```sh\n(curl .*?)```", README, re.S)
    with running_process([programs / "triolet", "serve", "--port", "0"]) as server:
        command = curl.strip().replace("http://127.0.0.1:8000", server.url)
        events = run("sh", "-c", f"{command} 2>/dev/null | head -n 20")
    chunks = map(json.loads, re.findall(r"^data: (\{.*)", events, re.M))
    text = "".join(each["delta"].get("content") or "" for it in chunks for each in it["choices"])
    check(text, f"{name}: curl got {text[:50]!r}")


def make_source(kind, folder):
    if kind == "git":
        return f"git+{ROOT.as_uri()}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"
    run(sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    return wheel


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=SOURCES)
    parser.add_argument(
        "--folder", type=Path, help="to work in; kernels are compiled once for each"
    )
    arguments = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)
    with Verdicts() as check, tempfile.TemporaryDirectory() as scratch:
        environment = (arguments.folder or Path(scratch)).absolute() / "triolet-environment"
        os.chdir(scratch)
        for kind in [arguments.only] if arguments.only else SOURCES:
            check_snippets(check, kind, install(make_source(kind, Path(scratch)), environment))


if __name__ == "__main__":
    main()

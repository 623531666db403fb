"""Measure Triolet and its rivals one after another, and hold the figures against the targets.

A rival is NAME=COMMAND, where the shell command serves the same model on 127.0.0.1:{port}.
Each server's figures go to a file of its own in FOLDER, and the report covers all that are there.
"""

import argparse
import json
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import attrs
import trio

from benchmarks._harness import Verdicts
from benchmarks.kernels import read_rate
from tests.checkpoints import REAL_MODEL
from triolet._cli._address import Address
from triolet._cli._bench._client import BenchError, Client
from triolet._cli._bench._run import bench, format_table
from triolet._system._cgroups import usable_cores
from triolet.model._sources._checkpoint import open_checkpoint

START_SECONDS = 900
SPEED_TARGETS = {"single": 1.4, "batch": 1.6, "prefix": 1.7, "churn": 1.5}
BF16, INT8, SPECULATION, FIRST_START = (
    f"Triolet {kind}" for kind in ("bf16", "int8", "speculating", "first start")
)


@attrs.frozen
class Entrant:
    name: str
    role: str  # "triolet", "rival" or "quantized rival".
    command: str
    workloads: tuple[str, ...]
    weight_bytes: int = 0  # If set, a plain read of as many is timed too.


def make_entrants(model, rivals, quantized_rivals, empty_folder):
    serve = shlex.join([sys.executable, "-m", "triolet", "serve", model]) + " --port {port}"
    shapes = open_checkpoint(model).architecture.tensor_shapes()
    num_weights = sum(math.prod(shape) for _, shape in shapes)
    speeds = tuple(SPEED_TARGETS)
    everything = (*speeds, "long", "gap", "sampling", "constrained", "edit", "abort")
    yield Entrant(FIRST_START, "triolet", f"NUMBA_CACHE_DIR={empty_folder} {serve}", ())
    yield Entrant(BF16, "triolet", f"{serve} --no-speculate", everything, 2 * num_weights)
    yield Entrant(SPECULATION, "triolet", serve, (*speeds, "edit"))
    yield Entrant(INT8, "triolet", f"{serve} --no-speculate --quantize int8", speeds)
    for name, command in rivals:
        yield Entrant(name, "rival", command, (*speeds, "long", "abort"))
    for name, command in quantized_rivals:
        yield Entrant(name, "quantized rival", command, speeds)


@contextmanager
def running(command, log):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    command = command.replace("{port}", str(port))
    process = subprocess.Popen(command, shell=True, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):  # The whole group, since some servers have children.
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(2)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def wait_for_first_token(process, url):
    client = Client(Address.parse(url))
    with trio.move_on_after(START_SECONDS):
        while process.poll() is None:
            with suppress(BenchError):
                client.model = await client.find_model()
                return await client.ask("Be brief.", 1)
            await trio.sleep(0.05)
    raise BenchError("it never answered")


def measure(entrant, log):
    if entrant.role == "triolet" and entrant.name != FIRST_START:
        with running(entrant.command, log) as (process, url):  # Leaves the kernels on disk.
            trio.run(wait_for_first_token, process, url)
    started = time.perf_counter()
    with running(entrant.command, log) as (process, url):
        trio.run(wait_for_first_token, process, url)
        figures = {"start": {"first_token_s": round(time.perf_counter() - started, 1)}}
        size = entrant.weight_bytes
        reads = {"weight_reads_per_s": read_rate(size, usable_cores()) / size} if size else {}
        if entrant.workloads:
            figures |= bench(url, entrant.workloads, pid=process.pid)
            figures["single"] |= reads
    return figures


def run(entrant, folder, check):
    stem = re.sub(r"\W+", "-", entrant.name.lower())
    file, log_file = folder / f"{stem}.json", folder / f"{stem}.log"
    file.unlink(missing_ok=True)
    print(f"\n{entrant.name}, at {time.strftime('%X')}", flush=True)
    try:
        with log_file.open("w") as log:
            figures = measure(entrant, log)
    except BenchError as error:
        check(False, f"{entrant.name} could not be measured: {error}; see {log_file}")
        return
    print(format_table(figures), flush=True)
    result = attrs.asdict(entrant) | {"time": time.strftime("%FT%T"), "figures": figures}
    file.write_text(json.dumps(result, indent=2) + "\n")


@attrs.frozen
class Results:
    by_name: dict

    @classmethod
    def load(cls, folder):
        results = [json.loads(file.read_text()) for file in folder.glob("*.json")]
        results.sort(key=lambda each: (each["role"] != "triolet", each["name"]))
        return cls({each["name"]: each for each in results})

    def figure(self, name, workload, figure="tokens_per_s"):
        """NaN if it wasn't measured, which meets no target."""
        figures = self.by_name.get(name, {}).get("figures", {})
        return figures.get(workload, {}).get(figure, float("nan"))

    def best(self, roles, workload):
        names = [name for name, each in self.by_name.items() if each["role"] in roles]
        ranking = [(self.figure(name, workload), name) for name in names]
        return max(ranking, default=(float("nan"), "a rival"))


def judge(results, check):
    figure = results.figure

    def at_least(target, value, what):
        check(value >= target, f"{what}: {value:.2f} (at least {target})")

    def at_most(target, value, what):
        check(value <= target, f"{what}: {value:.2f} (at most {target})")

    for workload, target in SPEED_TARGETS.items():
        speed, rival = results.best(["rival"], workload)
        at_least(target, figure(BF16, workload) / speed, f"{workload}, bf16 over {rival}")
    share = figure(BF16, "single") / figure(BF16, "single", "weight_reads_per_s")
    at_least(0.85, share, "single, bf16 over the rate at which the weights can be read")
    for workload in SPEED_TARGETS:
        speed, rival = results.best(["rival", "quantized rival"], workload)
        at_least(2, figure(INT8, workload) / speed, f"{workload}, int8 over {rival}")
    for workload, target in ({"edit": 1.8} | dict.fromkeys(SPEED_TARGETS, 0.97)).items():
        gain = figure(SPECULATION, workload) / figure(BF16, workload)
        at_least(target, gain, f"{workload}, with speculation over without")
    llamas = [name for name in results.by_name if name.startswith("llama-server")]
    waits = [figure(name, "long", "first_token_ms") for name in llamas]
    wait = min((each for each in waits if not math.isnan(each)), default=math.nan)
    at_least(
        2, wait / figure(BF16, "long", "first_token_ms"), "long, times sooner than llama-server"
    )
    at_most(60, figure(BF16, "gap", "p99_gap_ms"), "gap, p99 in ms")
    for name in "percent_of_greedy", "percent_of_greedy_16_users":
        at_least(95, figure(BF16, "sampling", name), f"sampling, {name}")
    for name in "percent_of_plain", "percent_of_plain_16_users":
        at_least(90, figure(BF16, "constrained", name), f"constrained, {name}")
    at_most(20, figure(BF16, "abort", "cpu_ms_after_leaving"), "abort, ms of CPU after leaving")
    after, idle = (figure(BF16, "abort", f"{when}_first_token_ms") for when in ("next", "idle"))
    at_most(1.25, after / idle, "abort, next first token over idle")
    at_most(5, figure(BF16, "start", "first_token_s"), "seconds from start to first token")
    at_most(45, figure(FIRST_START, "start", "first_token_s"), "the same, with compiling")


def markdown(results):
    names = [name for name in results.by_name if name != FIRST_START]
    figures = [results.by_name[name]["figures"] for name in names]
    rows = {(workload, key): 0 for each in figures for workload in each for key in each[workload]}
    lines = [["Workload", "Figure", *names], ["---", "---", *["---:"] * len(names)]]
    for workload, key in rows:
        cells = (f"{results.figure(name, workload, key):,.1f}".replace("nan", "") for name in names)
        lines.append([f"`{workload}`", key, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results, file):
    names = [name for name in results.by_name if name != FIRST_START]
    panels = {each: {name: results.figure(name, each) for name in names} for each in SPEED_TARGETS}
    draw_bars(panels, file)


def draw_bars(panels, file, digits=0):
    """Each panel has a title, and the tokens a second of the same servers."""
    from matplotlib.figure import Figure

    names = list(next(iter(panels.values())))
    colors = ["tab:blue" if name.startswith("Triolet") else "0.65" for name in names]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(names)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rates) in zip(all_axes, panels.items(), strict=True):
        bars = axes.barh(names, list(rates.values()), color=colors)
        axes.bar_label(bars, fmt=f"%.{digits}f", padding=3)
        axes.set(title=title, xlabel="tokens/s", xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[0].invert_yaxis()
    figure.savefig(file, dpi=110)


def named_command(text):
    name, _, command = text.partition("=")
    if "{port}" not in command:
        raise argparse.ArgumentTypeError("write it as NAME=COMMAND, with {port} in the command")
    return name, command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--model", default=REAL_MODEL)
    for flag in "--rival", "--quantized-rival":
        parser.add_argument(flag, type=named_command, action="append", default=[])
    parser.add_argument(
        "--only", nargs="*", metavar="NAME", help="measure only these; with none, only report"
    )
    parser.add_argument("--chart", metavar="FILE")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with Verdicts() as check, tempfile.TemporaryDirectory() as empty:
        entrants = make_entrants(arguments.model, arguments.rival, arguments.quantized_rival, empty)
        by_name = {entrant.name: entrant for entrant in entrants}
        names = by_name if arguments.only is None else arguments.only
        for name in set(names) - by_name.keys():
            parser.error(f"no server is called {name!r}; there are: {', '.join(by_name)}")
        for name in names:
            run(by_name[name], arguments.folder, check)
        results = Results.load(arguments.folder)
        print(f"\n{markdown(results)}\n")
        judge(results, check)
        if arguments.chart:
            draw(results, arguments.chart)


if __name__ == "__main__":
    main()

"""Race Triolet against other servers on one GGUF file, by turns, since machines' speeds drift.

A rival is NAME=COMMAND, where the shell command serves {model} on 127.0.0.1:{port}. The targets
apply to rivals whose names start with llama-server, and Triolet must be ahead of all the others.
"""

import argparse
import re
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import attrs
import psutil
import trio

from benchmarks._harness import QUESTIONS, Verdicts, memory_of
from benchmarks.compare import draw_bars, named_command, running, wait_for_first_token
from triolet._cli._address import Address
from triolet._cli._bench._client import Client
from triolet._cli._bench._workloads import Target, throughput, words
from triolet._units import MIB

PLAIN, DRAFTING = "Triolet", "Triolet with a draft"
# The first pattern that the file's name has decides. For any other file, Triolet must be ahead.
TARGETS = {
    "SmolLM2.*Q4_K_M": {"chat": 1.2, "read": 2.2, "eight": 2},
    "SmolLM2.*Q4_0": {"chat": 1.2, "read": 2, "eight": 1.7},
    "granite|qwen3.5": {"chat": 1.2, "read": 2, "eight": 2, "prefix": 3},
}
DRAFT_TARGET = 1.8
NUM_QUESTIONS = 5


async def chat(client, turn):
    """One user asks a real question, which is what speculation must be judged on."""
    reply = await client.ask("", 96, question=QUESTIONS[turn % NUM_QUESTIONS])
    return reply.num_tokens / (time.perf_counter() - reply.started)


async def read(client, turn):
    """The template brings the prompt to 512 tokens."""
    return 512 / (await client.ask(words(496), 2)).first_token_seconds


async def eight(client, turn):
    jobs = [Target(client).job(words(32), 32) for _ in range(8)]
    return (await throughput(8, jobs))["tokens_per_s"]


async def prefix(client, turn):
    """Eight users share a system prompt of 1,024 tokens, which the server has seen once."""
    shared = words(1024)
    await client.ask(shared, 1)
    jobs = [Target(client).job(f"{shared} {words(16)}", 32) for _ in range(8)]
    return (await throughput(8, jobs))["tokens_per_s"]


WORKLOADS = {each.__name__: each for each in (chat, read, eight, prefix)}
TITLES = {
    "chat": "One user",
    "read": "Reading a prompt",
    "eight": "Eight users",
    "prefix": "Eight users with one system prompt",
}


@attrs.frozen
class Runner:
    client: Client
    is_drafting: bool
    start_seconds: float
    peak: float  # In MiB, after the first token.
    rates: dict = attrs.field(factory=dict)  # For each workload, that of every round.


def start(stack, command, is_drafting):
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    started = time.perf_counter()
    process, url = stack.enter_context(running(command, log))
    trio.run(wait_for_first_token, process, url)
    seconds, client = time.perf_counter() - started, Client(Address.parse(url))
    client.model = trio.run(client.find_model)
    family = [process, *psutil.Process(process.pid).children(recursive=True)]
    return Runner(
        client, is_drafting, seconds, max(memory_of(each.pid, "VmHWM") for each in family)
    )


def race(runners, workloads, rounds):
    for workload in workloads:
        names = [name for name, it in runners.items() if workload == "chat" or not it.is_drafting]
        for turn in range(rounds):
            for name in names[:: -1 if turn % 2 else 1]:
                rate = trio.run(WORKLOADS[workload], runners[name].client, turn)
                runners[name].rates.setdefault(workload, []).append(rate)
                print(f"{workload}, {name}: {rate:.1f}", file=sys.stderr)


def report(runners, file, check):
    print(f"{file.name:28}", *(f"{each:>8}" for each in (*WORKLOADS, "start, s", "peak MiB")))
    for name, runner in runners.items():
        rates = (
            f"{median(runner.rates[it]):.1f}" if it in runner.rates else "" for it in WORKLOADS
        )
        cells = *rates, f"{runner.start_seconds:.1f}", f"{runner.peak:.0f}"
        print(f"{name:28}", *(f"{cell:>8}" for cell in cells))

    def compare(ours, rival, workload, target):
        pairs = zip(runners[ours].rates[workload], runners[rival].rates[workload], strict=True)
        ratio = median(a / b for a, b in pairs)
        target = target if rival.startswith("llama-server") else 1
        check(ratio >= target, f"{workload}, {ours} over {rival}: {ratio:.2f} (at least {target})")

    targets = next((each for kind, each in TARGETS.items() if re.search(kind, file.name)), {})
    for rival in [name for name in runners if name not in (PLAIN, DRAFTING)]:
        if not runners[rival].is_drafting:
            for workload in runners[PLAIN].rates:
                compare(PLAIN, rival, workload, targets.get(workload, 1))
        if DRAFTING in runners and "chat" in runners[DRAFTING].rates:
            compare(DRAFTING, rival, "chat", DRAFT_TARGET)
    if "SmolLM2" not in file.name:  # A larger vocabulary takes more of both.
        return
    extra, seconds = runners[PLAIN].peak - file.stat().st_size / MIB, runners[PLAIN].start_seconds
    check(extra <= 350, f"peak memory beyond the file's size: {extra:.0f} MiB (at most 350)")
    check(seconds <= 5, f"seconds from start to first token: {seconds:.1f} (at most 5)")


def draw(runners, workloads, file):
    plain = {name: runner for name, runner in runners.items() if not runner.is_drafting}
    panels = {
        TITLES[each]: {name: median(runner.rates[each]) for name, runner in plain.items()}
        for each in workloads
    }
    draw_bars(panels, file, digits=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--draft-model")
    for flag in "--rival", "--drafting-rival":
        parser.add_argument(flag, type=named_command, action="append", default=[])
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["chat", "read", "eight"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, metavar="PNG")
    arguments = parser.parse_args()
    serve = f"{shlex.quote(sys.executable)} -m triolet serve {{model}} --port {{port}}"
    entrants = [(PLAIN, f"{serve} --no-speculate", False)]
    if arguments.draft_model:
        entrants.append(
            (DRAFTING, f"{serve} --draft-model {shlex.quote(arguments.draft_model)}", True)
        )
    entrants += [(*each, False) for each in arguments.rival]
    entrants += [(*each, True) for each in arguments.drafting_rival]
    with Verdicts() as check, ExitStack() as stack:
        runners = {}
        for name, command, is_drafting in entrants:
            command = command.replace("{model}", shlex.quote(str(arguments.file)))
            if name in (PLAIN, DRAFTING):
                with ExitStack() as once:  # This leaves the kernels and the file in their caches.
                    start(once, command, is_drafting)
            runners[name] = start(stack, command, is_drafting)
        race(runners, arguments.workloads, arguments.rounds)
        report(runners, arguments.file, check)
        if arguments.chart:
            draw(runners, arguments.workloads, arguments.chart)


if __name__ == "__main__":
    main()

"""Runs workloads one after another, and presents their figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import psutil
import trio
from tqdm import tqdm

from triolet._cli._address import Address
from triolet._cli._bench._client import BenchError, Client
from triolet._cli._bench._workloads import WORKLOADS, Figures, Target, throughput, words
from triolet._settings import AccessSettings
from triolet._units import MIB


def bench(
    url: str,
    names: Sequence[str],
    *,
    api_key: str | None = None,
    model: str | None = None,
    pid: int | None = None,
    ignore_eos: bool = True,
) -> dict[str, Figures]:
    """Return the figures of each workload in *names*, or with none, of all.

    Raises:
        BenchError: If the server refuses a request, or its reply is not what was asked for.
    """
    for name in set(names) - WORKLOADS.keys():
        raise BenchError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    client = Client(Address.parse(url), AccessSettings(api_key=api_key).api_key, model, ignore_eos)
    try:
        target = Target(client, None if pid is None else psutil.Process(pid))
        return trio.run(_measure, target, names or list(WORKLOADS))
    except psutil.Error as error:
        raise BenchError(f"can't watch --pid {pid}: {error}") from None
    except BaseExceptionGroup as group:  # One user's error stands for those of all.
        raise group.exceptions[0] from None


async def _measure(target: Target, names: Sequence[str]) -> dict[str, Figures]:
    target.client.model = target.client.model or await target.client.find_model()
    results = {}
    with tqdm(desc="warm-up", total=len(names), unit="workload", leave=False, disable=None) as bar:
        await throughput(4, [target.job(words(64), 8) for _ in range(4)])
        for name in names:
            bar.set_description(name)
            figures = await WORKLOADS[name](target)
            results[name] = {figure: round(value, 1) for figure, value in figures.items()}
            bar.update()
    if target.process:
        results["memory"] = {"rss_mib": round(target.resident_bytes() / MIB, 1)}
    return results


def format_table(results: Mapping[str, Figures]) -> str:
    lines = [f"{'workload':13}{'figure':28}{'value':>10}"]
    for name, figures in results.items():
        for index, (figure, value) in enumerate(figures.items()):
            lines.append(f"{'' if index else name:13}{figure:28}{value:10,.1f}")
    return "\n".join(lines)

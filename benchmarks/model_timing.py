"""This module times models with and without cann_bench, in alternating rounds. Other scripts define the rows."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from cann_bench.bench.machine import get_processor_name

MIN_ROUNDS = 3

TimedRound = Callable[[], list[float]]
"""A round runs one implementation, and returns the seconds of each call that it timed."""
RoundPair = tuple[TimedRound, TimedRound]  # the baseline's, then ours


class Row(NamedTuple):
    name: str
    baseline: str
    make_rounds: Callable[[], RoundPair]


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_medians(rounds: RoundPair, budget: float) -> list[float]:
    """Return the median seconds of each of `rounds`, after a warm-up that compiles or loads the kernels."""
    samples: tuple[list[float], ...] = ([], [])
    for run_round in rounds:
        run_round()
    deadline, round_count = time.perf_counter() + budget, 0
    while round_count < MIN_ROUNDS or time.perf_counter() < deadline:
        for index in (0, 1) if round_count % 2 else (1, 0):
            samples[index].extend(rounds[index]())
        round_count += 1
    return [statistics.median(times) for times in samples]


def format_title(libraries: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *libraries))
    return f"{get_processor_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, {versions}"


@torch.no_grad()
def main(description: str | None, rows: Sequence[Row], libraries: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keywords", nargs="*", help="run only the rows whose names have all of these words")
    parser.add_argument("--budget", type=float, default=5.0, help="seconds of timing per row")
    arguments = parser.parse_args()
    keywords = {keyword.lower() for keyword in arguments.keywords}
    selected_rows = [row for row in rows if keywords <= set(re.split("[ -]", row.name.lower()))]
    if not selected_rows:
        parser.error("no row's name has all of those words. The rows are:\n" + "\n".join(row.name for row in rows))

    console = Console(width=120)
    table = Table("row", "baseline", "baseline ms", "cann_bench ms", "speed-up", title=format_title(libraries))
    for row in selected_rows:
        with console.status(row.name):
            torch.manual_seed(0)
            baseline, ours = measure_medians(row.make_rounds(), arguments.budget)
        cells = f"{baseline * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{baseline / ours:.2f}"
        table.add_row(row.name, row.baseline, *cells)
    console.print(table)

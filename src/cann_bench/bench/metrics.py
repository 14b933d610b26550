"""This module defines metrics, which are benchmarks that report one number each."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

from cann_bench.bench.inputs import Implementation
from cann_bench.bench.runner import BenchConfig
from cann_bench.bench.timing import time_interleaved
from cann_bench.bench.verification import ReferenceSample
from cann_bench.bench.workloads import Case


class Measurement(NamedTuple):
    value: float
    passed: bool  # whether our outputs passed the accuracy check
    seconds: tuple[float, ...] = ()  # the numerator and denominator of `value`, if it is a ratio of times


class MissingBaseline(NamedTuple):
    reason: str
    passed: bool


class Metric(NamedTuple):
    case: Case
    description: str
    measure: Callable[[Case, BenchConfig], Measurement | MissingBaseline]
    include_in_mean: bool = False  # metrics with equal descriptions share a geometric mean


def measure_time_ratio(
    numerator: Implementation, denominator: Implementation, config: BenchConfig, work_ratio: float = 1.0
) -> Measurement:
    """Return the time of `numerator` over that of `denominator`, divided by `work_ratio`, the ratio of their FLOPs."""
    checks = [ReferenceSample(call.inputs).check_output(call).passed for call in (numerator, denominator)]
    first, second = time_interleaved([numerator.run, denominator.run], config.device, config.budget)
    return Measurement(first / (second * work_ratio), all(checks), (first, second * work_ratio))


def run_in_subprocess(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(measure, *arguments).result()

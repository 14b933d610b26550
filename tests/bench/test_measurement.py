"""These tests cover timing, geometric means and the metric suites."""

import sys
from functools import partial
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import cann_bench
from cann_bench.accuracy import Accuracy
from cann_bench.bench import timing
from cann_bench.bench.metric_suites import METRIC_SUITES, measure_peak_rss_growth
from cann_bench.bench.report import SuiteReport
from cann_bench.bench.roofline import Roofline
from cann_bench.bench.runner import BenchConfig, CaseResult
from cann_bench.bench.workloads import EXAMPLES

CPU = torch.device("cpu")
CONFIG = BenchConfig(CPU, {}, 1e-6)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_calls_are_interleaved_and_slow_calls_run_fewer_rounds(monkeypatch):
    log, clock = [], SimpleNamespace(now=0.0, sleep=lambda _: None, process_time=lambda: 0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)

    def run_call(name, seconds):
        clock.now += seconds * (1 if name in log else 2)
        log.append(name)

    costs = {"fast": 0.125, "slow": 1.0, "slowest": 8.0}
    calls = [partial(run_call, *cost) for cost in costs.items()]
    assert timing.time_interleaved(calls, CPU, budget=1.0) == [0.125, 1.0, 16.0]
    assert [name for name, _ in groupby(log)] == ["fast", "slow", "slowest", "fast", "slow", "fast"]


def test_wait_until_idle_polls_while_threads_spin(monkeypatch):
    sleeps = []
    clock = SimpleNamespace(sleep=sleeps.append, process_time=lambda: sum(sleeps[:4]))
    monkeypatch.setattr(timing, "time", clock)
    timing.wait_until_idle()
    assert len(sleeps) == 5


def make_result(case, baseline_seconds, flop_count=1, byte_count=1):
    """Return a result of 2 seconds, on a machine with 1 FLOP/s and 1 byte/s."""
    error_ratios = {name: {label: 64 / t for label, t in times.items()} for name, times in baseline_seconds.items()}
    accuracy, roofline = Accuracy(0, 0, 0, 1, 0, True), Roofline(flop_count, byte_count, 1.0, 1.0)
    return CaseResult(case, "mha", accuracy, None, True, 2.0, None, baseline_seconds, error_ratios, {}, roofline)


def test_roofline_means_are_grouped_by_bottleneck():
    fp16_case, bf16_case = EXAMPLES[0], EXAMPLES[0]._replace(dtype=torch.bfloat16)
    work = [(fp16_case, 2, 1), (fp16_case, 8, 1), (bf16_case, 6, 1), (fp16_case, 0.5, 1)]
    document = SuiteReport([make_result(case, {}, *sizes) for case, *sizes in work], [], False).to_json()
    expected = {"peak float16": 2, "peak bfloat16": 3, "peak float32": None, "streaming": 0.5, "floor": 6**0.25}
    assert {key: document["means"]["All (4)"][key] for key in expected} == pytest.approx(expected)
    assert document["results"][-1]["shares"] == {"peak": 0.25, "streaming": 0.5}


def test_geometric_means_use_fastest_implementation_of_each_baseline():
    results = [
        make_result(EXAMPLES[0], {"sdpa": {"a": 32.0, "b": 16.0}, "other": {"a": 8.0}}),
        make_result(EXAMPLES[1], {"sdpa": {"a": 4.0}}),
    ]
    report = SuiteReport(results, ["sdpa", "other"], False, {"mla": 6.0})
    expected = {"sdpa": 4, "other": 4, "PyTorch": 4, "fastest": 8**0.5, "before": 3}
    means = report.compute_means(report.compute_ratios)["All (2)"]
    assert {key: means[key] for key in expected} == pytest.approx(expected)
    assert report.find_worst_results() == results[::-1]


def test_speedup_and_error_ratio_come_from_same_implementation(capsys):
    results = [
        make_result(EXAMPLES[0], {"sdpa": {"a": 32.0, "b": 16.0, "c": 64.0}}),
        make_result(EXAMPLES[1], {"sdpa": {"a": 4.0}}),
    ]
    results[0].accuracy = results[0].accuracy._replace(excess=0.0)  # as when the inputs are zeros
    report = SuiteReport(results, ["sdpa"], False)
    report.print_tables()
    stdout = capsys.readouterr().out
    assert "8.00 (4.00)" in stdout and "2.00 (16.00)" in stdout and "4.00 (8.00)" in stdout
    assert report.to_json()["mean_excess"]["All (2)"] == pytest.approx({"ours": 1, "sdpa": 8})


def shrink_case(case):
    q_len = 96 if case.q_len == case.kv_len else min(case.q_len, 5)
    return case._replace(
        batch=min(case.batch, 2),
        q_len=q_len,
        kv_len=96,
        q_heads=case.q_heads_per_kv_head * min(case.kv_heads, 2),
        kv_heads=min(case.kv_heads, 2),
    )


@pytest.mark.parametrize(
    "metric", METRIC_SUITES["serving"] + METRIC_SUITES["scaling"], ids=lambda metric: metric.case.name
)
def test_metric_passes_check_and_equals_time_ratio(metric):
    num_threads = torch.get_num_threads()
    measurement = metric.measure(shrink_case(metric.case), CONFIG)
    assert measurement.passed
    assert measurement.value == pytest.approx(measurement.seconds[0] / measurement.seconds[1])
    assert torch.get_num_threads() == num_threads


def test_ignored_window_size_fails_check(monkeypatch):
    attention = cann_bench.attention
    monkeypatch.setattr(cann_bench, "attention", lambda window_size=None, **arguments: attention(**arguments))
    metric = next(metric for metric in METRIC_SUITES["serving"] if metric.case.name == "window")
    assert not metric.measure(shrink_case(metric.case), CONFIG).passed


@needs_linux
@pytest.mark.slow
def test_peak_rss_includes_freed_memory():
    torch.ones(32 << 20)  # an earlier, higher peak
    _, peak_bytes = measure_peak_rss_growth(lambda: torch.ones(12 << 20).sum())
    assert 44 << 20 < peak_bytes < 56 << 20


@needs_linux
@pytest.mark.slow
def test_memory_metric_runs_in_subprocess():
    metric = METRIC_SUITES["memory"][0]
    measurement = metric.measure(metric.case._replace(q_len=64), CONFIG)
    assert measurement.passed and measurement.value <= 16

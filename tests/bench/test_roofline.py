"""The roofline probes match the case's size, up to a limit, and are interleaved with its implementations."""

from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from cann_bench.backends.cpu import probes
from cann_bench.bench import calls, machine, roofline, timing
from cann_bench.bench.runner import BenchConfig, run_case
from cann_bench.bench.workloads import Case

CPU = torch.device("cpu")
SMALL_CASE = Case("small", "mha", torch.float16, 1, 4, 32, 2, 2, 16)
CACHE_BYTES = 1 << 20


@pytest.fixture
def probe_log(monkeypatch):
    """Return a list that records the name and size of each probe call, on a mock machine with a small cache."""
    probe_log = []
    monkeypatch.setattr(probes, "multiply_in_registers", lambda count: probe_log.append(("multiply", count)))
    monkeypatch.setattr(probes, "read_memory", lambda tensor: probe_log.append(("read", tensor.nbytes)))
    monkeypatch.setattr(machine, "get_last_level_cache_bytes", lambda _: CACHE_BYTES)
    monkeypatch.setattr(roofline, "_MIN_DRAM_PROBE_BYTES", 0)
    return probe_log


@pytest.mark.parametrize("backward", [False, True])
def test_probes_match_size_of_small_case(backward, probe_log):
    roofline.make_roofline_probes(SMALL_CASE, CPU, backward, 1.0)
    assert dict(probe_log) == {"multiply": SMALL_CASE.count_flops(backward), "read": SMALL_CASE.count_bytes(backward)}


@pytest.mark.parametrize("kv_len", [4200, 1 << 24], ids=["just over the cache size", "huge"])
def test_case_larger_than_cache_reads_four_times_cache_size(kv_len, probe_log):
    roofline.make_roofline_probes(SMALL_CASE._replace(kv_len=kv_len, batch=2), CPU, False, 1.0)
    assert dict(probe_log)["read"] == 4 * CACHE_BYTES


def test_large_case_extrapolates_probe_times(probe_log):
    case = SMALL_CASE._replace(q_len=1 << 20, kv_len=1 << 20)
    _, make_roofline = roofline.make_roofline_probes(case, CPU, False, 1.0)
    measured = make_roofline(2.0, 4.0)
    sizes = dict(probe_log)
    assert sizes["multiply"] == 10**9 * torch.get_num_threads()
    assert measured.compute_seconds == pytest.approx(2.0 * case.count_flops() / sizes["multiply"])
    assert measured.memory_seconds == pytest.approx(4.0 * case.count_bytes() / sizes["read"])


def test_probes_are_interleaved_with_implementations(probe_log, monkeypatch):
    costs = {"ours": 1 / 8, "multiply": 1 / 16, "read": 1 / 32}
    clock = SimpleNamespace(sleep=lambda _: None, process_time=lambda: 0.0)
    clock.perf_counter = lambda: sum(costs[name] for name, _ in probe_log)
    monkeypatch.setattr(timing, "time", clock)

    def bind_logged(inputs):
        ours = calls.bind_operator(inputs)
        return ours._replace(run=lambda: probe_log.append(("ours", None)) or ours.run())

    result = run_case(SMALL_CASE, BenchConfig(CPU, {}, 1.5, bind_logged))
    order = [name for name, _ in groupby(name for name, _ in probe_log)]
    assert order == [*costs] * 4  # one warm-up, then three rounds
    assert (result.seconds, result.roofline.compute_seconds, result.roofline.memory_seconds) == tuple(costs.values())


def test_accelerator_rates_are_measured_once(monkeypatch):
    timing_calls = []
    monkeypatch.setattr(roofline, "time_interleaved", lambda *arguments: timing_calls.append(arguments) or [2.0, 4.0])
    for case in SMALL_CASE, SMALL_CASE._replace(batch=2):
        probes, make_roofline = roofline.make_roofline_probes(case, torch.device("meta"), False, 1.0)
        assert not probes and make_roofline() == (case.count_flops(), case.count_bytes(), 8192**3, 128 << 20)
    assert len(timing_calls) == 1


@pytest.mark.parametrize(("num_threads", "mebibytes"), [(1, 96), (2, 128), (4, 128)])
def test_last_level_cache_size_sums_over_core_groups(num_threads, mebibytes, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_SYSFS_CPU_DIRECTORY", tmp_path)
    assert machine.get_last_level_cache_bytes(num_threads) == 32 << 20
    for core in range(4):
        for level, size, cores in (2, "512K", core), (3, *[("98304K", "0-1"), ("32768K", "2-3")][core // 2]):
            directory = tmp_path / f"cpu{core}" / "cache" / f"index{level}"
            directory.mkdir(parents=True)
            for name, value in {"level": level, "size": size, "shared_cpu_list": cores}.items():
                (directory / name).write_text(f"{value}\n")
    assert machine.get_last_level_cache_bytes(num_threads) == mebibytes << 20

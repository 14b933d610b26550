"""This module bounds a case's time from below: by its FLOPs at peak FLOP/s, and by its bytes at memory bandwidth."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from cann_bench.bench import machine
from cann_bench.bench.timing import TimedCall, time_interleaved
from cann_bench.bench.workloads import Case

_MAX_PROBE_FLOPS_PER_THREAD = 10**9  # takes milliseconds, which amortizes waking the thread
_CACHE_SIZE_MULTIPLE = 4  # a cache retains part of any buffer that is read repeatedly, so read several times its size
_MIN_DRAM_PROBE_BYTES = 256 << 20  # a virtual machine may under-report its cache size
_DEVICE_PROBE_BYTES = 512 << 20
_DEVICE_MATMUL_SIZE = 8192


class Roofline(NamedTuple):
    flop_count: int
    byte_count: int
    peak_flops_per_second: float
    bytes_per_second: float

    @property
    def compute_seconds(self) -> float:
        return self.flop_count / self.peak_flops_per_second

    @property
    def memory_seconds(self) -> float:
        return self.byte_count / self.bytes_per_second

    @property
    def seconds(self) -> float:
        return max(self.compute_seconds, self.memory_seconds)

    @property
    def bottleneck(self) -> str:
        return "compute" if self.compute_seconds >= self.memory_seconds else "memory"


def make_roofline_probes(
    case: Case, device: torch.device, backward: bool, budget: float
) -> tuple[Sequence[TimedCall], Callable[..., Roofline]]:
    """Return the microbenchmarks to time with `case`, and a function that makes its `Roofline` from their times."""
    flop_count, byte_count = case.count_flops(backward), case.count_bytes(backward)
    if device.type != "cpu":
        return (), partial(Roofline, flop_count, byte_count, *_measure_device_rates(device, case.dtype, budget))

    # A CPU's rates drift within minutes and depend on the problem size, so they are measured for each case.
    cpu_probes, num_threads = import_module("cann_bench.backends.cpu.probes"), torch.get_num_threads()
    probe_flops = min(flop_count, num_threads * _MAX_PROBE_FLOPS_PER_THREAD)
    cache_bytes = machine.get_last_level_cache_bytes(num_threads)
    dram_probe_bytes = max(_CACHE_SIZE_MULTIPLE * cache_bytes, _MIN_DRAM_PROBE_BYTES)
    buffer = _get_probe_buffer(byte_count if byte_count <= cache_bytes else dram_probe_bytes)
    probes = partial(cpu_probes.multiply_in_registers, probe_flops), partial(cpu_probes.read_memory, buffer)
    for probe in probes:  # the first call may compile
        probe()
    return probes, lambda fma_s, read_s: Roofline(flop_count, byte_count, probe_flops / fma_s, buffer.nbytes / read_s)


@lru_cache(maxsize=1)
def _get_probe_buffer(byte_count: int) -> Tensor:
    return torch.ones(byte_count, dtype=torch.uint8)  # unwritten pages would all map to one cached zero page


@cache
def _measure_device_rates(device: torch.device, dtype: torch.dtype, budget: float) -> tuple[float, float]:
    """Return the FLOP/s of `matmul` in `dtype` on `device`, and the bytes/s of `sum`."""
    matrix = torch.ones(_DEVICE_MATMUL_SIZE, _DEVICE_MATMUL_SIZE, dtype=dtype, device=device)
    buffer = torch.ones(_DEVICE_PROBE_BYTES // 4, device=device)
    # The budget is tripled because noise here would shift every case's roofline fraction.
    matmul_time, read_time = time_interleaved([partial(torch.matmul, matrix, matrix), buffer.sum], device, 3 * budget)
    return 2 * _DEVICE_MATMUL_SIZE**3 / matmul_time, buffer.nbytes / read_time

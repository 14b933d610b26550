"""Autotunes the decode path's prefetching, and stores the result in the disk cache.

Processors differ widely: some need several streams to saturate memory, and others lose half of their bandwidth to them.
The choice changes no bit of a result.
"""

import threading
import time
from functools import cache

import torch

from cann_bench.backends.cpu import probes
from cann_bench.backends.cpu.compiler import disk_cache
from cann_bench.backends.cpu.data.job import PrefetchConfig
from cann_bench.backends.cpu.kernels import forward
from cann_bench.backends.cpu.launch import make_launch
from cann_bench.backends.cpu.plan import exceeds_cache, has_interleaved_heads, make_attention_job, may_decode
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem

DEFAULT_CONFIG = PrefetchConfig(keys_per_step=8, num_streams=4, distance_bytes=2048, non_temporal=False)
CANDIDATE_CONFIGS = (
    DEFAULT_CONFIG,
    PrefetchConfig(keys_per_step=8, num_streams=2, distance_bytes=4096, non_temporal=False),
    PrefetchConfig(keys_per_step=8, num_streams=1, distance_bytes=8192, non_temporal=False),
    PrefetchConfig(keys_per_step=4, num_streams=1, distance_bytes=8192, non_temporal=True),
    PrefetchConfig(keys_per_step=1, num_streams=1, distance_bytes=8192, non_temporal=True),
)
_NUM_ROUNDS = 7
_MIN_SPEEDUP = 1.05  # less may be noise
_tuning_lock = threading.Lock()


def select_prefetch_config(problem: Problem, tensors: Tensors) -> PrefetchConfig:
    if not may_decode(problem, tensors) or not exceeds_cache(tensors):  # cached keys need no tuning
        return DEFAULT_CONFIG
    if not _tuning_lock.acquire(blocking=False):  # concurrent measurements would distort each other
        return DEFAULT_CONFIG
    try:
        return find_fastest_config(heads_first=not has_interleaved_heads(problem, tensors))
    finally:
        _tuning_lock.release()


@cache
def find_fastest_config(*, heads_first: bool) -> PrefetchConfig:
    if not probes.CAN_EVICT:
        return DEFAULT_CONFIG
    name = f"prefetch config, {heads_first=}"
    choice = disk_cache.read_entry(name)
    if choice is None:
        seconds = _time_configs(heads_first)
        seconds[0] /= _MIN_SPEEDUP
        choice = bytes([seconds.index(min(seconds))])
        disk_cache.write_entry(name, choice)
    return CANDIDATE_CONFIGS[choice[0]]


def _time_configs(heads_first: bool) -> list[float]:
    """Return the minimum time of each of `CANDIDATE_CONFIGS` for a decode step with cold caches."""
    batch, num_heads, head_dim = min(torch.get_num_threads(), 8), 16, 128
    shape = (num_heads, 1024) if heads_first else (1024, num_heads)
    memory = torch.ones(2, batch, *shape, head_dim, dtype=torch.float16, device="cpu")
    keys, values = memory.transpose(2, 3) if heads_first else memory
    queries = memory.new_zeros(batch, 1, num_heads, head_dim)
    tensors = {"q": queries, "k": keys, "v": values}
    problem = build_problem(tensors, Settings())
    tensors["out"] = torch.empty_like(queries)
    jobs = [make_attention_job(problem, tensors, config) for config in CANDIDATE_CONFIGS]
    launches = [make_launch(forward.run_forward, job, tensors) for job in jobs]

    min_seconds = [float("inf")] * len(launches)
    for _ in range(_NUM_ROUNDS):
        for i, launch in enumerate(launches):
            probes.evict_from_caches(memory)
            start = time.perf_counter()
            launch(tensors)
            min_seconds[i] = min(min_seconds[i], time.perf_counter() - start)
    return min_seconds

"""This module times calls in interleaved rounds, so that a period of system noise affects all of them."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

TimedCall = Callable[[], object]

_NUM_ROUNDS = 3
_IDLE_POLL_SECONDS = 1 / 64 if sys.platform == "win32" else 0.01  # the longest tick of `time.process_time`
_MAX_IDLE_POLLS = 30


def time_interleaved(calls: Sequence[TimedCall], device: torch.device, budget: float | Sequence[float]) -> list[float]:
    """Return the minimum time in seconds of each of `calls`, which must be warmed up.

    Each call repeats for about `budget` seconds, or for its own entry if `budget` is a sequence.
    A call that exceeds its budget runs twice, or only once if it takes four times its budget.
    """
    time_call = _time_on_host if device.type == "cpu" else lambda call: _time_on_device(call, device)
    budgets = budget if isinstance(budget, Sequence) else [budget] * len(calls)
    min_seconds, elapsed = [math.inf] * len(calls), [0.0] * len(calls)
    for round_idx in range(_NUM_ROUNDS):
        for index, (call, call_budget) in enumerate(zip(calls, budgets, strict=True)):
            if round_idx > 0 and elapsed[index] >= (4 * call_budget if round_idx == 1 else call_budget):
                continue
            if device.type == "cpu":
                wait_until_idle()
            start = time.perf_counter()
            min_seconds[index] = min(min_seconds[index], time_call(call))
            while time.perf_counter() - start < call_budget / _NUM_ROUNDS:
                min_seconds[index] = min(min_seconds[index], time_call(call))
            elapsed[index] += time.perf_counter() - start
    return min_seconds


def wait_until_idle() -> None:
    """Wait until no thread is spinning: after a call, its thread pool occupies the cores that the next call needs."""
    for _ in range(_MAX_IDLE_POLLS):
        cpu_seconds = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - cpu_seconds < _IDLE_POLL_SECONDS / 2:
            return


def _time_on_host(call: TimedCall) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@cache
def _get_l2_flush_buffer(device: torch.device) -> Tensor:
    return torch.zeros(1 << 28, device=device)


def _time_on_device(call: TimedCall, device: torch.device) -> float:
    start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    # Reading 1 GiB flushes L2 without leaving dirty lines, and keeps the device busy while the host enqueues `call`.
    _get_l2_flush_buffer(device).sum()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000

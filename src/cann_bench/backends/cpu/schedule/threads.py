"""Runs a call's tasks on PyTorch's threads. Numba's would load a second OpenMP runtime and break forked workers.

The workspace holds, in order: the index of the next task, the tasks, their counters, the shared buffer, and each
thread's scratch memory.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from cann_bench.backends.cpu.compiler.functions import external, microkernel, routine
from cann_bench.backends.cpu.compiler.records import Record, cast_to_record
from cann_bench.backends.cpu.compiler.staging import F32, I64, Floats, Ints, Pointer
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, PAGE_BYTES
from cann_bench.backends.cpu.data.job import BaseJob, Schedule
from cann_bench.backends.cpu.data.tiling import round_up
from cann_bench.backends.cpu.data.worker import Task, Worker

STATUS_INVALID = -1
"""The status of a kernel that has found an invalid value."""
TASK_BYTES = ctypes.sizeof(Task)
TASKS_OFFSET = CACHE_LINE  # in bytes, from the start of the workspace

if sys.platform == "win32":
    _TORCH_LIBRARY, _YIELD = "torch_cpu.dll", ("kernel32.dll", "SwitchToThread")
else:
    _TORCH_LIBRARY, _YIELD = str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))), (None, "sched_yield")


@external(_TORCH_LIBRARY)
def torch_parallel_for(begin: int, end: int, grain: int, function: Callable[..., None], job: Record) -> None:
    """Call `function(thread_begin, thread_end, job)` on each thread. This is part of PyTorch's stable C ABI."""


@external(*_YIELD)
def sched_yield() -> None: ...


@microkernel
def fetch_and_add(counter: Ints, amount: int) -> int:
    """Atomically add `amount` to `counter`, with acquire-release ordering, and return the old value."""
    return counter.fetch_and_add(amount)


@microkernel
def cast_to_ints(address: int) -> Ints:
    return Pointer.from_address(I64, address)


@microkernel
def cast_to_floats(address: int) -> Floats:
    return Pointer.from_address(F32, address)


@microkernel
def get_task(schedule: Schedule, index: int) -> Task:
    return cast_to_record(Task, schedule.workspace + TASKS_OFFSET + index * TASK_BYTES)


@microkernel
def get_scratch_address(schedule: Schedule, thread: int) -> int:
    return schedule.scratch + thread * schedule.scratch_bytes


@microkernel
def get_worker(schedule: Schedule, thread: int) -> Worker:
    """Return the `Worker` at the start of the scratch memory of `thread`."""
    return cast_to_record(Worker, get_scratch_address(schedule, thread))


@routine
def enqueue_task(schedule: Schedule) -> None:
    """Append a copy of `schedule.next_task`. If the workspace is too small, only count it."""
    schedule.next_task.index = schedule.num_tasks
    schedule.num_tasks += 1
    if TASKS_OFFSET + schedule.num_tasks * TASK_BYTES <= schedule.workspace_bytes:
        _copy_task(schedule.next_task, get_task(schedule, schedule.next_task.index))


@microkernel
def _copy_task(source: Task, target: Task) -> None:
    for field in Task.fields:
        setattr(target, field, getattr(source, field))


@routine
def run_tasks(job: BaseJob, run_worker: Callable[..., None], num_counters: int, shared_floats: int) -> int:
    """Run all tasks and return 0 or `STATUS_INVALID`. If the workspace is too small, only return the required bytes."""
    schedule = job.schedule
    schedule.num_threads = max(min(schedule.num_threads, schedule.num_tasks), 1)
    counters_address = schedule.workspace + TASKS_OFFSET + schedule.num_tasks * TASK_BYTES
    shared_address = round_up(counters_address + 8 * num_counters, PAGE_BYTES)
    schedule.counters, schedule.shared_buffer = cast_to_ints(counters_address), cast_to_floats(shared_address)
    schedule.scratch = round_up(shared_address + 4 * shared_floats, PAGE_BYTES)
    required_bytes = get_scratch_address(schedule, schedule.num_threads) - schedule.workspace
    if required_bytes > schedule.workspace_bytes:
        return required_bytes
    cast_to_ints(schedule.workspace)[0] = 0
    for counter in range(num_counters):
        schedule.counters[counter] = 0
    torch_parallel_for(0, schedule.num_threads, 1, run_worker, job)
    return STATUS_INVALID if job.error.code else 0


@routine
def dequeue_task(schedule: Schedule, task: Task) -> bool:
    """Copy the next task to `task`, or return False. Any number of threads can drain the queue, as nesting requires."""
    index = fetch_and_add(cast_to_ints(schedule.workspace), 1)
    if index < schedule.num_tasks:
        _copy_task(get_task(schedule, index), task)
    return index < schedule.num_tasks

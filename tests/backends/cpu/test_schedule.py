"""Tests the load balance of schedules for many cores. The tasks are planned but not run."""

import ctypes
import heapq

import pytest
import torch

from cann_bench.backends.cpu.compiler.functions import get_entry_point
from cann_bench.backends.cpu.data.worker import Task
from cann_bench.backends.cpu.plan import make_attention_job
from cann_bench.backends.cpu.prefetch_tuning import DEFAULT_CONFIG
from cann_bench.backends.cpu.schedule.forward import plan_tasks
from cann_bench.backends.cpu.schedule.threads import TASKS_OFFSET
from cann_bench.bench.workloads import load_cases
from cann_bench.spec.problem import Settings
from cann_bench.spec.validation import build_problem, make_window


def plan_case(case, num_threads):
    queries, keys = (case.batch, case.q_len, case.q_heads), (case.batch, case.kv_len, case.kv_heads)
    shapes = {"q": (*queries, case.key_dim), "k": (*keys, case.key_dim), "v": (*keys, case.value_dim)}
    tensors = {name: torch.empty(shape, dtype=case.dtype, device="meta") for name, shape in shapes.items()}
    problem = build_problem(tensors, Settings(window=make_window(case.causal, -1, -1)))
    job = make_attention_job(problem, tensors | {"out": tensors["q"]}, DEFAULT_CONFIG)
    schedule, workspace = job.schedule, ctypes.create_string_buffer(1 << 22)
    schedule.num_threads, schedule.workspace, schedule.workspace_bytes = (
        num_threads,
        ctypes.addressof(workspace),
        len(workspace),
    )
    get_entry_point(plan_tasks)(ctypes.addressof(job))
    return schedule, (Task * schedule.num_tasks).from_buffer(workspace, TASKS_OFFSET)


def count_unmasked_pairs(case, task):
    key_begin = task.key_begin + task.split_idx * task.segments_per_split * task.keys_per_segment
    queries = torch.arange(task.row_begin, task.row_begin + task.num_rows) // case.q_heads_per_kv_head
    ends = queries + 1 + case.kv_len - case.q_len if case.causal else torch.full_like(queries, case.kv_len)
    return task.num_kv_heads * int((ends - key_begin).clamp(0, task.segments_per_split * task.keys_per_segment).sum())


@pytest.mark.parametrize("num_threads", [2, 7, 64])
@pytest.mark.parametrize("case", load_cases("cann"), ids=lambda case: case.name)
def test_threads_finish_together(case, num_threads):
    schedule, tasks = plan_case(case, num_threads)
    loads = [0] * num_threads
    for task in tasks:
        heapq.heapreplace(loads, loads[0] + count_unmasked_pairs(case, task))
    assert sum(loads) == case.batch * case.q_heads * case.unmasked_pair_count

    # About 100 µs a thread, of arithmetic or of reading
    if case.count_flops() > num_threads * 16e6 or case.count_bytes() > num_threads * 1e6:
        assert schedule.num_threads == num_threads
        assert sum(loads) / num_threads >= 0.9 * max(loads)

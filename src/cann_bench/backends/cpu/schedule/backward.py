"""Partitions a backward call into tasks, and fixes the order in which they add to shared accumulators.

A task is a KV head, or a split of its rows. Each publishes how many keys it has finished, and at every key block waits
for the earlier tasks that add to the same accumulators. Tasks are dequeued in order, so this cannot deadlock.

A head's float32 dK and dV accumulators, `acc_dkv`, are stored in one of three ways:
- If one task holds all of the head's rows at once, each key block is finished in one visit, so one block suffices.
- If they are small and one task computes the whole head, they are thread-local.
- Otherwise they are allocated from a shared ring buffer, whose size does not grow with the thread count.
"""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.staging import Floats
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, PAGE_BYTES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import Job, Schedule
from cann_bench.backends.cpu.data.matrices import KV_PANEL_STRIDE
from cann_bench.backends.cpu.data.sequences import SequenceInfo
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, ceil_div, round_up
from cann_bench.backends.cpu.data.worker import Task, Worker
from cann_bench.backends.cpu.schedule import threads
from cann_bench.backends.cpu.schedule.costs import MIN_THREAD_COST, estimate_cost, estimate_total_cost
from cann_bench.backends.cpu.schedule.threads import enqueue_task, fetch_and_add, get_task, sched_yield

FINISHED = 1 << 62  # added to a task's progress counter

_MAX_LOCAL_FLOATS = 1 << 20  # of a thread-local `acc_dkv`
_MIN_RING_FLOATS = 1 << 24  # the ring's capacity is at least this
_RING_DIVISOR = 4  # or this fraction of all heads' `acc_dkv`, which is half the size of 16-bit gradients


@routine
def count_dkv_block_floats(job: Job) -> int:
    """Return the size of one key block's `acc_dkv`: the panels of dK, and then those of dV."""
    return (ceil_div(job.gradients.dk.b.width, PANEL_WIDTH) + ceil_div(job.v.width, PANEL_WIDTH)) * KV_PANEL_STRIDE


@routine
def _count_dkv_head_floats(job: Job, sequence: SequenceInfo) -> int:
    return ceil_div(sequence.seqlen_k, BLOCK_N) * count_dkv_block_floats(job)


@routine
def plan_tasks(job: Job) -> int:
    """Enqueue the tasks, lower `num_threads` to what the work justifies, and return the shared buffer's floats."""
    batch, schedule, task = job.batch, job.schedule, job.schedule.next_task
    schedule.remaining_cost = estimate_total_cost(job)
    schedule.num_threads = max(min(schedule.num_threads, 2 * schedule.remaining_cost // MIN_THREAD_COST), 1)
    thread_cost, ring_capacity = ceil_div(schedule.remaining_cost, schedule.num_threads), _compute_ring_capacity(job)
    shares_grad_mask = _get_grad_mask_distance(job, batch.batch_size - 1, batch.num_kv_heads - 1) > 0
    mean_head_cost = schedule.remaining_cost // max(batch.batch_size * batch.num_kv_heads, 1)
    local_floats, max_floats = count_dkv_block_floats(job), 0
    for batch_idx in range(batch.batch_size):
        sequence = batch.get_sequence(batch_idx)
        num_rows, head_floats = sequence.seqlen_q * batch.q_heads_per_kv_head, _count_dkv_head_floats(job, sequence)
        if num_rows == 0:
            continue
        head_cost = estimate_cost(job, sequence, 0, num_rows)
        is_large = num_rows > job.max_task_rows and head_floats > _MAX_LOCAL_FLOATS
        # Splits repack the keys, so they are used only to keep threads busy: where a head costs more than a
        # thread's share, or where the ring cannot hold one head for each thread.
        min_splits = ceil_div(head_floats * schedule.num_threads, ring_capacity) if is_large else 1
        nominal_cost = mean_head_cost if shares_grad_mask else head_cost  # those heads must be split alike
        num_splits = max(ceil_div(2 * nominal_cost, thread_cost) if nominal_cost > thread_cost else 1, min_splits)
        split_rows = min(job.max_task_rows, round_up(num_rows // num_splits + 1, BLOCK_M))
        for head in range(batch.num_kv_heads):
            is_split = head_cost * schedule.num_threads > schedule.remaining_cost or min_splits > 1 or shares_grad_mask
            is_split = is_split and schedule.num_threads > 1 and num_rows > split_rows
            task.batch_idx, task.kv_head, task.num_kv_heads = batch_idx, head, 1
            task.is_decode = num_rows <= job.decode.max_rows
            task.shared_floats = head_floats if is_split or is_large else 0
            _enqueue_splits(job, num_rows, split_rows if is_split else num_rows)
            task.shared_offset += task.shared_floats
            max_floats = max(max_floats, task.shared_floats)
            if task.shared_floats == 0 and num_rows > job.max_task_rows:
                local_floats = max(local_floats, head_floats)
            schedule.remaining_cost -= head_cost

    schedule.local_acc_offset = schedule.scratch_bytes
    schedule.scratch_bytes += round_up(4 * local_floats, PAGE_BYTES)
    # One extra head lets heads finish out of order. An allocation never wraps: it extends past the ring's end.
    schedule.ring_floats = min((schedule.num_threads + 1) * max_floats, ring_capacity)
    return min(schedule.ring_floats + max_floats, task.shared_offset)


@routine
def _compute_ring_capacity(job: Job) -> int:
    total_floats = 0
    for batch_idx in range(job.batch.batch_size):
        total_floats += job.batch.num_kv_heads * _count_dkv_head_floats(job, job.batch.get_sequence(batch_idx))
    return round_up(max(total_floats // _RING_DIVISOR, _MIN_RING_FLOATS), CACHE_LINE)


@routine
def _get_grad_mask_distance(job: Job, batch_idx: int, head: int) -> int:
    """Return the distance in KV heads to the last one that adds to the same elements of `grad_mask`, or 0 for none."""
    grad_mask = job.gradients.grad_mask
    is_shared = (head > 0 and grad_mask.head_stride == 0) or (batch_idx > 0 and grad_mask.batch_stride == 0)
    if grad_mask.is_present() and is_shared:
        return 1 if grad_mask.head_stride == 0 else job.batch.num_kv_heads
    return 0


@routine
def _enqueue_splits(job: Job, num_rows: int, split_rows: int) -> None:
    """Enqueue a task for each `split_rows` rows of the head of `schedule.next_task`."""
    schedule, task = job.schedule, job.schedule.next_task
    task.num_splits = ceil_div(num_rows, split_rows)
    distance = _get_grad_mask_distance(job, task.batch_idx, task.kv_head)
    predecessor_index = schedule.num_tasks - distance * task.num_splits
    for split_idx in range(task.num_splits):
        task.split_idx, task.row_begin = split_idx, split_idx * split_rows
        task.num_rows = min(split_rows, num_rows - task.row_begin)
        last_row = round_up(task.row_begin + task.num_rows, job.batch.q_heads_per_kv_head) - 1  # of its last token
        task.mask_predecessor = predecessor_index + last_row // split_rows if distance else -1
        enqueue_task(schedule)


@routine
def acquire_acc_dkv(schedule: Schedule, worker: Worker, thread: int) -> Floats:
    """Return the task's `acc_dkv`. In the ring buffer, first wait for the previous users of that range to finish."""
    task = worker.task
    if task.shared_floats == 0:
        return threads.cast_to_floats(threads.get_scratch_address(schedule, thread) + schedule.local_acc_offset)
    while worker.num_retired_tasks < task.index - task.split_idx:
        earlier = get_task(schedule, worker.num_retired_tasks)
        if earlier.shared_offset + schedule.ring_floats >= task.shared_offset + task.shared_floats:
            break
        if earlier.shared_floats:
            _wait_for_progress(schedule, earlier.index, FINISHED - 1)
        worker.num_retired_tasks += 1
    return schedule.shared_buffer + task.shared_offset % schedule.ring_floats


@routine
def wait_for_predecessors(schedule: Schedule, task: Task, key: int) -> None:
    """Wait until the earlier tasks that add to the same accumulators as `task` have finished `key`."""
    if task.split_idx:
        _wait_for_progress(schedule, task.index - 1, key)
    if task.mask_predecessor >= 0:
        _wait_for_progress(schedule, task.mask_predecessor, key)


@routine
def publish_progress(schedule: Schedule, task: Task, num_keys: int) -> None:
    fetch_and_add(schedule.counters + task.index, num_keys)


@routine
def _wait_for_progress(schedule: Schedule, index: int, key: int) -> None:
    while fetch_and_add(schedule.counters + index, 0) <= key:
        sched_yield()

"""Partitions a forward call into tasks by guided self-scheduling: tasks shrink, so that threads finish together.

The partition never changes a result. Only `_choose_path_and_segments` affects rounding, and it depends on one sequence.
"""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job, Schedule
from cann_bench.backends.cpu.data.sequences import SequenceInfo
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, ceil_div, round_up
from cann_bench.backends.cpu.schedule.costs import MIN_THREAD_COST, estimate_cost, estimate_total_cost
from cann_bench.backends.cpu.schedule.threads import enqueue_task

MAX_SEGMENTS = 64  # per sequence; a power of two

_MAX_TASKS_PER_THREAD = 24
_MIN_TASK_COST = 4_000_000  # smaller tasks lose more to cache traffic than they gain in load balance
_TARGET_TASKS = 256  # a sequence with fewer row blocks than this has its keys divided into segments
_MIN_TASKS = 4  # to reach this many tasks, segments may be shorter than the next two lengths
_MIN_DECODE_SEGMENT, _MIN_PACKED_SEGMENT = 256, 512  # so that merging stays under 1% of the work


@routine
def plan_tasks(job: Job) -> None:
    """Enqueue the tasks, and limit `num_threads` so that each thread has at least `MIN_THREAD_COST`."""
    batch, schedule = job.batch, job.schedule
    schedule.remaining_cost = estimate_total_cost(job)
    schedule.num_threads = max(min(schedule.num_threads, schedule.remaining_cost // MIN_THREAD_COST), 1)
    thread_cost = ceil_div(schedule.remaining_cost, schedule.num_threads)
    schedule.min_task_cost = max(thread_cost // _MAX_TASKS_PER_THREAD, min(thread_cost, _MIN_TASK_COST))
    for batch_idx in range(batch.batch_size if batch.num_kv_heads * batch.q_heads_per_kv_head else 0):
        sequence = batch.get_sequence(batch_idx)
        total_rows = sequence.seqlen_q * batch.q_heads_per_kv_head
        # With `indices`, each token has its own top-k keys, so only its rows can share a task.
        num_rows = batch.q_heads_per_kv_head if batch.indices.is_present() else max(total_rows, 1)
        for row_begin in range(0, total_rows, num_rows):
            _choose_path_and_segments(job, sequence, row_begin, num_rows)
            if schedule.next_task.is_decode:
                _enqueue_whole_heads(job, estimate_cost(job, sequence, row_begin, num_rows), BLOCK_M // num_rows)
            else:
                _enqueue_packed_tasks(job, sequence)


@routine
def _choose_path_and_segments(job: Job, sequence: SequenceInfo, row_begin: int, num_rows: int) -> None:
    """Set the path and the key segments of `next_task`, for a sequence or for one query of a top-k call."""
    batch, task = job.batch, job.schedule.next_task
    begin, end = 0, batch.indices.width
    if not batch.indices.is_present():
        begin, end = batch.get_window(sequence, 0).begin, batch.get_window(sequence, sequence.seqlen_q - 1).end
    task.batch_idx, task.row_begin, task.num_rows = sequence.batch_idx, row_begin, num_rows
    task.is_decode, task.key_begin = num_rows <= job.decode.max_rows, begin - begin % BLOCK_N
    num_keys, num_row_blocks = max(end - task.key_begin, 1), batch.num_kv_heads * ceil_div(num_rows, BLOCK_M)
    if task.is_decode:
        num_segments = num_keys // _MIN_DECODE_SEGMENT
    else:
        num_segments = min(num_keys // _MIN_PACKED_SEGMENT, ceil_div(_TARGET_TASKS, num_row_blocks))
    num_segments = min(max(num_segments, ceil_div(_MIN_TASKS, num_row_blocks)), MAX_SEGMENTS)
    task.keys_per_segment = round_up(ceil_div(num_keys, num_segments), BLOCK_N)
    task.num_segments = ceil_div(num_keys, task.keys_per_segment)


@routine
def _enqueue_whole_heads(job: Job, head_cost: int, max_heads: int) -> None:
    """Enqueue tasks of as many whole heads as the budget allows, since heads are usually adjacent in memory."""
    schedule, task = job.schedule, job.schedule.next_task
    task.kv_head = 0
    while task.kv_head < job.batch.num_kv_heads:
        remaining = job.batch.num_kv_heads - task.kv_head
        num_heads = _compute_chunk_size(remaining, max_heads)
        allowed_cost = _choose_num_splits(schedule, num_heads * head_cost)
        task.num_kv_heads = _compute_chunk_size(remaining, min(num_heads, allowed_cost // head_cost))
        _enqueue_splits(schedule, task.num_kv_heads * head_cost)
        task.kv_head += task.num_kv_heads


@routine
def _enqueue_packed_tasks(job: Job, sequence: SequenceInfo) -> None:
    """Enqueue the tasks of the packed path, last rows first, because those cost the most under a causal mask."""
    schedule, task = job.schedule, job.schedule.next_task
    row_begin, total_rows = task.row_begin, task.num_rows
    head_cost = estimate_cost(job, sequence, row_begin, total_rows)
    if total_rows <= job.max_task_rows and 2 * head_cost <= schedule.min_task_cost:
        # A task that loops over several heads cannot have KV splits, and at this cost it gets none.
        _enqueue_whole_heads(job, head_cost, schedule.min_task_cost // head_cost)
        return
    next_head = 0
    while next_head < job.batch.num_kv_heads:
        # The last heads are interleaved, so that no head's costliest rows are scheduled last.
        is_last = 2 * schedule.remaining_cost <= head_cost * schedule.num_threads
        first_head, next_head = next_head, job.batch.num_kv_heads if is_last else next_head + 1
        task.num_kv_heads, end = 1, total_rows
        while end > 0:
            grain = _choose_grain_size(job, sequence, row_begin, row_begin + end)
            num_grains = ceil_div(end, grain)
            task_grains = _compute_chunk_size(num_grains, job.max_task_rows // grain)
            start = (num_grains - task_grains) * grain
            cost = estimate_cost(job, sequence, row_begin + start, end - start)
            allowed_cost = _choose_num_splits(schedule, cost)
            if allowed_cost < cost:
                start = (num_grains - _compute_chunk_size(num_grains, task_grains * allowed_cost // cost)) * grain
            task.row_begin, task.num_rows, end = row_begin + start, end - start, start
            for head in range(first_head, next_head):
                task.kv_head = head
                _enqueue_splits(schedule, estimate_cost(job, sequence, task.row_begin, task.num_rows))


@routine
def _choose_grain_size(job: Job, sequence: SequenceInfo, row_begin: int, row_end: int) -> int:
    """Return the minimum rows of a task. Partial row blocks are slower, so they are used only to keep threads busy."""
    schedule, grain = job.schedule, BLOCK_M
    while grain > LANES:
        num_rows = min(grain, row_end - row_begin)
        segment_cost = estimate_cost(job, sequence, row_end - num_rows, num_rows) // schedule.next_task.num_segments
        if segment_cost <= schedule.min_task_cost or segment_cost * schedule.num_threads <= schedule.remaining_cost:
            break
        grain //= 2
    return grain


@routine
def _choose_num_splits(schedule: Schedule, cost: int) -> int:
    """Set `num_splits` so that each split of `cost` fits the task budget. Return the budget of all splits together."""
    task, budget = schedule.next_task, cost
    if schedule.num_threads > 1:
        budget = max(schedule.remaining_cost // (2 * schedule.num_threads), schedule.min_task_cost)
    size = MAX_SEGMENTS
    while size > 1 and cost * min(size, task.num_segments) > budget * task.num_segments:
        size //= 2
    task.segments_per_split, task.num_splits = size, ceil_div(task.num_segments, size)
    return budget * task.num_segments // min(size, task.num_segments)


@routine
def _enqueue_splits(schedule: Schedule, cost: int) -> None:
    task = schedule.next_task
    task.shared_offset = schedule.num_shared_states
    for split_idx in range(task.num_splits):
        task.split_idx = split_idx
        enqueue_task(schedule)
    schedule.num_shared_states += task.num_splits if task.num_splits > 1 else 0
    schedule.remaining_cost -= cost


@routine
def _compute_chunk_size(count: int, max_size: int) -> int:
    """Return the chunk size that divides `count` evenly into the fewest chunks of at most `max_size`."""
    return ceil_div(count, ceil_div(count, max(max_size, 1)))

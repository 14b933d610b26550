"""The forward pass, from a call down to one key block, which `mainloop` processes.

A row's arithmetic depends only on its own sequence: key blocks and segments start at fixed positions, a masked key adds
an exact zero, and segments merge in one fixed binary tree, whichever threads compute them.
"""

import math

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import OnlineSoftmax
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, round_up
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.kv_blocks import locate_kv_block
from cann_bench.backends.cpu.kernels.mainloop import clear_if_uninitialized
from cann_bench.backends.cpu.kernels.padding import clear_padding_queries, fill_padding_statistics
from cann_bench.backends.cpu.kernels.queries import init_rows, init_worker, load_queries, locate_rows
from cann_bench.backends.cpu.kernels.validation import validate_attention
from cann_bench.backends.cpu.micro.row_ops import scale_rows
from cann_bench.backends.cpu.micro.softmax import ROW_MAX_INIT, merge_softmax
from cann_bench.backends.cpu.schedule.forward import plan_tasks
from cann_bench.backends.cpu.schedule.threads import STATUS_INVALID, dequeue_task, fetch_and_add, get_worker, run_tasks


@routine
def run_forward(job: Job) -> int:
    if not validate_attention(job):
        return STATUS_INVALID
    batch, results, k, v = job.batch, job.results, job.k, job.v
    clear_padding_queries(batch, results.out)
    clear_padding_queries(batch, results.out_residual)
    fill_padding_statistics(batch, results.lse, -math.inf)
    fill_padding_statistics(batch, results.lse_residual, 0.0)

    same_scales = job.scales.v_stored_scales.address == job.scales.k_stored_scales.address
    job.v_aliases_k = job.v_may_alias_k and v.address == k.address and same_scales
    plan_tasks(job)
    num_states = job.schedule.num_shared_states
    return run_tasks(job, _run_worker, num_states, num_states * job.scratch.state_stack.state_stride)


@routine
def _run_worker(thread: int, end: int, job: Job) -> None:
    """Run tasks until the queue is empty. `torch_parallel_for` passes the range `[thread, end)` of one index."""
    worker = get_worker(job.schedule, thread)
    task = worker.task  # a thread-local copy, which the loop modifies
    init_worker(job, worker)
    while dequeue_task(job.schedule, task):
        first_head, num_heads = task.kv_head, task.num_kv_heads
        task.num_kv_heads = num_heads if task.is_decode else 1  # the packed path takes one head at a time
        for head in range(first_head, first_head + num_heads, task.num_kv_heads):
            task.kv_head = head
            _attend_rows(job, worker)
    if job.has_thread_hooks:
        job.tear_down_thread()


@routine
def _attend_rows(job: Job, worker: Worker) -> None:
    """Run `worker.task`: load Q, loop over the keys, and run the epilogue if this is the last KV split to finish."""
    task, splits = worker.task, worker.scratch.state_stack
    init_rows(job, worker)
    load_queries(job, worker)
    if task.num_splits > 1:
        shared_states = OnlineSoftmax(job.schedule.shared_buffer, splits.block_stride, splits.state_stride)
        splits = shared_states.get_state(task.shared_offset)
    _attend_segments(job, worker, splits.get_state(task.split_idx))
    if _merge_splits(job, worker, splits):
        for row in range(0, worker.num_rows, BLOCK_M):
            _write_results(job, worker, splits, row)


@routine
def _attend_segments(job: Job, worker: Worker, result: OnlineSoftmax) -> None:
    """Compute this split's segments and merge them into `result`, in the order of a pairwise summation."""
    task, stack = worker.task, worker.scratch.state_stack  # `result` replaces entry 0
    first_segment = task.split_idx * task.segments_per_split
    num_segments, depth = min(task.segments_per_split, task.num_segments - first_segment), 0
    split_end = task.key_begin + (first_segment + num_segments) * task.keys_per_segment
    worker.key_end = min(worker.scratch.key_ends[worker.num_rows - 1], split_end)
    for num_done in range(1, num_segments + 1):
        begin = task.key_begin + (first_segment + num_done - 1) * task.keys_per_segment
        _attend_segment(job, worker, begin, stack.get_state(depth) if depth else result)
        carry = num_done  # as in a binary counter, each trailing zero bit merges two subtrees of equal size
        while depth and (carry % 2 == 0 or num_done == num_segments):
            depth, carry = depth - 1, carry // 2
            merge_softmax(job, worker, stack.get_state(depth) if depth else result, stack.get_state(depth + 1))
        depth += 1


@routine
def _attend_segment(job: Job, worker: Worker, start: int, state: OnlineSoftmax) -> None:
    """Reset `state`, and run the main loop over the key blocks of the segment that begins at key `start`."""
    for row in range(0, worker.num_rows, BLOCK_M):
        row_max, row_sum = state.get_row_max(row), state.get_row_sum(row)
        for lane in range(round_up(min(BLOCK_M, worker.num_rows - row), LANES)):
            row_max[lane], row_sum[lane] = ROW_MAX_INIT, 0.0
    worker.uninitialized_blocks = -1  # every bit set

    attend_block = job.attend_unpacked if worker.task.is_decode else job.attend_packed
    begin, end = max(start, worker.scratch.key_begins[0]), min(start + worker.task.keys_per_segment, worker.key_end)
    if begin < end:
        for block_start in range(begin - begin % BLOCK_N, end, BLOCK_N):
            locate_kv_block(job, worker, block_start)
            attend_block(job, worker, state)
    for row in range(0, worker.num_rows, BLOCK_M):
        clear_if_uninitialized(job, worker, row, state)


@routine
def _merge_splits(job: Job, worker: Worker, splits: OnlineSoftmax) -> bool:
    """Tree-reduce `splits`: the last task to arrive at a node merges it. Return whether this task merged the root."""
    task, step = worker.task, 1
    while step < task.num_splits:
        left = task.split_idx - task.split_idx % (2 * step)
        right = left + step
        if right < task.num_splits:
            if fetch_and_add(job.schedule.counters + (task.shared_offset + right), 1) == 0:
                return False
            merge_softmax(job, worker, splits.get_state(left), splits.get_state(right))
        step *= 2
    return True


@routine
def _write_results(job: Job, worker: Worker, state: OnlineSoftmax, row: int) -> None:
    """Normalize the row block of `state` that starts at `row`, and write it to the caller's tensors."""
    num_rows = min(BLOCK_M, worker.num_rows - row)
    results, factors = job.results, worker.scratch.row_factors
    row_max, row_sum = state.get_row_max(row), state.get_row_sum(row)
    if job.scoring.sinks.is_present() or results.lse.is_present():
        for i in range(num_rows):
            factors[i] = _finalize_row(job, worker, row + i, row_max[i] * job.scoring.exponent_factor, row_sum[i])
    else:
        for i in range(num_rows):
            factors[i] = 1.0 / row_sum[i] if row_sum[i] != 0.0 else 0.0
    if job.v.is_quantized:  # in two steps, since `decode_scale * v_scale` can overflow where the result does not
        for i in range(num_rows):
            factors[i] *= job.v.decode_scale
        scale_rows(state.get_acc_o(row), num_rows, job.v.width, factors)
        for i in range(num_rows):
            factors[i] = job.scales.get_v_scale(worker.scratch.head_idx[row + i] // job.batch.q_heads_per_kv_head)

    results.write_rows(state.get_acc_o(row), factors, locate_rows(worker, results.out, row, num_rows))
    if results.out_residual.is_present():
        results.write_residual(state.get_acc_o(row), factors, locate_rows(worker, results.out_residual, row, num_rows))


@routine
def _finalize_row(job: Job, worker: Worker, row: int, row_max: float, row_sum: float) -> float:
    """Add the sink to the statistics of `row`, write its LSE, and return the factor that normalizes its `acc_o`."""
    results, sinks, sequence, row_scale = job.results, job.scoring.sinks, worker.sequence, 1.0
    token, head = sequence.q_start + worker.scratch.token_idx[row], worker.scratch.head_idx[row]
    if sinks.is_present():
        sink = sinks.load_float(sinks.get_address(0, 0, head))
        if sink > row_max:
            row_scale, row_max = math.exp(row_max - sink), sink
            row_sum = row_sum * row_scale + 1.0
        else:
            row_sum += math.exp(sink - row_max)
    if results.lse.is_present():
        lse, log_row_sum = results.lse.get_float_ptr(sequence.batch_idx, token, head), math.log(row_sum)
        lse[0] = row_max + log_row_sum
        if results.lse_residual.is_present():
            residual = 0.0 if math.isinf(lse[0]) else row_max - lse[0] + log_row_sum
            results.lse_residual.get_float_ptr(sequence.batch_idx, token, head)[0] = residual
    return row_scale / row_sum if row_sum != 0.0 else 0.0

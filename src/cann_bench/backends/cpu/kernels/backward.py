"""The backward pass: P is recomputed for each tile from the LSE, and five products give dQ, dK and dV.

The loop order is that of the forward pass, so dQ is local to a task. dK and dV accumulate in float32 over the row
blocks in order, which `schedule.backward` preserves when threads share a head.
"""

import math

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.staging import Floats
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import ACCUMULATE, Job
from cann_bench.backends.cpu.data.matrices import KV_PANEL_STRIDE, Matrix, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, PREFETCH_ROWS, round_up
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.decode import decode_qk
from cann_bench.backends.cpu.kernels.kv_blocks import locate_kv_block, pack_keys, pack_values
from cann_bench.backends.cpu.kernels.matmul import matmul_dkv, matmul_pv, matmul_qk
from cann_bench.backends.cpu.kernels.padding import clear_padding_queries, clear_unused_keys, fill_padding_statistics
from cann_bench.backends.cpu.kernels.queries import init_rows, init_worker, load_queries, locate_rows
from cann_bench.backends.cpu.kernels.tiles import init_tile, transform_scores
from cann_bench.backends.cpu.kernels.validation import validate_attention
from cann_bench.backends.cpu.micro.masking import apply_dropout
from cann_bench.backends.cpu.micro.packing import transpose_rows
from cann_bench.backends.cpu.micro.row_ops import accumulate_row_dots, clear_rows, zero_nonfinite
from cann_bench.backends.cpu.micro.score_mod import apply_score_mod_grad
from cann_bench.backends.cpu.micro.softmax import differentiate_softmax
from cann_bench.backends.cpu.schedule import backward as scheduler
from cann_bench.backends.cpu.schedule.threads import STATUS_INVALID, dequeue_task, get_worker, run_tasks


@routine
def run_backward(job: Job) -> int:
    if not validate_attention(job):
        return STATUS_INVALID
    batch, grads = job.batch, job.gradients
    fill_padding_statistics(batch, grads.delta, 0.0)
    for tensor in grads.grad_q, grads.grad_q_rope:
        clear_padding_queries(batch, tensor)
    for tensor in grads.grad_k, grads.grad_k_rope, grads.grad_v:
        clear_unused_keys(batch, tensor)
    shared_floats = scheduler.plan_tasks(job)
    return run_tasks(job, _run_worker, job.schedule.num_tasks, shared_floats)


@routine
def _run_worker(thread: int, end: int, job: Job) -> None:
    schedule, worker = job.schedule, get_worker(job.schedule, thread)
    task, worker.num_retired_tasks = worker.task, 0
    init_worker(job, worker)
    while dequeue_task(schedule, task):
        acc_dkv, row_end = scheduler.acquire_acc_dkv(schedule, worker, thread), task.row_begin + task.num_rows
        for row in range(task.row_begin, row_end, job.max_task_rows):
            task.row_begin, task.num_rows = row, min(job.max_task_rows, row_end - row)
            init_rows(job, worker)
            _load_rows(job, worker)
            _loop_over_kv_blocks(job, worker, acc_dkv)
            _write_query_gradients(job, worker)
        scheduler.wait_for_predecessors(schedule, task, scheduler.FINISHED - 1)
        scheduler.publish_progress(schedule, task, scheduler.FINISHED)
    if job.has_thread_hooks:
        job.tear_down_thread()


@routine
def _load_rows(job: Job, worker: Worker) -> None:
    """Pack Q and dO, each both transposed and untransposed, load the statistics, and zero `acc_dq`."""
    load_queries(job, worker)
    for row in range(0, worker.num_rows, LANES):
        _load_untransposed_queries(job, worker, row)
        _load_grad_out(job, worker, row)
        _load_statistics(job, worker, row)
        clear_rows(worker.grad_scratch.acc_dq.get_rows(row), LANES, job.gradients.dq.b.width)


@routine
def _load_untransposed_queries(job: Job, worker: Worker, row: int) -> None:
    packing, queries = job.gradients.dk.b, worker.grad_scratch.queries.get_rows(row)
    has_nonfinite = packing.pack_rows(locate_rows(worker, job.q, row, LANES), 1.0, queries)
    if job.q_rope.is_present():
        rope = queries.slice_from(0, packing.rope_start)
        has_nonfinite |= packing.pack_rope(locate_rows(worker, job.q_rope, row, LANES), 1.0, rope)
    if has_nonfinite:  # a fully masked query must add nothing; any other propagates its NaN through dS
        zero_nonfinite(queries, LANES, packing.width)


@routine
def _load_grad_out(job: Job, worker: Worker, row: int) -> None:
    grads, temp_buffer = job.gradients, worker.scratch.temp_buffer
    rows, packed = locate_rows(worker, grads.grad_out, row, LANES), worker.grad_scratch.grad_out.get_rows(row)
    grads.dv.b.pack_rows(rows, 1.0, packed)
    if not grads.shares_packing:
        grads.dp.b.pack_rows(rows, 1.0, temp_buffer)
    transposed = worker.grad_scratch.grad_out_transposed.get_columns(row)
    transpose_rows(packed if grads.shares_packing else temp_buffer, grads.dp.b.width, transposed)


@routine
def _load_statistics(job: Job, worker: Worker, row: int) -> None:
    """Compute each row's `delta`, and split its LSE into `row_max`, in raw score units, and a small `log_row_sum`."""
    results, grads = job.results, job.gradients
    grad_scratch, temp_buffer = worker.grad_scratch, worker.scratch.temp_buffer
    for i in range(row, row + LANES):
        grad_scratch.row_max[i], grad_scratch.log_row_sum[i], grad_scratch.delta[i] = 0.0, 0.0, 0.0
    for tensor, pack in (results.out, grads.pack_out), (results.out_residual, grads.pack_residual):
        if tensor.is_present():
            pack(locate_rows(worker, tensor, row, LANES), 1.0, temp_buffer)
            accumulate_row_dots(grad_scratch.grad_out.get_rows(row), temp_buffer, job.v.width, grad_scratch.delta + row)

    batch_idx, factor = worker.sequence.batch_idx, job.scoring.exponent_factor
    for i in range(row, min(row + LANES, worker.num_rows)):
        token, head = worker.sequence.q_start + worker.scratch.token_idx[i], worker.scratch.head_idx[i]
        lse = results.lse.get_float_ptr(batch_idx, token, head)[0]
        if lse != -math.inf:
            grad_scratch.row_max[i] = lse / factor
        if not math.isinf(lse):
            residual = results.lse_residual.get_float_ptr(batch_idx, token, head)[0]
            grad_scratch.log_row_sum[i] = lse - grad_scratch.row_max[i] * factor + residual
        if grads.grad_lse.is_present():
            grad_scratch.delta[i] -= grads.grad_lse.get_float_ptr(batch_idx, token, head)[0]
        grads.delta.get_float_ptr(batch_idx, token, head)[0] = grad_scratch.delta[i]


@routine
def _loop_over_kv_blocks(job: Job, worker: Worker, head_acc_dkv: Floats) -> None:
    """Process the task's key blocks. A head's first and last rows visit every block, to zero and write dK and dV."""
    schedule, task, seqlen_k, progress = job.schedule, worker.task, worker.sequence.seqlen_k, 0
    is_first = task.row_begin == 0
    is_last = task.row_begin + task.num_rows == worker.sequence.seqlen_q * job.batch.q_heads_per_kv_head
    begin, worker.key_end = worker.scratch.key_begins[0], worker.scratch.key_ends[worker.num_rows - 1]
    begin, end = (begin - begin % BLOCK_N, worker.key_end) if begin < worker.key_end else (0, 0)
    for block_start in range(0 if is_first or is_last else begin, seqlen_k if is_first or is_last else end, BLOCK_N):
        block_index = 0 if is_first and is_last else block_start // BLOCK_N
        acc_dkv = Matrix(head_acc_dkv + block_index * scheduler.count_dkv_block_floats(job), KV_PANEL_STRIDE, 0)
        if is_first:
            num_keys = min(BLOCK_N, round_up(seqlen_k - block_start, LANES))
            clear_rows(acc_dkv, num_keys, _get_dv_column(job) + job.v.width)
        if begin <= block_start < end:
            locate_kv_block(job, worker, block_start)
            _differentiate_block(job, worker, acc_dkv)
        scheduler.wait_for_predecessors(schedule, task, block_start)
        if is_last:
            _write_key_gradients(job, worker, block_start, acc_dkv)
        scheduler.publish_progress(schedule, task, block_start + BLOCK_N - progress)
        progress = block_start + BLOCK_N


@routine
def _get_dv_column(job: Job) -> int:
    """Return the column of `acc_dkv` at which dV starts, after dK."""
    return round_up(job.gradients.dk.b.width, PANEL_WIDTH)


@routine
def _differentiate_block(job: Job, worker: Worker, acc_dkv: Matrix) -> None:
    grads, scratch, grad_scratch = job.gradients, worker.scratch, worker.grad_scratch
    keys, is_packed = scratch.keys, False
    for row in range(0, worker.num_rows, BLOCK_M):
        if not init_tile(job, worker, row):
            continue
        if not is_packed:  # lazily, since the whole block may be masked
            keys, is_packed = _pack_block(job, worker), True
        _differentiate_scores(job, worker)
        scheduler.wait_for_predecessors(job.schedule, worker.task, worker.tile.block_start)
        if grads.grad_mask.is_present():
            _add_mask_gradient(worker, grads.grad_mask)
        if grads.has_captured_grads:
            grads.accumulate_captured_grads(job, worker)
        if job.scoring.has_score_mod_grad:
            apply_score_mod_grad(worker)
        # P and dS are [BLOCK_N, BLOCK_M]; dV is [BLOCK_N, head_dim_v], dK [BLOCK_N, head_dim], dQ [BLOCK_M, head_dim].
        acc_dv = acc_dkv.slice_from(0, _get_dv_column(job))
        matmul_dkv(grads.dv, worker, scratch.scores, grad_scratch.grad_out.get_rows(row), acc_dv)
        matmul_dkv(grads.dk, worker, grad_scratch.ds, grad_scratch.queries.get_rows(row), acc_dkv)
        matmul_pv(grads.dq, worker, grad_scratch.ds, keys, grad_scratch.acc_dq.get_rows(row), ACCUMULATE)


@routine
def _pack_block(job: Job, worker: Worker) -> Matrix:
    """Pack the current K and V block, and return K as the B operand of dQ."""
    grads, keys = job.gradients, worker.grad_scratch.keys
    pack_values(job, worker, grads.dp.a, worker.task.kv_head, worker.get_window_union(0, worker.num_rows))
    if not worker.task.is_decode:
        has_nonfinite = pack_keys(job, worker, job.qk.a, worker.scratch.keys)
        if grads.shares_packing and not has_nonfinite:
            return worker.scratch.keys
    if pack_keys(job, worker, grads.dq.b, keys):
        # A masked key must add nothing. An unmasked one has already made its rows' dS NaN.
        zero_nonfinite(keys, BLOCK_N, grads.dq.b.width)
    return keys


@routine
def _differentiate_scores(job: Job, worker: Worker) -> None:
    """Compute the tile's P in `scores`, and the gradient of the modified scores in `ds`."""
    scratch, grad_scratch = worker.scratch, worker.grad_scratch
    row, has_dropout = worker.tile.row_begin, job.dropout.seed.is_present()
    if worker.task.is_decode:  # the forward pass's summation order, or a huge score would not match its LSE
        decode_qk(job, worker)
    else:
        matmul_qk(job.qk, worker, scratch.keys, scratch.queries.get_columns(row), scratch.scores)
    transform_scores(job, worker)
    grad_out = grad_scratch.grad_out_transposed.get_columns(row)
    matmul_qk(job.gradients.dp, worker, scratch.values, grad_out, grad_scratch.ds)
    if has_dropout:
        apply_dropout(job, worker, grad_scratch.ds)
    differentiate_softmax(job, worker)
    if has_dropout:
        apply_dropout(job, worker, scratch.scores)


@routine
def _add_mask_gradient(worker: Worker, grad_mask: Operand) -> None:
    tile, scratch, ds = worker.tile, worker.scratch, worker.grad_scratch.ds
    for i in range(tile.num_rows):
        token, head = scratch.token_idx[tile.row_begin + i], scratch.head_idx[tile.row_begin + i]
        target = grad_mask.get_float_ptr(worker.sequence.batch_idx, token, head)
        for key in range(tile.key_begin, min(tile.key_end, worker.sequence.seqlen_k - tile.block_start)):
            target[tile.block_start + key] += ds.get_ptr(key, i)[0]


@routine
def _write_query_gradients(job: Job, worker: Worker) -> None:
    grads, scales = job.gradients, _fill_row_factors(worker, job.scoring.softmax_scale)
    for row in range(0, worker.num_rows, BLOCK_M):
        acc_dq, num_rows = worker.grad_scratch.acc_dq.get_rows(row), min(BLOCK_M, worker.num_rows - row)
        for tensor, column in (grads.grad_q, 0), (grads.grad_q_rope, grads.dq.b.rope_start):
            if tensor.is_present():
                grads.write_rows(acc_dq.slice_from(0, column), scales, locate_rows(worker, tensor, row, num_rows))


@routine
def _write_key_gradients(job: Job, worker: Worker, block_start: int, acc_dkv: Matrix) -> None:
    grads, sequence = job.gradients, worker.sequence
    addresses, scale = worker.scratch.row_addresses, job.scoring.softmax_scale
    for tensor, column, factor in (
        (grads.grad_k, 0, scale),
        (grads.grad_k_rope, grads.dk.b.rope_start, scale),
        (grads.grad_v, _get_dv_column(job), 1.0),
    ):
        end = min(block_start + BLOCK_N, sequence.seqlen_k) if tensor.is_present() else block_start
        for begin in range(block_start, end, BLOCK_M):
            rows = RowAddresses(addresses, 0, min(BLOCK_M, sequence.seqlen_k - begin), tensor.width)
            for t in range(rows.num_rows + PREFETCH_ROWS):
                addresses[t] = tensor.get_address(sequence.batch_idx, sequence.k_start + begin + t, worker.task.kv_head)
            grads.write_rows(acc_dkv.slice_from(begin - block_start, column), _fill_row_factors(worker, factor), rows)


@routine
def _fill_row_factors(worker: Worker, factor: float) -> Floats:
    for i in range(BLOCK_M):
        worker.scratch.row_factors[i] = factor
    return worker.scratch.row_factors

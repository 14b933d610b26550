"""The body of the forward main loop: one key block updates a task's online softmax.

With many rows per KV head, the *packed path* copies K and V into the layout of the micro-kernels. With few, the
*decode path* reads them unpacked, in place. The two paths differ only in their matmuls.
"""

import math

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.data.job import OVERWRITE, RESCALE, Job
from cann_bench.backends.cpu.data.matrices import KeyRange, Matrix, OnlineSoftmax
from cann_bench.backends.cpu.data.tiling import BLOCK_M
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.decode import decode_pv, decode_qk, get_unpadded_key_end
from cann_bench.backends.cpu.kernels.kv_blocks import init_prefetcher, pack_keys, pack_values
from cann_bench.backends.cpu.kernels.matmul import matmul_pv, matmul_qk
from cann_bench.backends.cpu.kernels.tiles import init_tile, transform_scores
from cann_bench.backends.cpu.micro.masking import apply_dropout
from cann_bench.backends.cpu.micro.row_ops import add_scaled_row, clear_rows, scale_rows
from cann_bench.backends.cpu.micro.softmax import update_softmax


@routine
def attend_packed(job: Job, worker: Worker, state: OnlineSoftmax) -> None:
    """Update `state` on the packed path, with one tile for each of the task's row blocks."""
    scratch, is_packed, has_nonfinite = worker.scratch, False, False
    values = scratch.keys if job.v_aliases_k and job.kv_share_packing else scratch.values
    for row in range(0, worker.num_rows, BLOCK_M):
        if not init_tile(job, worker, row):
            continue
        if not is_packed:  # lazily, since the whole block may be masked
            is_packed, has_nonfinite = True, _pack_block(job, worker)
        # S.T [BLOCK_N, BLOCK_M] = K [BLOCK_N, head_dim] @ Q.T [head_dim, BLOCK_M]
        matmul_qk(job.qk, worker, scratch.keys, scratch.queries.get_columns(row), scratch.scores)
        _compute_probabilities(job, worker, state)
        if has_nonfinite:  # the NaN fallback
            _rescale_acc_o(job, worker, state)
            _add_unmasked_pv(job, worker, values, 0, worker.tile.num_rows, state.get_acc_o(row))
        else:  # acc_o [BLOCK_M, head_dim_v] = row_scale * acc_o + P [BLOCK_M, BLOCK_N] @ V [BLOCK_N, head_dim_v]
            update = OVERWRITE if _mark_initialized(worker, row) else RESCALE
            matmul_pv(job.pv, worker, scratch.scores, values, state.get_acc_o(row), update)


@routine
def attend_unpacked(job: Job, worker: Worker, state: OnlineSoftmax) -> None:
    """Update `state` on the decode path, where the rows of all of the task's heads form one tile."""
    if not init_tile(job, worker, 0):
        return
    worker.packed_kv.end = 0  # the NaN fallback overwrites the packed values
    decode_qk(job, worker)
    _compute_probabilities(job, worker, state)
    _rescale_acc_o(job, worker, state)
    if not _has_masked_nonfinite(job, worker):
        decode_pv(job, worker, state.get_acc_o(0))
        return
    task, keys = worker.task, KeyRange(worker.tile.key_begin, get_unpadded_key_end(worker))
    for h in range(task.num_kv_heads):
        pack_values(job, worker, job.pv.b, task.kv_head + h, keys)
        _add_unmasked_pv(job, worker, worker.scratch.values, h * task.num_rows, task.num_rows, state.get_acc_o(0))


@routine
def _pack_block(job: Job, worker: Worker) -> bool:
    """Pack the current K and V block unless it is packed already. Return whether V may have an infinity or NaN."""
    task, packed_kv = worker.task, worker.packed_kv
    block_start, keys = worker.tile.block_start, worker.get_window_union(0, worker.num_rows)
    is_same_head = packed_kv.batch_idx == task.batch_idx and packed_kv.kv_head == task.kv_head
    is_same_block = is_same_head and packed_kv.block_start == block_start
    if is_same_block and packed_kv.begin <= keys.begin < keys.end <= packed_kv.end:
        return False
    has_nonfinite = pack_keys(job, worker, job.qk.a, worker.scratch.keys)
    if not (job.v_aliases_k and job.kv_share_packing):
        has_nonfinite = pack_values(job, worker, job.pv.b, task.kv_head, keys)
    if job.fmas_per_register_tile:
        init_prefetcher(job, worker)
    packed_kv.batch_idx, packed_kv.kv_head = task.batch_idx, task.kv_head
    packed_kv.block_start, packed_kv.begin = block_start, keys.begin
    packed_kv.end = 0 if has_nonfinite or job.batch.indices.is_present() else keys.end
    return has_nonfinite


@routine
def _compute_probabilities(job: Job, worker: Worker, state: OnlineSoftmax) -> None:
    transform_scores(job, worker)
    update_softmax(job, worker, state)
    if job.dropout.seed.is_present():
        apply_dropout(job, worker, worker.scratch.scores)


@routine
def _mark_initialized(worker: Worker, row: int) -> bool:
    """Mark `acc_o` of the block at `row` as written. Return whether it was uninitialized, and so must not be read."""
    bit = worker.uninitialized_blocks & 1 << row // BLOCK_M
    worker.uninitialized_blocks ^= bit
    return bit != 0


@routine
def clear_if_uninitialized(job: Job, worker: Worker, row: int, state: OnlineSoftmax) -> None:
    if _mark_initialized(worker, row):
        num_rows = min(BLOCK_M, worker.num_rows - row)
        clear_rows(state.get_acc_o(row), num_rows + num_rows % 2, job.v.width)  # register tiles have even heights


@routine
def _rescale_acc_o(job: Job, worker: Worker, state: OnlineSoftmax) -> None:
    clear_if_uninitialized(job, worker, worker.tile.row_begin, state)
    scale_rows(state.get_acc_o(worker.tile.row_begin), worker.tile.num_rows, job.v.width, worker.scratch.row_scale)


@routine
def _has_masked_nonfinite(job: Job, worker: Worker) -> bool:
    """Return whether a value that is masked for some row of the tile may be infinite or NaN."""
    tile, task, end, has_nonfinite = worker.tile, worker.task, get_unpadded_key_end(worker), False
    unmasked = KeyRange(end, end) if tile.needs_mask else worker.get_window_intersection()
    for keys in KeyRange(tile.key_begin, min(unmasked.begin, end)), KeyRange(max(unmasked.end, tile.key_begin), end):
        for h in range(task.num_kv_heads if keys.begin < keys.end else 0):
            has_nonfinite |= pack_values(job, worker, job.pv.b, task.kv_head + h, keys)
    return has_nonfinite


@routine
def _add_unmasked_pv(job: Job, worker: Worker, values: Matrix, row_begin: int, num_rows: int, acc_o: Matrix) -> None:
    """Add `P @ V` to `acc_o` one key at a time, skipping masked keys: 0 times an infinity or NaN is not 0."""
    scratch, tile = worker.scratch, worker.tile
    for i in range(row_begin, row_begin + num_rows):
        window = worker.get_window_union(tile.row_begin + i, 1)
        for key in range(max(window.begin, tile.key_begin), min(window.end, tile.key_end)):
            if not (tile.needs_mask and scratch.biases.get_ptr(key, i)[0] == -math.inf):
                p = scratch.scores.get_ptr(key, i)[0]
                add_scaled_row(p, values.slice_from(key, 0), job.v.width, acc_o.slice_from(i, 0))

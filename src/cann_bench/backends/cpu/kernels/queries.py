"""A task's query rows: their token and head indices, their key windows, and their addresses."""

import ctypes

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, routine
from cann_bench.backends.cpu.compiler.records import get_record_address
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job, Packing
from cann_bench.backends.cpu.data.matrices import Matrix, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.sequences import get_key_begin, get_key_end
from cann_bench.backends.cpu.data.tiling import PREFETCH_ROWS, round_up
from cann_bench.backends.cpu.data.worker import GradientScratch, Scratch, Worker
from cann_bench.backends.cpu.kernels.decode import init_decode_loop
from cann_bench.backends.cpu.micro.packing import transpose_rows
from cann_bench.backends.cpu.schedule.threads import cast_to_ints
from cann_bench.spec.window import UNBOUNDED


@microkernel
def init_worker(job: Job, worker: Worker) -> None:
    """Copy the scratch layouts of `job` to `worker`, with offsets turned into addresses, and run the set-up hook."""
    for name, record_type in ("scratch", Scratch), ("grad_scratch", GradientScratch):
        source, target = (cast_to_ints(get_record_address(getattr(x, name))) for x in (job, worker))
        for word in range(ctypes.sizeof(record_type) // 8):
            is_pointer = 8 * word in record_type.offsets.values()
            target[word] = source[word] + (get_record_address(worker) if is_pointer else 0)
    worker.decode_loop.num_heads, worker.packed_kv.end = 0, 0
    with st.if_then(job.has_thread_hooks):
        job.set_up_thread()


@routine
def init_rows(job: Job, worker: Worker) -> None:
    """Tabulate the token, the query head and the key window of each of the task's rows."""
    batch, task, scratch = job.batch, worker.task, worker.scratch
    worker.sequence, worker.num_rows = batch.get_sequence(task.batch_idx), task.num_kv_heads * task.num_rows
    rows_per_token = batch.q_heads_per_kv_head
    first_token, first_group_head = divmod(task.row_begin, rows_per_token)

    token_idx, head_idx, row, padded_rows = scratch.token_idx, scratch.head_idx, 0, round_up(worker.num_rows, LANES)
    for head in range(task.kv_head, task.kv_head + task.num_kv_heads):
        token, group_head = first_token, first_group_head
        for _ in range(task.num_rows):
            token_idx[row], head_idx[row], row = token, head * rows_per_token + group_head, row + 1
            token, group_head = (token, group_head + 1) if group_head + 1 < rows_per_token else (token + 1, 0)
    for padding_row in range(row, padded_rows):
        token_idx[padding_row], head_idx[padding_row] = token_idx[row - 1], head_idx[row - 1]

    left, right, num_keys = batch.window_left, batch.window_right, worker.sequence.seqlen_k
    if batch.indices.is_present():  # the top-k list is already restricted to the window
        left, right, num_keys = UNBOUNDED, UNBOUNDED, _gather_topk_positions(job, worker, first_token)
    begins, ends, offset, worker.num_keys = scratch.key_begins, scratch.key_ends, worker.sequence.q_offset, num_keys
    for row in range(padded_rows):
        begins[row] = get_key_begin(offset + token_idx[row], left, num_keys)
        ends[row] = get_key_end(offset + token_idx[row], right, num_keys)
    if job.masking.has_mask_mod:
        _narrow_windows(job, worker, padded_rows)


@routine
def _narrow_windows(job: Job, worker: Worker, num_rows: int) -> None:
    """Shrink the rows' windows to the bounds of `mask_mod`, keeping both ends non-decreasing from row to row."""
    scratch = worker.scratch
    job.masking.compute_row_bounds(job, worker)
    if job.batch.indices.is_present():  # keys are then list indices, to which bounds on positions do not apply
        for row in range(num_rows):
            scratch.nonempty_begins[row] = scratch.full_ends[row] = 0
        return
    begin, end = worker.num_keys, 0
    for row in range(num_rows):
        if scratch.nonempty_begins[row] < scratch.nonempty_ends[row]:
            end = max(end, scratch.nonempty_ends[row])
        scratch.key_ends[row] = min(scratch.key_ends[row], end)
    for row in range(num_rows - 1, -1, -1):
        if scratch.nonempty_begins[row] < scratch.nonempty_ends[row]:
            begin = min(begin, scratch.nonempty_begins[row])
        scratch.key_begins[row] = min(max(scratch.key_begins[row], begin), scratch.key_ends[row])


@routine
def _gather_topk_positions(job: Job, worker: Worker, token: int) -> int:
    """Copy the `indices` of `token` that are in its window to `topk_positions`, and return their count."""
    sequence, indices, count = worker.sequence, job.batch.indices, 0
    window = job.batch.get_window(sequence, token)
    for entry in range(indices.width):
        position = indices.load_index(sequence.batch_idx, sequence.q_start + token, entry)
        worker.scratch.topk_positions[count] = position
        count += window.begin <= position < window.end
    return count


@routine
def locate_rows(worker: Worker, tensor: Operand, row: int, count: int) -> RowAddresses:
    """Return the addresses in `tensor` of `count` of the task's rows from `row`. They are valid until the next call."""
    token_idx, head_idx = worker.scratch.token_idx + row, worker.scratch.head_idx + row
    addresses = worker.scratch.row_addresses
    base = tensor.get_address(worker.sequence.batch_idx, worker.sequence.q_start, 0)
    token_stride, head_stride = tensor.token_stride, tensor.head_stride
    for i in range(max(count, min(count + PREFETCH_ROWS, worker.num_rows - row))):
        addresses[i] = base + token_idx[i] * token_stride + head_idx[i] * head_stride
    return RowAddresses(addresses, 0, count, tensor.width)


@routine
def pack_queries(job: Job, worker: Worker, packing: Packing, row: int, count: int, target: Matrix) -> None:
    """Pack `count` queries from `row`, times `q_factor` and K's dequantization scale, which is cheaper on Q."""
    factor = job.scoring.q_factor
    scale = job.scales.get_k_scale(worker.scratch.head_idx[row] // job.batch.q_heads_per_kv_head)
    packing.pack_rows(locate_rows(worker, job.q, row, count), factor * job.k.get_decode_scale(scale), target)
    if job.q_rope.is_present():
        rows, rope_target = locate_rows(worker, job.q_rope, row, count), target.slice_from(0, packing.rope_start)
        packing.pack_rope(rows, factor * job.k_rope.get_decode_scale(scale), rope_target)


@routine
def load_queries(job: Job, worker: Worker) -> None:
    task, scratch = worker.task, worker.scratch
    if task.is_decode:
        init_decode_loop(job, worker)
        for row in range(0, worker.num_rows, task.num_rows):
            pack_queries(job, worker, job.decode.q_packing, row, task.num_rows, scratch.queries.get_rows(row))
        return
    for row in range(0, worker.num_rows, LANES):
        pack_queries(job, worker, job.qk.b, row, LANES, scratch.temp_buffer)
        transpose_rows(scratch.temp_buffer, job.qk.b.width, scratch.queries.get_columns(row))

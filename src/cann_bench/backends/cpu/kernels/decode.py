"""The two products of the decode path, which has few rows per KV head and reads K and V once, in place.

A *pass* reads a tile's K or V for all of the task's heads if they are interleaved, and otherwise for one. Each *step*
of a pass reads a few consecutive keys of one head, and prefetches as many later rows, which the `PrefetchConfig`
selects. Values are always summed in key order, so the configuration changes no bit of a result.
"""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.staging import Ints
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, PAGE_BYTES
from cann_bench.backends.cpu.data.job import ACCUMULATE, OVERWRITE, Job, UnpackedRows
from cann_bench.backends.cpu.data.matrices import BlockScales, Matrix
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import BLOCK_N
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.kv_blocks import get_k_scales, get_v_scales
from cann_bench.backends.cpu.micro.decode import MAX_MEMORY_BOUND_ROWS

MAX_STEP_KEYS = 16
_MAX_PERIOD_KEYS = 64
MAX_PREFETCH_KEYS = 4 * _MAX_PERIOD_KEYS


@routine
def init_decode_loop(job: Job, worker: Worker) -> None:
    """Tabulate the row to prefetch at each row of a *period*, after which the prefetch order repeats.

    A period's keys are divided into `num_streams` ranges of at least a page each, which are prefetched round-robin.
    """
    config, decode_loop, scratch = job.decode.prefetch, worker.decode_loop, worker.scratch
    num_heads = worker.task.num_kv_heads if job.k.head_stride < job.k.token_stride else 1
    row_bytes = max(job.k.row_bytes, 1)
    is_compute_bound = row_bytes <= 2 * CACHE_LINE or worker.task.num_rows > MAX_MEMORY_BOUND_ROWS
    step = MAX_STEP_KEYS if is_compute_bound else config.keys_per_step  # long steps reload fewer accumulators
    if num_heads == decode_loop.num_heads and step == decode_loop.keys_per_step:  # as in the thread's last task
        return
    period_keys = max(step, config.num_streams)
    while period_keys < _MAX_PERIOD_KEYS and num_heads * period_keys <= 128:
        if config.num_streams <= max(period_keys * num_heads * row_bytes // PAGE_BYTES, 1):
            break
        period_keys *= 2

    # If rows are prefetched and read in different orders, add a period so that no prefetch follows its read.
    is_same_order = period_keys == step and (config.num_streams == step or config.num_streams == num_heads == 1)
    distance = max(min(config.distance_bytes // row_bytes, _MAX_PERIOD_KEYS), step)
    distance += 0 if is_same_order else period_keys * num_heads
    decode_loop.num_heads, decode_loop.keys_per_step, decode_loop.keys_per_period = num_heads, step, period_keys
    decode_loop.prefetch_keys = distance // num_heads + 2 * period_keys
    period, period_row = divmod(distance, period_keys * num_heads)
    stream_row, stream = divmod(period_row, config.num_streams)
    key, head = divmod(stream_row, num_heads)
    stream_keys = period_keys // config.num_streams
    for row in range(period_keys * num_heads):
        scratch.prefetch_key_idx[row] = period * period_keys + stream * stream_keys + key
        scratch.prefetch_head_idx[row] = head
        stream += 1
        if stream == config.num_streams:
            stream, head = 0, head + 1
            if head == num_heads:
                head, key = 0, key + 1
                if key == stream_keys:
                    key, period = 0, period + 1


@routine
def decode_qk(job: Job, worker: Worker) -> None:
    scratch, queries, end = worker.scratch, worker.scratch.queries.get_rows(0), worker.tile.key_end
    scales, pass_heads = get_k_scales(job, worker), worker.decode_loop.num_heads
    for head in range(0, worker.task.num_kv_heads, pass_heads):
        keys = _get_unpacked_rows(worker, job.k, scratch.k_addresses, scales, head, end)
        next_rows = _get_unpacked_rows(worker, job.v, scratch.v_addresses, scales, 0, end)
        if head + pass_heads < worker.task.num_kv_heads:
            next_rows = _get_unpacked_rows(worker, job.k, scratch.k_addresses, scales, head + pass_heads, end)
        if job.k_rope.is_present():
            ropes = _get_unpacked_rows(worker, job.k_rope, scratch.rope_addresses, scales, head, end)
            job.decode.matmul_qk(worker, head, keys, ropes, queries, OVERWRITE)
            q_rope = queries.slice_from(0, job.decode.q_packing.rope_start)
            job.decode.matmul_qk_rope(worker, head, ropes, next_rows, q_rope, ACCUMULATE)
        else:
            job.decode.matmul_qk(worker, head, keys, next_rows, queries, OVERWRITE)


@routine
def decode_pv(job: Job, worker: Worker, acc_o: Matrix) -> None:
    scratch, end = worker.scratch, get_unpadded_key_end(worker)
    scales, pass_heads = get_v_scales(job, worker), worker.decode_loop.num_heads
    next_block_keys = min(worker.key_end - worker.tile.block_start - BLOCK_N, BLOCK_N)
    for head in range(0, worker.task.num_kv_heads, pass_heads):
        values = next_rows = _get_unpacked_rows(worker, job.v, scratch.v_addresses, scales, head, end)
        if head + pass_heads < worker.task.num_kv_heads:
            next_rows = _get_unpacked_rows(worker, job.v, scratch.v_addresses, scales, head + pass_heads, end)
        elif next_block_keys > 0:
            addresses, offset = scratch.k_addresses + BLOCK_N, worker.task.kv_head * job.k.head_stride
            next_rows = UnpackedRows(addresses, offset, job.k.head_stride, 0, next_block_keys, job.k.width, scales)
        job.decode.matmul_pv(worker, head, values, next_rows, acc_o)


@routine
def get_unpadded_key_end(worker: Worker) -> int:
    """Return the end of the tile's keys, without the padding to a multiple of `KEY_UNROLL`."""
    return min(worker.tile.key_end, worker.key_end - worker.tile.block_start)


@routine
def _get_unpacked_rows(
    worker: Worker, tensor: Operand, addresses: Ints, scales: BlockScales, head: int, end: int
) -> UnpackedRows:
    offset, begin = (worker.task.kv_head + head) * tensor.head_stride, worker.tile.key_begin
    return UnpackedRows(addresses, offset, tensor.head_stride, begin, end, tensor.width, scales.slice_from(0, head))

"""Writes new tokens into a cache. Every position and page is validated before the first write."""

from collections.abc import Callable

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.records import Record
from cann_bench.backends.cpu.data.job import BaseJob
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.sequences import SequenceInfo
from cann_bench.backends.cpu.data.tiling import BLOCK_M
from cann_bench.backends.cpu.kernels.validation import ErrorCode, validate_common, validate_pages, validate_range
from cann_bench.backends.cpu.schedule.threads import STATUS_INVALID, dequeue_task, enqueue_task, get_worker, run_tasks

_MIN_THREAD_ELEMENTS = 1 << 16  # copying fewer takes less time than waking a thread


class CacheWriter(Record):
    """Holds `quantize_group` for a cache with stored scales, and `store_row` for any other."""

    store_row: Callable[[int, Operand, int, float], None]
    quantize_group: Callable[[int, int, Operand, int, int], None]


class AppendJob(BaseJob):
    k: Operand
    v: Operand
    k_cache: Operand
    v_cache: Operand
    start_positions: Operand
    keys: CacheWriter
    values: CacheWriter


@routine
def run_append(job: AppendJob) -> int:
    batch, schedule, task, num_tokens = job.batch, job.schedule, job.schedule.next_task, 0
    if not validate_common(job):
        return STATUS_INVALID
    for batch_idx in range(batch.batch_size):
        begin, count = job.start_positions.load_index(batch_idx, 0, 0), batch.get_sequence(batch_idx).seqlen_q
        if not (
            validate_range(job.error, begin, 0, batch.seqlen_k - count, ErrorCode.POSITION.value, batch_idx)
            and validate_pages(job, batch_idx, begin, begin + count)
        ):
            return STATUS_INVALID
        for row in range(0, count, BLOCK_M):
            task.batch_idx, task.row_begin, task.num_rows = batch_idx, row, min(BLOCK_M, count - row)
            enqueue_task(schedule)
        num_tokens += count
    num_elements = num_tokens * batch.num_kv_heads * (job.k.width + job.v.width)
    schedule.num_threads = min(schedule.num_threads, num_elements // _MIN_THREAD_ELEMENTS)
    return run_tasks(job, _run_worker, 0, 0)


@routine
def _run_worker(thread: int, end: int, job: AppendJob) -> None:
    batch, task = job.batch, get_worker(job.schedule, thread).task
    while dequeue_task(job.schedule, task):
        sequence, start = batch.get_sequence(task.batch_idx), job.start_positions.load_index(task.batch_idx, 0, 0)
        for token in range(task.row_begin, task.row_begin + task.num_rows):
            page, position = sequence.batch_idx, start + token
            if batch.block_table.is_present():
                page = batch.block_table.load_index(sequence.batch_idx, 0, position // batch.page_size)
                position = position % batch.page_size
            for head in range(batch.num_kv_heads):
                _write_row(job, False, sequence, token, page, position, head)
                if job.v.is_present():
                    _write_row(job, True, sequence, token, page, position, head)


@routine
def _write_row(job: AppendJob, is_v: bool, sequence: SequenceInfo, token: int, page: int, slot: int, head: int) -> None:
    """Write `head` of the new key or value at `token` to `slot` of `page`, with its stored scales if it has any."""
    writer, tensor, cache = (job.values, job.v, job.v_cache) if is_v else (job.keys, job.k, job.k_cache)
    scales = job.scales.v_stored_scales if is_v else job.scales.k_stored_scales
    source = tensor.get_address(sequence.batch_idx, sequence.q_start + token, head)
    target = cache.get_address(page, slot, head)
    if not scales.is_present():
        writer.store_row(source, cache, target, job.scales.get_v_scale(head) if is_v else job.scales.get_k_scale(head))
        return
    source_stride, group_size = tensor.row_bytes // scales.width, tensor.width // scales.width
    target_stride = cache.row_bytes // cache.itemsize // scales.width * cache.column_stride
    for i in range(scales.width):
        scale_address = scales.get_address(page, slot, head) + i * scales.column_stride
        writer.quantize_group(source + i * source_stride, group_size, cache, target + i * target_stride, scale_address)

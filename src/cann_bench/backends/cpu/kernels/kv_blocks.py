"""Locates and packs one block of keys and values."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, routine
from cann_bench.backends.cpu.compiler.staging import I64, Floats, Ints
from cann_bench.backends.cpu.data.job import Job, LoadScales, Packing
from cann_bench.backends.cpu.data.matrices import BlockScales, KeyRange, Matrix, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import BLOCK_N, KEY_UNROLL, PREFETCH_ROWS, ceil_div, round_up
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.micro.quantization import apply_scales


@routine
def locate_kv_block(job: Job, worker: Worker, block_start: int) -> None:
    """Fill the address tables and scales for a key block and the prefetched keys after it, padded with the last key."""
    batch, scratch, last = job.batch, worker.scratch, worker.num_keys - 1
    worker.tile.block_start, positions, topk_positions = block_start, scratch.positions, scratch.topk_positions
    worker.prefetcher.next_key = worker.prefetcher.key_end = 0
    num_prefetched = BLOCK_N if job.fmas_per_register_tile else PREFETCH_ROWS
    if worker.task.is_decode:
        num_prefetched = min(round_up(worker.decode_loop.prefetch_keys, KEY_UNROLL), BLOCK_N)
    count = min(BLOCK_N + num_prefetched, last + KEY_UNROLL - block_start)
    if batch.indices.is_present():
        for t in range(count):
            positions[t] = topk_positions[min(block_start + t, last)]
    else:
        _fill_positions(positions, count, block_start, last)
    batch.locate_tokens(worker.sequence, job.k, positions, count, scratch.k_addresses)
    batch.locate_tokens(worker.sequence, job.v, positions, count, scratch.v_addresses)
    if job.k_rope.is_present():
        batch.locate_tokens(worker.sequence, job.k_rope, positions, count, scratch.rope_addresses)
    if job.scales.k_stored_scales.is_present():
        _load_block_scales(job, worker, job.scales.k_stored_scales, job.load_k_scales, scratch.k_scales)
    if job.scales.v_stored_scales.is_present():
        _load_block_scales(job, worker, job.scales.v_stored_scales, job.load_v_scales, scratch.v_scales)


@routine
def _load_block_scales(job: Job, worker: Worker, scales: Operand, load_scales: LoadScales, target: Floats) -> None:
    scratch, count = worker.scratch, min(round_up(worker.num_keys - worker.tile.block_start, KEY_UNROLL), BLOCK_N)
    job.batch.locate_tokens(worker.sequence, scales, scratch.positions, count, scratch.scale_addresses)
    rows = RowAddresses(scratch.scale_addresses, worker.task.kv_head * scales.head_stride, count, scales.width)
    load_scales(rows, scales, worker.task.num_kv_heads, target)


@routine
def get_k_scales(job: Job, worker: Worker) -> BlockScales:
    return BlockScales(worker.scratch.k_scales, job.scales.k_stored_scales.width, worker.task.num_kv_heads)


@routine
def get_v_scales(job: Job, worker: Worker) -> BlockScales:
    return BlockScales(worker.scratch.v_scales, job.scales.v_stored_scales.width, worker.task.num_kv_heads)


@microkernel
def _fill_positions(positions: Ints, count: int, begin: int, last: int) -> None:
    for t in st.for_range(0, count, KEY_UNROLL):
        (positions + t).store(st.minimum(st.arange(I64, KEY_UNROLL) + (begin + t), last))


@routine
def align_key_range(keys: KeyRange) -> KeyRange:
    return KeyRange(keys.begin - keys.begin % KEY_UNROLL, round_up(keys.end, KEY_UNROLL))


@routine
def pack_keys(job: Job, worker: Worker, packing: Packing, target: Matrix) -> bool:
    """Pack the keys in the union of the rows' windows into `target`, and return whether any is infinite or NaN."""
    scratch, head = worker.scratch, worker.task.kv_head
    keys = align_key_range(worker.get_window_union(0, worker.num_rows))
    rows, target = _get_head_rows(job.k, scratch.k_addresses, head, keys), target.slice_from(keys.begin, 0)
    has_nonfinite = packing.pack_rows(rows, 1.0, target)
    if job.scales.k_stored_scales.is_present():
        scales = get_k_scales(job, worker).slice_from(keys.begin, 0)
        has_nonfinite = apply_scales(target, rows.num_rows, rows.width, scales)
    if job.k_rope.is_present():
        rows = _get_head_rows(job.k_rope, scratch.rope_addresses, head, keys)
        has_nonfinite |= packing.pack_rope(rows, 1.0, target.slice_from(0, packing.rope_start))
    return has_nonfinite


@routine
def pack_values(job: Job, worker: Worker, packing: Packing, head: int, keys: KeyRange) -> bool:
    """Pack the values of `head` at `keys` into `scratch.values`, and return whether any is infinite or NaN."""
    scratch, keys = worker.scratch, align_key_range(keys)
    rows, target = _get_head_rows(job.v, scratch.v_addresses, head, keys), scratch.values.slice_from(keys.begin, 0)
    has_nonfinite = packing.pack_rows(rows, 1.0, target)
    if job.scales.v_stored_scales.is_present():
        scales = get_v_scales(job, worker).slice_from(keys.begin, head - worker.task.kv_head)
        return apply_scales(target, rows.num_rows, rows.width, scales)
    return has_nonfinite


@routine
def init_prefetcher(job: Job, worker: Worker) -> None:
    """Distribute the prefetches of the next key block over the register tiles of the current one."""
    scratch, prefetcher, head, k, v = worker.scratch, worker.prefetcher, worker.task.kv_head, job.k, job.v
    prefetcher.next_key, prefetcher.key_end = BLOCK_N, min(worker.key_end - worker.tile.block_start, 2 * BLOCK_N)
    prefetcher.keys = RowAddresses(scratch.k_addresses, head * k.head_stride, prefetcher.key_end, k.row_bytes)
    prefetcher.values = RowAddresses(scratch.v_addresses, head * v.head_stride, prefetcher.key_end, v.row_bytes)
    prefetcher.keys_per_register_tile = ceil_div(job.fmas_per_register_tile, worker.num_rows * (k.width + v.width))


@routine
def _get_head_rows(tensor: Operand, addresses: Ints, head: int, keys: KeyRange) -> RowAddresses:
    return RowAddresses(addresses + keys.begin, head * tensor.head_stride, keys.end - keys.begin, tensor.width)

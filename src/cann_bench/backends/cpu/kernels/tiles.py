"""The steps on a tile that both passes share: finding its key range, and transforming its scores."""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import KeyRange, RowAddresses
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, KEY_UNROLL, ceil_div, round_up
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.kv_blocks import align_key_range
from cann_bench.backends.cpu.kernels.queries import locate_rows
from cann_bench.backends.cpu.micro.masking import apply_window_mask
from cann_bench.backends.cpu.micro.packing import transpose_rows


@routine
def init_tile(job: Job, worker: Worker, row: int) -> bool:
    """Set `worker.tile` to the row block at `row` and its nonempty keys. Return False if it is fully masked."""
    tile, scratch = worker.tile, worker.scratch
    tile.row_begin, tile.num_rows, tile.needs_mask = row, min(BLOCK_M, worker.num_rows - row), False
    keys = worker.get_window_union(row, tile.num_rows)
    if keys.begin < keys.end and job.masking.mask.is_present():
        keys = _narrow_to_mask(job, worker, align_key_range(keys).begin, keys.end)
    if keys.begin < keys.end and job.masking.has_mask_mod:
        keys = job.masking.classify_tile(job, worker, align_key_range(keys))
    if keys.begin >= keys.end:
        return False
    tile.key_begin, tile.key_end = align_key_range(keys).begin, align_key_range(keys).end

    # On the causal diagonal, each vector of rows skips the keys past its last row's window.
    for vector in range(ceil_div(tile.num_rows, LANES)):
        last_row = row + (vector + 1) * LANES - 1
        end = tile.key_end if worker.task.is_decode else scratch.key_ends[last_row] - tile.block_start
        scratch.vector_key_ends[vector] = min(round_up(max(end, tile.key_begin), KEY_UNROLL), tile.key_end)
    return True


@routine
def _narrow_to_mask(job: Job, worker: Worker, begin: int, end: int) -> KeyRange:
    """Trim from `[begin, end)` the keys that the mask tensor masks for every row. Fill `biases` if `needs_mask`."""
    masking, mask, scratch, tile = job.masking, job.masking.mask, worker.scratch, worker.tile
    width, padded_rows = end - begin, round_up(tile.num_rows, LANES)
    rows = locate_rows(worker, mask, tile.row_begin, padded_rows).addresses
    for i in range(padded_rows):
        if mask.column_stride == 0 or job.batch.indices.is_present():
            target = scratch.gathered_mask + i * BLOCK_N
            rows[i] = masking.gather_row(rows[i], mask.column_stride, scratch.positions + begin, width, target)
        else:
            rows[i] += (tile.block_start + begin) * mask.column_stride

    nonempty = masking.scan_mask(RowAddresses(rows, 0, tile.num_rows, width), worker)
    if tile.needs_mask and nonempty.begin < nonempty.end:
        for lane in range(0, tile.num_rows, LANES):
            masking.pack_rows(RowAddresses(rows + lane, 0, LANES, width), 1.0, scratch.temp_buffer)
            transpose_rows(scratch.temp_buffer, width, scratch.biases.slice_from(begin, lane))
    return KeyRange(begin + nonempty.begin, begin + nonempty.end)


@routine
def transform_scores(job: Job, worker: Worker) -> None:
    """Apply `score_mod`, the masks and the windows to the tile's scores."""
    tile, unmasked = worker.tile, worker.get_window_intersection()
    if tile.needs_mask or job.scoring.modifies_scores:
        job.scoring.apply_score_mod(job, worker)
    if tile.key_begin < unmasked.begin or unmasked.end < tile.key_end:
        apply_window_mask(worker)

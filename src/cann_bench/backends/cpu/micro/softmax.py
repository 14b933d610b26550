"""The online softmax over a tile of scores [BLOCK_N, BLOCK_M], and its derivative."""

import math
from collections.abc import Iterator

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel
from cann_bench.backends.cpu.compiler.staging import Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import OnlineSoftmax, Panel
from cann_bench.backends.cpu.data.tiling import BLOCK_M, KEY_UNROLL
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.micro.vector_math import LOG2_E, exp2

# Finite, so that a fully masked row never computes -inf - -inf.
ROW_MAX_INIT = -(2 - 2.0**-23) * 2.0**127


def iter_row_vectors(worker: Worker) -> Iterator[tuple[Value, int]]:
    """Yield the first lane of each vector of the tile's rows, and the end of the keys that have scores for it."""
    for lane in st.for_range(0, worker.tile.num_rows, LANES):
        yield lane, worker.scratch.vector_key_ends[lane // LANES]


def _zero_skipped_keys(worker: Worker, matrix: Panel, lane: Value, key_end: int) -> None:
    for key in st.for_range(key_end, worker.tile.key_end):
        matrix.get_ptr(key, lane).store(st.splat(0.0))


@microkernel
def update_softmax(job: Job, worker: Worker, state: OnlineSoftmax) -> None:
    """Replace S by P, update `row_max` and `row_sum` of `state`, and store the factor for `acc_o` in `row_scale`."""
    scores, key_begin = worker.scratch.scores, worker.tile.key_begin
    factor = st.splat(job.scoring.exponent_factor * LOG2_E)
    for lane, key_end in iter_row_vectors(worker):
        row_max_ptr = state.get_row_max(worker.tile.row_begin) + lane
        row_sum_ptr = state.get_row_sum(worker.tile.row_begin) + lane
        old_row_max = row_max_ptr.load()
        partial_maxima = [Variable(old_row_max) for _ in range(KEY_UNROLL)]  # separate chains hide the latency
        for key in st.for_range(key_begin, key_end, KEY_UNROLL):
            for j, partial in enumerate(partial_maxima):
                partial.value = st.maximum(scores.get_ptr(key + j, lane).load(), partial.value)
        row_max = partial_maxima[0].value
        for partial in partial_maxima[1:]:
            row_max = st.maximum(partial.value, row_max)

        row_sum = Variable(st.splat(0.0))
        for key in st.for_range(key_begin, key_end, unroll=2):
            # Subtract, then scale: fused in the other order, the exponent of the maximum would not be exactly 0.
            p = exp2(scores.get_ptr(key, lane).load() - row_max, factor)
            scores.get_ptr(key, lane).store(p)
            row_sum.value += p
        _zero_skipped_keys(worker, scores, lane, key_end)

        row_scale = exp2(old_row_max - row_max, factor)
        (worker.scratch.row_scale + lane).store(row_scale)
        row_max_ptr.store(row_max)
        row_sum_ptr.store(st.fma(row_sum_ptr.load(), row_scale, row_sum.value))


@microkernel
def merge_softmax(job: Job, worker: Worker, state: OnlineSoftmax, other: OnlineSoftmax) -> None:
    """Merge `other`, the task's partial result over later keys, into `state`."""
    factor = job.scoring.exponent_factor * LOG2_E
    scales, other_scales = worker.scratch.row_scale, worker.scratch.row_factors
    for row in st.for_range(0, worker.num_rows, BLOCK_M):
        num_rows = st.minimum(worker.num_rows - row, BLOCK_M)
        for lane in st.for_range(0, num_rows, LANES):
            max_ptr, other_max_ptr = (x.get_row_max(row) + lane for x in (state, other))
            sum_ptr, other_sum_ptr = (x.get_row_sum(row) + lane for x in (state, other))
            row_max = st.maximum(max_ptr.load(), other_max_ptr.load())
            scale, other_scale = (exp2(ptr.load() - row_max, factor) for ptr in (max_ptr, other_max_ptr))
            max_ptr.store(row_max)
            sum_ptr.store(st.fma(sum_ptr.load(), scale, other_sum_ptr.load() * other_scale))
            (scales + lane).store(scale)
            (other_scales + lane).store(other_scale)
        for column in st.for_range(0, job.v.width, PANEL_WIDTH):
            acc_o, other_acc_o = (x.get_acc_o(row).get_panel(0, column) for x in (state, other))
            for i in st.for_range(0, num_rows):
                row_scale, other_row_scale = scales[i], other_scales[i]
                for column_in_panel in range(0, PANEL_WIDTH, LANES):
                    ptr, other_ptr = (x.get_ptr(i, column_in_panel) for x in (acc_o, other_acc_o))
                    ptr.store(st.fma(ptr.load(), row_scale, other_ptr.load() * other_row_scale))


@microkernel
def differentiate_softmax(job: Job, worker: Worker) -> None:
    """Replace S by P, recomputed from the LSE, and dP by `dS = P * (dP - delta)`."""
    scores, grad_scratch = worker.scratch.scores, worker.grad_scratch
    factor = st.splat(job.scoring.exponent_factor * LOG2_E)
    ds = grad_scratch.ds
    for lane, key_end in iter_row_vectors(worker):
        row = worker.tile.row_begin + lane
        row_max, log_row_sum = (grad_scratch.row_max + row).load(), (grad_scratch.log_row_sum + row).load()
        delta = (grad_scratch.delta + row).load()
        for key in st.for_range(worker.tile.key_begin, key_end, unroll=2):
            score = scores.get_ptr(key, lane).load()
            # Rounding can put a huge score above its own LSE.
            p = exp2(st.minimum(0.0, st.fma(score - row_max, factor, log_row_sum * -LOG2_E)))
            scores.get_ptr(key, lane).store(p)
            # dP may be NaN at a masked pair, which P = 0 would not remove.
            ds.get_ptr(key, lane).store(st.where(score != -math.inf, p * (ds.get_ptr(key, lane).load() - delta), 0.0))
        _zero_skipped_keys(worker, scores, lane, key_end)
        _zero_skipped_keys(worker, ds, lane, key_end)

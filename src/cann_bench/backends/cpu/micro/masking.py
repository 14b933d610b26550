"""Applies windows, mask tensors and dropout to a tile."""

import math

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, specialized
from cann_bench.backends.cpu.compiler.staging import I32, I64, Floats, Ints, Pointer, Variable
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import KeyRange, Panel, RowAddresses
from cann_bench.backends.cpu.data.tiling import BLOCK_N
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.micro.softmax import iter_row_vectors
from cann_bench.spec.dropout import mix_counter


@microkernel
def apply_window_mask(worker: Worker) -> None:
    """Set the scores outside each row's window to -inf. Keys that are in every row's window are skipped."""
    scratch, tile, scores = worker.scratch, worker.tile, worker.scratch.scores
    for lane, key_end in iter_row_vectors(worker):
        begins, ends = (
            st.minimum(st.maximum((table + tile.row_begin + lane).load() - tile.block_start, 0), BLOCK_N).to(I32)
            for table in (scratch.key_begins, scratch.key_ends)
        )
        unmasked_begin, unmasked_end = st.reduce("smax", begins).to(I64), st.reduce("smin", ends).to(I64)
        left_end, right_begin = st.minimum(unmasked_begin, key_end), st.maximum(unmasked_end, tile.key_begin)
        for key_range in (tile.key_begin, left_end), (right_begin, key_end):
            for key in st.for_range(*key_range):
                is_unmasked = (begins <= key.to(I32)) & (ends > key.to(I32))
                scores.get_ptr(key, lane).store(st.where(is_unmasked, scores.get_ptr(key, lane).load(), -math.inf))


@specialized
def scan_mask(codec: Codec, /, rows: RowAddresses, worker: Worker) -> KeyRange:
    """Return the range of columns that any of `rows` leaves unmasked, and set `tile.needs_mask`."""
    begin, end = Variable(st.splat(BLOCK_N).to(I32)), Variable(st.splat(0).to(I32))
    bias_bits = Variable(st.splat(0).to(I32))
    for i in st.for_range(0, rows.num_rows):
        row = rows.get_address(i)
        with st.if_then((i == 0) | (row != rows.get_address(st.maximum(i - 1, 0)))):  # broadcast rows are read once
            for column, tail in st.iter_vectors(rows.width):
                bias, keys = codec.load_vector(row, column, tail), st.arange() + column.to(I32)
                bias_bits.value |= (bias if tail is None else st.where(st.arange() < tail.to(I32), bias, 0.0)).view(I32)
                if tail is not None:
                    bias = st.where(st.arange() < tail.to(I32), bias, -math.inf)
                begin.value = st.where(bias != -math.inf, st.minimum(begin.value, keys), begin.value)
                end.value = st.where(bias != -math.inf, st.maximum(end.value, keys + 1), end.value)
    worker.tile.needs_mask = st.reduce("or", bias_bits.value) << 1 != 0  # the shift treats a bias of -0.0 as 0
    return KeyRange(st.reduce("smin", begin.value).to(I64), st.reduce("smax", end.value).to(I64))


@specialized
def gather_mask_row(codec: Codec, /, row: int, stride: int, positions: Ints, count: int, target: Floats) -> int:
    """Copy the elements of `row` at `positions` contiguously to `target`, and return its address."""
    copy = codec.get_ptr(target.address)
    for key in st.for_range(0, count):
        copy[key] = codec.get_ptr(row + positions[key] * stride)[0]
    return target.address


@microkernel
def apply_dropout(job: Job, worker: Worker, matrix: Panel) -> None:
    """Apply dropout to `matrix` [BLOCK_N, BLOCK_M], which holds P or dP."""
    scratch, tile, dropout_scale = worker.scratch, worker.tile, job.dropout.scale
    positions, seed = scratch.positions, Pointer.from_address(I32, job.dropout.seed.address)[0]
    threshold = st.constant(job.dropout.threshold).to(I32) >> 1  # 31 bits, since the comparison is signed
    for lane, key_end in iter_row_vectors(worker):
        state = mix_counter(seed, st.constant(worker.sequence.batch_idx).to(I32))
        for table in scratch.head_idx, scratch.token_idx:
            state = mix_counter(state, (table + tile.row_begin + lane).load().to(I32))
        for key in st.for_range(tile.key_begin, key_end):
            keep_mask = mix_counter(state, st.constant(positions[key]).to(I32)) >> 1 >= threshold
            matrix.get_ptr(key, lane).store(st.where(keep_mask, matrix.get_ptr(key, lane).load() * dropout_scale, 0.0))

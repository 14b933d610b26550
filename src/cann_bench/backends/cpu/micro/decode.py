"""The micro-kernels of the decode path, which read keys and values in place. Vector lanes run along `head_dim`."""

import math
from collections.abc import Iterator

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import specialized
from cann_bench.backends.cpu.compiler.staging import I64, Floats, Number, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import ACCUMULATE, OVERWRITE, UnpackedRows
from cann_bench.backends.cpu.data.matrices import BlockScales, Matrix, Panel, RowAddresses
from cann_bench.backends.cpu.data.tiling import KEY_UNROLL, ceil_div
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction
from cann_bench.backends.cpu.micro.matmul import AccumulatorTile
from cann_bench.backends.cpu.micro.vector_math import sum_lanes

MAX_MEMORY_BOUND_ROWS = 2  # per KV head; with more, the loop is compute-bound and always takes long steps
WHOLE_ROW = 0  # the `group_size` that stands for one stored scale per row
MAX_MR = 6  # query rows that share one load of a key
_MAX_VECTORS = min(PANEL_WIDTH // LANES, 8)  # in one chunk of a row


def _list_key_addresses(worker: Worker, current: UnpackedRows, next_rows: UnpackedRows) -> None:
    """Write to `key_addresses` the first head's address for each key of `current`, and then of `next_rows`."""
    key_addresses = worker.scratch.key_addresses
    for key in st.for_range(current.begin, current.end, KEY_UNROLL):
        (key_addresses + key).store((current.addresses + key).load(lanes=KEY_UNROLL) + current.offset)
    last_chunk = st.maximum(next_rows.end - KEY_UNROLL, next_rows.begin)
    for i in st.for_range(0, worker.decode_loop.prefetch_keys, KEY_UNROLL):
        chunk = next_rows.addresses + st.minimum(next_rows.begin + i, last_chunk)
        (key_addresses + current.end + i).store(chunk.load(lanes=KEY_UNROLL) + next_rows.offset)


def _iter_steps(
    worker: Worker, first_head: int, current: UnpackedRows, next_rows: UnpackedRows
) -> Iterator[tuple[Value, int, RowAddresses, BlockScales]]:
    """Yield each step's first key, first query row, K or V rows and scales, and fill `prefetch_addresses` for it."""
    _list_key_addresses(worker, current, next_rows)
    scratch, num_rows, num_heads = worker.scratch, worker.task.num_rows, worker.decode_loop.num_heads
    key_idx, head_idx = scratch.prefetch_key_idx, scratch.prefetch_head_idx
    prefetch_addresses = scratch.prefetch_addresses
    keys_per_step, keys_per_period = worker.decode_loop.keys_per_step, worker.decode_loop.keys_per_period
    key_addresses, period_start, period_row = scratch.key_addresses, Variable(current.begin), Variable(0)
    for key in st.for_range(current.begin, current.end, keys_per_step):
        num_keys = st.minimum(keys_per_step, current.end - key)
        for head in st.for_range(0, num_heads):
            for i in st.for_range(0, keys_per_step, unroll=4):
                address = key_addresses[period_start.value + key_idx[period_row.value + i]]
                prefetch_addresses[i] = address + head_idx[period_row.value + i] * current.head_stride
            period_row.value += keys_per_step
            addresses, offset = current.addresses + key, current.offset + head * current.head_stride
            step_rows = RowAddresses(addresses, offset, num_keys, current.width)
            yield key, (first_head + head) * num_rows, step_rows, current.scales.slice_from(key, head)
        with st.if_then(period_row.value == keys_per_period * num_heads):
            period_start.value, period_row.value = period_start.value + keys_per_period, st.constant(0)


def _iter_row_tiles(num_rows: int, max_mr: int) -> Iterator[tuple[Value, int]]:
    """Yield the first row and the height `mr` of each register tile."""
    for row in st.for_range(0, num_rows, max_mr):
        for mr in st.switch(st.minimum(num_rows - row, max_mr), range(1, MAX_MR + 1)):
            yield row, mr


def _compute_balanced_mr(num_rows: int) -> int:
    """Return the smallest `mr` that covers `num_rows` with the minimum number of register tiles."""
    return ceil_div(num_rows, ceil_div(num_rows, MAX_MR))


def _iter_partition(count: int, sizes: list[int], step: int = 1) -> Iterator[tuple[Value, int]]:
    """Yield `(start, size)` to cover `count` steps with chunks of decreasing `sizes`.

    Chunks of 3 are taken in pairs, so that an even `count` leaves an even remainder.
    """
    begin: Number = 0
    for size in sizes:
        end = (count - count % (6 if size == 3 else size)) * step
        for start in st.for_range(begin, end, size * step):
            yield start, size
        begin = end


@specialized
def matmul_qk_unpacked(
    instruction: MatmulInstruction,
    codec: Codec,
    group_size: int | None,
    non_temporal: bool,
    /,
    worker: Worker,
    first_head: int,
    current: UnpackedRows,
    next_rows: UnpackedRows,
    queries: Matrix,
    update: int,
) -> None:
    """Write or add `K @ Q.T` to `scratch.scores`. `group_size` is None if the keys have no stored scales."""
    scratch, num_rows = worker.scratch, worker.task.num_rows
    partials, prefetch_addresses = scratch.partial_scores, scratch.prefetch_addresses
    lanes = instruction.elements_per_vector
    max_mr = _compute_balanced_mr(num_rows)
    is_single_key = st.constant(worker.decode_loop.keys_per_step < KEY_UNROLL).to(I64)
    for key, row_begin, keys, scales in _iter_steps(worker, first_head, current, next_rows):
        for row, mr in _iter_row_tiles(num_rows, max_mr):
            q, scores = queries.slice_from(row_begin + row, 0), scratch.scores.slice_from(key, row_begin + row)
            for single_key in st.switch(is_single_key, (False, True) if mr <= MAX_MEMORY_BOUND_ROWS else (False,)):
                max_keys = 1 if single_key else min(instruction.max_accumulators // mr, KEY_UNROLL)
                for t, tile_keys in _iter_partition(keys.num_rows, [3, 2] if max_keys == 3 else [max_keys]):
                    acc = AccumulatorTile(instruction, tile_keys, mr)  # [tile_keys, mr, LANES]
                    k_addresses = [keys.get_address(t + j) for j in range(tile_keys)]
                    prefetch_rows = [prefetch_addresses[t + j] for j in range(tile_keys)]
                    for column, size, tail in st.iter_chunks(keys.width, (_MAX_VECTORS, 1), lanes, q.column_offset):
                        for address in prefetch_rows:
                            codec.prefetch_elements(address, column, size * lanes, non_temporal=non_temporal)
                        q_panel = q.get_panel(0, column // instruction.elements_per_word)
                        k_words = [instruction.load_words(codec, start, column, size, tail) for start in k_addresses]
                        if group_size:
                            k_scales = (scales.get_ptr(t + j, 0) for j in range(tile_keys))
                            k_words = [_scale_vectors(x, next(k_scales), column, size, group_size) for x in k_words]
                        for n, words in enumerate(zip(*k_words, strict=True)):
                            acc.add_outer_product(words, (q_panel.get_ptr(i, n * LANES).load() for i in range(mr)))
                    for j, key_acc in enumerate(acc.rows):
                        scale = scales.get_ptr(t + j, 0)[0] if group_size == WHOLE_ROW else 1.0
                        for i, dot in enumerate(key_acc):
                            _get_partial_ptr(partials, t + j, i).store(dot.value * scale)
                for const_update in st.switch(update, (OVERWRITE, ACCUMULATE)):
                    key_multiple = 1 if single_key else KEY_UNROLL
                    _reduce_partial_scores(partials, keys.num_rows, key_multiple, mr, scores, const_update)


def _scale_vectors(words: Iterator[Value], scales: Floats, column: Value, size: int, group: int) -> Iterator[Value]:
    """Yield each of the `size` vectors of `words`, from `column` on, times the scale of its `group` columns."""
    vectors_per_scale = math.gcd(group // LANES, size)
    for n, x in enumerate(words):
        if n % vectors_per_scale == 0:
            scale = st.splat(scales[(column + n * LANES) // group])
        yield x * scale


def _get_partial_ptr(partials: Floats, key: Number, row: int) -> Floats:
    return partials + (key * MAX_MR + row) * LANES


def _reduce_partial_scores(partials: Floats, num_keys: int, multiple: int, mr: int, scores: Panel, update: int) -> None:
    """Sum the lanes of `partials` into `scores`. In the product's loop, each tile would stall on these shuffles."""
    padded_mr = 1 << (mr - 1).bit_length()
    tile_keys = max(min(LANES // padded_mr, multiple), 1)
    rows = [min(i, mr - 1) for i in range(padded_mr)]
    for begin in st.for_range(0, num_keys, tile_keys):
        vectors = [_get_partial_ptr(partials, begin + key, row).load() for key in range(tile_keys) for row in rows]
        dots = sum_lanes(vectors)
        for key in range(tile_keys):
            for start in range(0, mr, LANES):
                vector, lane = divmod(key * padded_mr + start, LANES)
                lanes, target = min(mr - start, LANES), scores.get_ptr(begin + key, start)
                dot = st.shuffle(dots[vector], dots[vector], range(lane, lane + lanes))
                target.store(dot + target.load(lanes=lanes) if update == ACCUMULATE else dot)


@specialized
def matmul_pv_unpacked(
    instruction: MatmulInstruction,
    codec: Codec,
    group_size: int | None,
    non_temporal: bool,
    /,
    worker: Worker,
    first_head: int,
    current: UnpackedRows,
    next_rows: UnpackedRows,
    acc_o: Matrix,
) -> None:
    """Add `P @ V` to `acc_o`, in key order. P may be left multiplied by the values' scales."""
    p, prefetch_addresses, num_rows = worker.scratch.scores, worker.scratch.prefetch_addresses, worker.task.num_rows
    max_mr = _compute_balanced_mr(num_rows)
    for key, row_begin, values, scales in _iter_steps(worker, first_head, current, next_rows):
        for row, mr in _iter_row_tiles(num_rows, max_mr):
            p_tile = p.slice_from(key, row_begin + row)
            max_nr = min(instruction.max_accumulators // mr, _MAX_VECTORS)
            sizes = [x for x in ((3, 2, 1) if max_nr == 3 and not group_size else (8, 4, 2, 1)) if x <= max_nr]
            if group_size == WHOLE_ROW and mr > 1:  # once, rather than for every chunk
                for t in st.for_range(0, values.num_rows, unroll=2):
                    p_tile.get_ptr(t, 0).store(p_tile.get_ptr(t, 0).load(lanes=mr) * scales.get_ptr(t, 0)[0])
            for column, size, tail in _iter_panel_chunks(values.width, sizes):
                acc = AccumulatorTile(instruction, mr, size)  # [mr, size * LANES]
                acc_panel = acc_o.get_panel(row_begin + row, column)
                acc.load_tile(acc_panel)
                for t in st.for_range(0, values.num_rows):
                    codec.prefetch_elements(prefetch_addresses[t], column, size * LANES, non_temporal=non_temporal)
                    p_column = acc.load_column(p_tile.get_ptr(t, 0))
                    words = instruction.load_words(codec, values.get_address(t), column, size, tail)
                    if group_size == WHOLE_ROW and mr == 1:
                        p_column = (x * scales.get_ptr(t, 0)[0] for x in p_column)
                    elif group_size and group_size % (size * LANES) == 0 and mr < size:  # P has fewer vectors than V
                        scale = st.splat(scales.get_ptr(t, 0)[column // group_size])
                        p_column = (x * scale for x in p_column)
                    elif group_size:
                        words = _scale_vectors(words, scales.get_ptr(t, 0), column, size, group_size)
                    acc.add_outer_product(p_column, words)
                acc.store_tile(acc_panel)


def _iter_panel_chunks(width: int, sizes: list[int]) -> Iterator[tuple[Value, int, Value | None]]:
    """Yield `(column, num_vectors, tail)` like `staging.iter_chunks`, for `sizes` that need not divide a panel."""
    tail = st.constant(width) % LANES
    for panel_start in st.for_range(0, width, PANEL_WIDTH):
        for column, size in _iter_partition(st.minimum(width - panel_start, PANEL_WIDTH) // LANES, sizes, LANES):
            yield panel_start + column, size, None
    with st.if_then(tail != 0):
        yield st.constant(width - tail), 1, tail

"""The forward epilogue, which normalizes and stores a row block's output, or stores its state for the combine kernel.

`store_tile` is a function like `memory.store_tile`, and `columns` is the `HeadDimSplit` of the accumulator's chunks.
`out_partial` is laid out like the output, with `num_splits` heads for each of its heads.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import ForwardConfig
from cann_bench.backends.triton.sizes import AttentionSizes, TiledSizes
from cann_bench.backends.triton.steps.masking import MASK_VALUE
from cann_bench.backends.triton.steps.memory import get_row_ptr, has_invalid_scale, load_head_scale, scale_tile
from cann_bench.backends.triton.steps.rows import RowBlock, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile
from cann_bench.backends.triton.steps.softmax import ROW_MAX_INIT, SoftmaxState
from cann_bench.backends.triton.steps.spec_functions import get_key_end
from cann_bench.backends.triton.views import NUM_STATISTICS, Views

_NUM_STATISTICS = tl.constexpr(NUM_STATISTICS)


@triton.jit
def _normalize_output(
    state: SoftmaxState, factor: tl.tensor, kv_head: tl.tensor, views: Views, sizes: AttentionSizes
) -> tl.tuple:
    if views.v.encoding.is_scaled:
        factor *= load_head_scale(views.v_scales, sizes.v_scale, kv_head)
    if views.seed is not None:
        factor *= sizes.dropout_scale
    return [tl.where((state.row_sums[0] == 0)[:, None], 0.0, chunk * factor[:, None]) for chunk in state.acc_o]


@triton.jit
def _compute_rounding_error(out_fp32: tl.tuple, out: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    errors: tl.tuple = ()
    for i in tl.static_range(len(out)):
        error = out_fp32[i] - out[i].to(dtype).to(tl.float32)
        errors += (tl.where(tl.abs(error) < float("inf"), error, 0.0),)
    return errors


@triton.jit
def store_output(
    state: SoftmaxState,
    seqlen: SeqlenInfo,
    rows: RowBlock,
    kv_head: tl.tensor,
    store_tile: tl.constexpr,
    columns: tl.constexpr,
    views: Views,
    sizes: AttentionSizes,
    config: ForwardConfig,
) -> None:
    inverse_offset: tl.constexpr = 1.0 / (1 << config.max_offset)
    is_empty = state.row_sums[0] == 0
    row_max = state.row_max * sizes.softmax_scale if config.defer_softmax_scale else state.row_max
    row_max = tl.where(is_empty, MASK_VALUE, row_max)
    row_sums, factor = scale_tile(state.row_sums, inverse_offset), inverse_offset
    if views.sinks is not None:
        sinks = tl.load(get_query_ptrs(views.sinks, seqlen, rows), mask=rows.is_valid, other=0.0).to(tl.float32)
        sinks = tl.where(seqlen.is_padding, MASK_VALUE, sinks)
        new_row_max = tl.maximum(tl.maximum(row_max, sinks), ROW_MAX_INIT)
        row_scale = tl.exp(row_max - new_row_max)
        sink_exp = tl.where(sinks == new_row_max, 1.0, tl.exp(sinks - new_row_max))  # a sink may be +inf
        row_sums = [row_sum * row_scale + sink_exp for row_sum in row_sums]
        row_max, factor = new_row_max, factor * row_scale

    out = _normalize_output(state, factor / row_sums[0], kv_head, views, sizes)
    store_tile(views.out, get_query_ptrs(views.out, seqlen, rows), rows.is_valid, columns, out)
    if views.out_residual is not None:
        # Divided by its own sum, the rounded P adds up to 1, as it does in the backward pass. Otherwise an offset that
        # all values share would not cancel in the gradients.
        out_fp32 = _normalize_output(state, factor / row_sums[config.num_row_sums - 1], kv_head, views, sizes)
        error = _compute_rounding_error(out_fp32, out, views.out.ptr.dtype.element_ty)
        row_ptrs = get_query_ptrs(views.out_residual, seqlen, rows)
        store_tile(views.out_residual, row_ptrs, rows.is_valid, columns, error)
    if views.lse is not None:
        lse = row_max + tl.log(row_sums[0])
        tl.store(get_query_ptrs(views.lse, seqlen, rows), lse, mask=rows.is_valid)
        if views.lse_residual is not None:
            residual = tl.where(tl.abs(lse) == float("inf"), 0.0, (row_max - lse) + tl.log(row_sums[0]))
            tl.store(get_query_ptrs(views.lse_residual, seqlen, rows), residual, mask=rows.is_valid)


@triton.jit
def get_statistics_ptrs(row_ptrs: tl.tensor, views: Views) -> tl.tensor:
    """Return the pointers to `row_max`, which the row sums follow, in the rows of `out_partial` at `row_ptrs`."""
    return row_ptrs + (views.out_partial.head_stride - _NUM_STATISTICS)


@triton.jit
def run_epilogue(
    state: SoftmaxState,
    first_invalid_key: tl.tensor,
    tile: WorkTile,
    seqlen: SeqlenInfo,
    rows: RowBlock,
    store_tile: tl.constexpr,
    columns: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: ForwardConfig,
) -> None:
    """Reduce the row sums of `state` and store it. Rows that depend on an invalid length, scale or key become NaN."""
    is_invalid = seqlen.is_invalid
    if views.k_scales is not None or views.v_scales is not None:
        is_invalid |= has_invalid_scale(views, sizes, tile.kv_head) & ~tile.is_padding
    if views.block_table is not None or views.indices is not None:
        invalid_key = tl.min(first_invalid_key) if len(first_invalid_key.shape) else first_invalid_key
        is_invalid |= invalid_key < get_key_end(seqlen.q_offset + rows.token, sizes.window.right, seqlen.seqlen_k)
    row_sums = [tl.where(is_invalid, float("nan"), tl.sum(row_sum, 1)) for row_sum in state.row_sums]
    if sizes.num_splits > 1:
        head = rows.head * sizes.num_splits + tile.split_idx
        row_ptrs = get_row_ptr(views.out_partial, seqlen.batch_idx, seqlen.q_start + rows.token, head)
        store_tile(views.out_partial, row_ptrs, rows.is_valid, columns, state.acc_o)
        statistics_ptrs = get_statistics_ptrs(row_ptrs, views)
        tl.store(statistics_ptrs, state.row_max, mask=rows.is_valid)
        for i in tl.static_range(len(row_sums)):
            tl.store(statistics_ptrs + (1 + i), row_sums[i], mask=rows.is_valid)
    else:
        reduced = SoftmaxState(state.row_max, row_sums, state.acc_o)
        store_output(reduced, seqlen, rows, tile.kv_head, store_tile, columns, views, sizes, config)

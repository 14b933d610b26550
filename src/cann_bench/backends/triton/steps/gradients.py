"""The elementwise steps of the backward pass, which recomputes P from the LSE."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.steps.arithmetic import LOG2_E
from cann_bench.backends.triton.steps.axes import expand_rows
from cann_bench.backends.triton.steps.masking import MASK_VALUE
from cann_bench.backends.triton.steps.memory import scale_tile
from cann_bench.backends.triton.steps.ranges import LoopRange
from cann_bench.backends.triton.steps.rows import RowBlock, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo
from cann_bench.backends.triton.views import TensorView, Views


class RowStatistics(NamedTuple):
    """Each field is [block_m]."""

    lse: tl.tensor  # +inf in a row that attends to no key, which makes its P zero
    lse_residual: tl.tensor
    delta: tl.tensor  # sum(dO * O) - dLSE


@triton.jit
def load_statistic(view: TensorView, seqlen: SeqlenInfo, rows: RowBlock) -> tl.tensor:
    return tl.load(get_query_ptrs(view, seqlen, rows), mask=rows.is_valid, other=0.0)


@triton.jit
def load_row_statistics(delta: tl.tensor, seqlen: SeqlenInfo, rows: RowBlock, views: Views) -> RowStatistics:
    lse = load_statistic(views.lse, seqlen, rows)
    lse = tl.where(rows.is_valid & (lse != MASK_VALUE), lse, float("inf"))
    return RowStatistics(lse, load_statistic(views.lse_residual, seqlen, rows), delta)


@triton.jit
def store_delta(
    do: tl.tuple, load_tile: tl.constexpr, seqlen: SeqlenInfo, rows: RowBlock, views: Views, config: AttentionConfig
) -> tl.tensor:
    """Compute, store and return `delta` [block_m]. `load_tile` is a function like `memory.load_tile`."""
    out = load_tile(views.out, get_query_ptrs(views.out, seqlen, rows), rows.is_valid, config.head_dim_v, tl.float32)
    if views.out_residual is not None:
        row_ptrs = get_query_ptrs(views.out_residual, seqlen, rows)
        residual = load_tile(views.out_residual, row_ptrs, rows.is_valid, config.head_dim_v, tl.float32)
    delta = 0.0 if views.grad_lse is None else 0.0 - load_statistic(views.grad_lse, seqlen, rows)
    for i in tl.static_range(len(out)):
        out_fp32 = out[i] if views.out_residual is None else out[i] + residual[i]
        delta += tl.sum(out_fp32 * do[i].to(tl.float32), 1)
    delta = tl.where(seqlen.is_padding, 0.0, delta)
    tl.store(get_query_ptrs(views.delta, seqlen, rows), delta, mask=rows.is_valid)
    return delta


@triton.jit
def recompute_p(scores: tl.tensor, statistics: RowStatistics, row_axis: tl.constexpr) -> tl.tensor:
    exponent = scores - expand_rows(statistics.lse, row_axis)
    return tl.exp2(tl.fma(exponent, LOG2_E, expand_rows(statistics.lse_residual * -LOG2_E, row_axis)))


@triton.jit
def finalize_gradient(acc: tl.tuple, factor: tl.tensor, row_ranges: LoopRange, seqlen: SeqlenInfo) -> tl.tuple:
    """Return `acc * factor`, with zeros in each row whose range is empty, and NaN in an invalid sequence."""
    is_used = ((row_ranges.begin < row_ranges.end) | seqlen.is_invalid)[:, None]
    acc = scale_tile(acc, tl.where(seqlen.is_invalid, float("nan"), factor))
    return [tl.where(is_used, chunk, 0.0) for chunk in acc]

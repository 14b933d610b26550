"""The online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import ForwardConfig
from cann_bench.backends.triton.sizes import AttentionSizes
from cann_bench.backends.triton.steps.arithmetic import LOG2_E
from cann_bench.backends.triton.steps.memory import make_zero_tile, scale_tile

ROW_MAX_INIT = tl.constexpr(-3.4028234663852886e38)  # finite, so that the loop needs no test for -inf minus -inf


class SoftmaxState(NamedTuple):
    row_max: tl.tensor  # [block_m]
    row_sums: tl.tuple  # each [block_m, 1], or [block_m, block_n] if its reduction is deferred; NaN in an invalid row
    acc_o: tl.tuple  # [block_m, head_dim_v]


@triton.jit
def init_state(num_rows: tl.constexpr, row_sum_width: tl.constexpr, config: ForwardConfig) -> SoftmaxState:
    """Return the state before any key. Triton only."""
    row_sums: tl.tuple = ()
    for _ in tl.static_range(config.num_row_sums):
        row_sums += (tl.full([num_rows, row_sum_width], 0.0, tl.float32),)
    row_max = tl.full([num_rows], ROW_MAX_INIT, tl.float32)
    return SoftmaxState(row_max, row_sums, make_zero_tile(num_rows, config.head_dim_v))


@triton.jit
def _get_scale_log2(sizes: AttentionSizes, config: ForwardConfig) -> tl.tensor:
    return sizes.softmax_scale * LOG2_E if config.defer_softmax_scale else LOG2_E


@triton.jit
def update_row_max(row_max: tl.tensor, scores: tl.tensor) -> tl.tensor:
    return tl.maximum(row_max, tl.max(scores, 1))


@triton.jit
def compute_row_scale(
    row_max: tl.tensor, new_row_max: tl.tensor, sizes: AttentionSizes, config: ForwardConfig
) -> tl.tensor:
    """Return the factor that moves sums under `row_max` to `new_row_max`."""
    return tl.exp2((row_max - new_row_max) * _get_scale_log2(sizes, config))


@triton.jit
def compute_p(
    scores: tl.tensor, row_max: tl.tensor, max_offset: tl.constexpr, sizes: AttentionSizes, config: ForwardConfig
) -> tl.tensor:
    """Return the unnormalized softmax of `scores`, times `2**max_offset`.

    `row_max` is subtracted before any scaling. One FMA for both would leave the rounding error of the scaled `row_max`
    in the exponent, which overflows for large scores.
    """
    return tl.exp2(tl.fma(scores - row_max[:, None], _get_scale_log2(sizes, config), 1.0 * max_offset))


@triton.jit
def rescale_state(
    state: SoftmaxState, scores: tl.tensor, max_offset: tl.constexpr, sizes: AttentionSizes, config: ForwardConfig
) -> tl.tuple:
    """Return `state` under the `row_max` that includes `scores`, and P."""
    row_max = update_row_max(state.row_max, scores)
    row_scale = compute_row_scale(state.row_max, row_max, sizes, config)
    p = compute_p(scores, row_max, max_offset, sizes, config)
    row_scale = row_scale[:, None]
    return SoftmaxState(row_max, scale_tile(state.row_sums, row_scale), scale_tile(state.acc_o, row_scale)), p


@triton.jit
def _round_to_precision(p: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `p` rounded to the precision of `dtype`, by Veltkamp splitting. A conversion has less throughput."""
    factor: tl.constexpr = 1.0 * (1 << (23 - dtype.fp_mantissa_width))
    return tl.fma(p, -factor, p * (factor + 1.0))


@triton.jit
def add_to_row_sums(row_sums: tl.tuple, p: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return `row_sums` plus the rows of `p`. A second row sum takes `p` as it is rounded to `dtype`."""
    updated: tl.tuple = ()
    for i in tl.static_range(len(row_sums)):
        terms = p if i == 0 else _round_to_precision(p, dtype)
        updated += (row_sums[i] + (terms if row_sums[i].shape[1] > 1 else tl.sum(terms, 1, keep_dims=True)),)
    return updated

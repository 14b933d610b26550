"""Keeps masked keys out of the accumulators, where P = 0 times a NaN or an infinity would give NaN.

Zeroing a tile moves it through registers, whereas a matmul reads it directly from shared memory. So the main
loop first runs as if masked operands were finite. Only if its result has a NaN does it run again, with
`zero_masked_operands`.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.steps.axes import expand_keys, expand_rows
from cann_bench.backends.triton.steps.keys import KeyBlock
from cann_bench.backends.triton.steps.masking import MASK_VALUE
from cann_bench.backends.triton.steps.rows import RowBlock


@triton.jit
def has_nan(tile: tl.tuple) -> tl.tensor:
    row_has_nan = tl.full([tile[0].shape[0]], 0, tl.int32)
    for i in tl.static_range(len(tile)):
        row_has_nan |= tl.max((tile[i] != tile[i]).to(tl.int32), 1)
    return tl.max(row_has_nan) > 0  # with an axis, Triton 3.6 crashes as it lays out tensor memory for sm_100


@triton.jit
def find_unmasked(scores: tl.tensor, rows: RowBlock, keys: KeyBlock, row_axis: tl.constexpr) -> tl.tensor:
    return (scores != MASK_VALUE) & expand_rows(rows.is_valid, row_axis) & expand_keys(keys.is_valid, row_axis)


@triton.jit
def find_used_columns(is_unmasked: tl.tensor) -> tl.tensor:
    return tl.max(is_unmasked.to(tl.int32), 0) > 0


@triton.jit
def zero_unused_rows(operand: tl.tuple, is_unmasked: tl.tensor) -> tl.tuple:
    """Return `operand` with zeros in each row whose whole column of scores is masked."""
    is_used = find_used_columns(is_unmasked)
    return [tl.where(is_used[:, None], chunk, tl.full([1, 1], 0, chunk.dtype)) for chunk in operand]

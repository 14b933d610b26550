"""Broadcasts vectors over a tile of scores. Rows run along `row_axis`, which is 1 in dK/dV, where S is transposed.

A scalar broadcasts as it is, and so does a matrix, which block classification passes.
"""

import triton
import triton.language as tl


@triton.jit
def expand_rows(x: tl.tensor, row_axis: tl.constexpr) -> tl.tensor:
    return expand_keys(x, 1 - row_axis)


@triton.jit
def expand_keys(x: tl.tensor, row_axis: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, row_axis) if len(x.shape) == 1 else x

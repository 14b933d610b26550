"""Register and shared-memory layouts, for one warp group."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WGMMA_M = gl.constexpr(64)  # rows of one wgmma
WARP_GROUP_THREADS = gl.constexpr(128)

COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""Eight threads copy 128 consecutive bytes of a row, so one instruction of the warp group covers `COPY_ROWS` rows."""
COPY_ROWS = gl.constexpr(16)
SEARCH_LAYOUT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
"""Each warp has all of a vector of 128 elements, so it reduces them without a barrier."""
SHARED_VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def get_acc_layout(width: int) -> Any:
    """Return the layout of a wgmma accumulator. A thread has the same rows at any `width`, so converting is free."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def get_operand_layout(acc_width: int, vector_size: int = 2) -> Any:
    """Return an accumulator's rows, with `vector_size` consecutive columns in a thread. 2 is wgmma's A operand."""
    return gl.DotOperandLayout(0, get_acc_layout(acc_width), vector_size)


@gluon.constexpr_function
def get_shared_layout(width: int) -> Any:
    return gl.NVMMASharedLayout(min(2 * width, 128), 16)


@gluon.jit
def make_row_lanes(count: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.SliceLayout(1, layout))


@gluon.jit
def make_column_lanes(count: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, count, gl.SliceLayout(0, layout))


@gluon.jit
def make_search_lanes() -> gl.tensor:
    return gl.arange(0, 128, SEARCH_LAYOUT)


@gluon.jit
def convert_rows(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Return `x`, which has an element for each row of an accumulator, as a vector of the rows of `layout`."""
    return gl.convert_layout(x, gl.SliceLayout(1, layout), assert_trivial=True)

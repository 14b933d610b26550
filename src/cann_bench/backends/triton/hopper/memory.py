"""A consumer's own accesses to global memory, in layouts that keep an accumulator's rows in their threads."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cann_bench.backends.triton.hopper.layouts import (
    convert_rows,
    get_acc_layout,
    get_operand_layout,
    make_column_lanes,
)
from cann_bench.backends.triton.steps.memory import get_chunk_ptrs
from cann_bench.backends.triton.views import TensorView

EPILOGUE_LAYOUT = gl.constexpr(get_acc_layout(16))
"""The accumulator layout that suits a chunk of any width."""
LOAD_LAYOUT = gl.constexpr(get_operand_layout(16, 4))


@gluon.jit
def to_epilogue_layout(acc: gl.tuple) -> gl.tuple:
    return [gl.convert_layout(chunk, EPILOGUE_LAYOUT, assert_trivial=True) for chunk in acc]


@gluon.constexpr_function
def _get_memory_layout(width: int, dtype: Any) -> Any:
    """Return the layout in which four threads access at least a 32-byte sector of a row, after the fewest shuffles."""
    return get_operand_layout(16, min(64 // dtype.primitive_bitwidth, width // 4))


@gluon.jit
def _get_accumulator_ptrs(
    view: TensorView, row_ptrs: gl.tensor, is_valid: gl.tensor, split: gl.constexpr, i: gl.constexpr
) -> gl.tuple:
    layout: gl.constexpr = _get_memory_layout(split.widths[i], view.ptr.dtype.element_ty)
    lanes = make_column_lanes(split.widths[i], layout)
    return get_chunk_ptrs(view, convert_rows(row_ptrs, layout), convert_rows(is_valid, layout), split, i, lanes)


@gluon.jit
def store_accumulator(
    view: TensorView, row_ptrs: gl.tensor, is_valid: gl.tensor, split: gl.constexpr, tile: gl.tuple
) -> None:
    """Store `tile` as `steps.memory.store_tile` does, from an accumulator's layout."""
    for i in gl.static_range(len(split.widths)):
        ptrs, mask = _get_accumulator_ptrs(view, row_ptrs, is_valid, split, i)
        gl.store(ptrs, gl.convert_layout(tile[i].to(view.ptr.dtype.element_ty), ptrs.type.layout), mask=mask)


@gluon.jit
def load_row_tile(
    view: TensorView, row_ptrs: gl.tensor, is_valid: gl.tensor, split: gl.constexpr, dtype: gl.constexpr
) -> gl.tuple:
    """Load a tile as `steps.memory.load_tile` does, in `LOAD_LAYOUT`."""
    tile: gl.tuple = ()
    for i in gl.static_range(len(split.widths)):
        ptrs, mask = get_chunk_ptrs(view, row_ptrs, is_valid, split, i, make_column_lanes(split.widths[i], LOAD_LAYOUT))
        tile += (gl.load(ptrs, mask=mask, other=0).to(dtype),)
    return tile

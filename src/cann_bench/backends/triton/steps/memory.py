"""Pointers, loads and stores. Every offset has 64 bits.

A tile is a tuple of chunks along the head dimension, and `split` is their `HeadDimSplit`, not a KV split.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.sizes import AttentionSizes
from cann_bench.backends.triton.views import TensorView, Views


@triton.jit
def get_row_ptr(view: TensorView, batch_idx: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return the pointer to the first element of a row. Any of the indices may be a vector."""
    return (
        view.ptr
        + tl.cast(batch_idx, tl.int64) * view.batch_stride
        + tl.cast(head, tl.int64) * view.head_stride
        + tl.cast(token, tl.int64) * view.token_stride
    )


@triton.jit
def load_head_scale(scales: TensorView, default: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return the dequantization scale of a cache's `head`, or NaN if it is not positive and finite."""
    scale = default
    if scales is not None:
        scale = tl.load(get_row_ptr(scales, 0, 0, head)).to(tl.float32)
        scale = tl.where((scale > 0) & (scale < float("inf")), scale, float("nan"))
    return scale


@triton.jit
def has_invalid_scale(views: Views, sizes: AttentionSizes, head: tl.tensor) -> tl.tensor:
    both = load_head_scale(views.k_scales, sizes.k_scale, head) + load_head_scale(views.v_scales, sizes.v_scale, head)
    return both != both


@triton.jit
def get_chunk_ptrs(
    view: TensorView, row_ptrs: tl.tensor, is_valid: tl.tensor, split: tl.constexpr, i: tl.constexpr, lanes: tl.tensor
) -> tl.tuple:
    """Return the pointers [rows, width] to chunk `i` of `split`, and their mask. `lanes` counts its stored columns."""
    packing: tl.constexpr = view.encoding.packing
    column = split.starts[i] // packing + lanes
    mask = is_valid[:, None]
    if split.starts[i] + split.widths[i] > split.size:
        mask = mask & (column < split.size // packing)[None, :]
    return row_ptrs[:, None] + (column.to(tl.int64) * view.column_stride)[None, :], mask


@triton.jit
def load_tile(
    view: TensorView, row_ptrs: tl.tensor, is_valid: tl.tensor, split: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """Return the rows at `row_ptrs` in `dtype`. Invalid rows are not read, and decode from zero bits. Triton only."""
    tile: tl.tuple = ()
    for i in tl.static_range(len(split.widths)):
        lanes = tl.arange(0, split.widths[i] // view.encoding.packing)
        ptrs, mask = get_chunk_ptrs(view, row_ptrs, is_valid, split, i, lanes)
        stored = tl.load(ptrs, mask=mask, other=0)
        tile += (view.encoding.decode(stored, dtype),)
    return tile


@triton.jit
def store_tile(view: TensorView, row_ptrs: tl.tensor, is_valid: tl.tensor, split: tl.constexpr, tile: tl.tuple) -> None:
    """Encode `tile` and store its valid rows at `row_ptrs`. Triton only."""
    for i in tl.static_range(len(split.widths)):
        lanes = tl.arange(0, split.widths[i] // view.encoding.packing)
        ptrs, mask = get_chunk_ptrs(view, row_ptrs, is_valid, split, i, lanes)
        tl.store(ptrs, view.encoding.encode(tile[i], view.ptr.dtype.element_ty), mask=mask)


@triton.jit
def make_zero_tile(num_rows: tl.constexpr, split: tl.constexpr) -> tl.tuple:
    """Return a float32 accumulator. Triton only."""
    tile: tl.tuple = ()
    for i in tl.static_range(len(split.widths)):
        tile += (tl.full([num_rows, split.widths[i]], 0.0, tl.float32),)
    return tile


@triton.jit
def scale_tile(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in tile]

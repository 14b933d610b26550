"""Writes new tokens into a cache. A token whose position, page id or scale is invalid is not written."""

import triton
import triton.language as tl

from cann_bench.backends.triton.portable.configs import AppendConfig
from cann_bench.backends.triton.portable.operands import SEARCH_WIDTH
from cann_bench.backends.triton.portable.quantize import choose_scales, quantize_tile, saturate_tile
from cann_bench.backends.triton.sizes import AppendSizes
from cann_bench.backends.triton.steps import memory
from cann_bench.backends.triton.steps.keys import NO_INVALID_KEY, KeyBlock, gather_keys, get_key_ptrs
from cann_bench.backends.triton.steps.scheduler import WorkTile, for_each_work_tile, get_work_tile, has_batch_entry
from cann_bench.backends.triton.views import TensorView, Views


@triton.jit
def _write_rows(
    source: TensorView,
    cache: TensorView,
    head_scale: tl.tensor,
    stored_scales: TensorView,
    groups: tl.constexpr,
    split: tl.constexpr,
    tile: WorkTile,
    token: tl.tensor,
    slots: KeyBlock,
) -> None:
    """Write `source[token]` [block_m, head_dim] to `slots` of `cache`. With `groups`, also write `stored_scales`."""
    threshold: tl.constexpr = source.encoding.overflow_threshold
    source_ptrs = memory.get_row_ptr(source, tile.batch_idx, tile.tokens.start + token, tile.kv_head)
    if groups is None:
        rows = memory.load_tile(source, source_ptrs, slots.is_valid, split, source.ptr.dtype.element_ty)
        if cache.encoding.is_scaled:
            rows = saturate_tile(rows, cache, head_scale, threshold)
        memory.store_tile(cache, get_key_ptrs(cache, slots, tile.kv_head), slots.is_valid, split, rows)
    else:
        cache_ptrs = get_key_ptrs(cache, slots, tile.kv_head)
        scale_ptrs = get_key_ptrs(stored_scales, slots, tile.kv_head)
        for i in range(groups.count):
            group = tl.cast(i, tl.int64)
            group_ptrs = source_ptrs + group * groups.size * source.column_stride
            rows = memory.load_tile(source, group_ptrs, slots.is_valid, split, tl.float32)  # [block_m, group_size]
            scales = choose_scales(rows, cache.encoding, stored_scales.ptr.dtype.element_ty, threshold)
            tl.store(scale_ptrs + group * stored_scales.column_stride, scales, mask=slots.is_valid)
            code_ptrs = cache_ptrs + group * (groups.size // cache.encoding.packing) * cache.column_stride
            codes = quantize_tile(rows, scales, cache.encoding, threshold)
            memory.store_tile(cache, code_ptrs, slots.is_valid, split, codes)


@triton.jit
def _process_work_tile(tile_idx: tl.tensor, views: Views, sizes: AppendSizes, config: AppendConfig) -> None:
    lanes = tl.arange(0, SEARCH_WIDTH)
    tile = get_work_tile(tile_idx, views.cu_seqlens, sizes.seqlen_q, sizes, 1, config.block_m, False, lanes)
    token = tile.block_idx * config.block_m + tl.arange(0, config.block_m)
    start_ptr = memory.get_row_ptr(views.start_positions, tile.batch_idx, 0, 0)
    start = tl.load(start_ptr, mask=has_batch_entry(tile), other=-1).to(tl.int64)
    if views.k_scales is not None or views.v_scales is not None:
        start = tl.where(memory.has_invalid_scale(views, sizes, tile.kv_head), -1, start)
    is_valid = (token < tile.tokens.length) & (start >= 0) & (start < sizes.seqlen_k - token)
    position = tl.where(is_valid, start + token, 0).to(tl.int32)
    slots = gather_keys(position, is_valid, NO_INVALID_KEY, tile.batch_idx, views, sizes, config)
    scale = memory.load_head_scale(views.k_scales, sizes.k_scale, tile.kv_head)
    _write_rows(
        views.k, views.k_cache, scale, views.k_stored_scales, config.k_scale_groups, config.head_dim, tile, token, slots
    )
    if views.v is not None:
        scale = memory.load_head_scale(views.v_scales, sizes.v_scale, tile.kv_head)
        _write_rows(
            views.v,
            views.v_cache,
            scale,
            views.v_stored_scales,
            config.v_scale_groups,
            config.head_dim_v,
            tile,
            token,
            slots,
        )


@triton.jit
def append_tokens(views: Views, sizes: AppendSizes, config: tl.constexpr) -> None:
    for_each_work_tile(_process_work_tile, views, sizes, config)

"""Blocks of keys. Dense, varlen, paged and top-k keys differ only in how their addresses are found."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig, CacheConfig
from cann_bench.backends.triton.sizes import AttentionSizes, SequenceSizes
from cann_bench.backends.triton.steps.memory import get_row_ptr
from cann_bench.backends.triton.steps.ranges import LoopRange
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo
from cann_bench.backends.triton.views import TensorView, Views

NO_INVALID_KEY = tl.constexpr(2**31 - 1)


class KeyBlock(NamedTuple):
    """A block of keys, stored at tokens `base + offset` of `page`.

    If they are contiguous, only `offset` is a vector, and it is loop-invariant. The epilogue writes NaN to the rows
    whose windows end after `first_invalid_key`.
    """

    position: tl.tensor  # [block_n], within the sequence
    is_valid: tl.tensor  # [block_n]: the key may be read
    page: tl.tensor  # without a block table, the batch index
    base: tl.tensor
    offset: tl.tensor
    first_invalid_key: tl.tensor  # `position` for an invalid page id, -1 for an invalid index, else NO_INVALID_KEY


@triton.jit
def load_page(
    batch_idx: tl.tensor, position: tl.tensor, mask: tl.tensor, views: Views, sizes: SequenceSizes, config: CacheConfig
) -> tl.tuple:
    """Return the id of the page that holds `position`, and whether the cache has such a page."""
    table = get_row_ptr(views.block_table, batch_idx, 0, 0)
    ptr = table + tl.cast(position // config.page_size, tl.int64) * views.block_table.column_stride
    page = tl.load(ptr, mask=mask, other=0)
    return page, (page >= 0) & (page < sizes.num_pages)


@triton.jit
def get_contiguous_keys(
    start: tl.tensor,
    lanes: tl.tensor,
    key_range: LoopRange,
    seqlen: SeqlenInfo,
    views: Views,
    sizes: AttentionSizes,
    config: AttentionConfig,
) -> KeyBlock:
    """Return the keys `start + lanes`, valid where they are in `key_range`. `start` is a multiple of their count."""
    position, offset = start + lanes, lanes.to(tl.int64 if config.use_int64_offsets else tl.int32)
    is_valid = position < key_range.end
    if config.has_left_window:
        is_valid &= position >= key_range.begin
    if views.block_table is None:
        keys = KeyBlock(position, is_valid, seqlen.batch_idx, seqlen.k_start + start, offset, NO_INVALID_KEY)
    elif tl.constexpr(config.page_size) % lanes.shape[0] == 0:  # the interpreter has no `int % constexpr`
        page, exists = load_page(seqlen.batch_idx, start, start < key_range.end, views, sizes, config)
        first_invalid_key = tl.where(exists, NO_INVALID_KEY, start)
        keys = KeyBlock(position, is_valid & exists, page, start % config.page_size, offset, first_invalid_key)
    else:
        keys = gather_keys(position, is_valid, NO_INVALID_KEY, seqlen.batch_idx, views, sizes, config)
    return keys


@triton.jit
def gather_topk_keys(
    entry: tl.tensor,
    token: tl.tensor,
    key_range: LoopRange,
    seqlen: SeqlenInfo,
    views: Views,
    sizes: AttentionSizes,
    config: AttentionConfig,
) -> KeyBlock:
    """Return the keys at `indices[token, entry]`, of which those in `key_range` are valid."""
    row_ptr = get_row_ptr(views.indices, seqlen.batch_idx, seqlen.q_start + token, 0)
    index = tl.load(row_ptr + entry.to(tl.int64) * views.indices.column_stride, mask=entry < sizes.topk, other=0)
    first_invalid_key = tl.where((entry < sizes.topk) & ((index < -1) | (index >= seqlen.seqlen_k)), -1, NO_INVALID_KEY)
    is_valid = (entry < sizes.topk) & (index >= key_range.begin) & (index < key_range.end)
    position = tl.where(is_valid, index, 0).to(tl.int32)
    return gather_keys(position, is_valid, first_invalid_key, seqlen.batch_idx, views, sizes, config)


@triton.jit
def gather_keys(
    position: tl.tensor,
    is_valid: tl.tensor,
    first_invalid_key: tl.tensor,
    batch_idx: tl.tensor,
    views: Views,
    sizes: SequenceSizes,
    config: CacheConfig,
) -> KeyBlock:
    if views.block_table is None:
        keys = KeyBlock(position, is_valid, batch_idx, position, 0, first_invalid_key)
    else:
        page, exists = load_page(batch_idx, position, is_valid, views, sizes, config)
        first_invalid_key = tl.where(is_valid & ~exists, position, first_invalid_key)
        keys = KeyBlock(position, is_valid & exists, page, position % config.page_size, 0, first_invalid_key)
    return keys


@triton.jit
def get_key_ptrs(view: TensorView, keys: KeyBlock, kv_head: tl.tensor) -> tl.tensor:
    return get_row_ptr(view, keys.page, keys.base, kv_head) + keys.offset * view.token_stride

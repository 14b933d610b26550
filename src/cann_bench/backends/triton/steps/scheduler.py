"""The tile scheduler, which finds the part of a call that a program works on.

The rows of each (batch, KV head) are divided into blocks, and a block's keys into KV splits. A work tile is one split
of one block. In a varlen call the blocks of all sequences are numbered together, and the padding tokens after the last
entry of `cu_seqlens` form one more sequence, which attends to nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig, KernelConfig
from cann_bench.backends.triton.sizes import AttentionSizes, SequenceSizes, TiledSizes
from cann_bench.backends.triton.steps.memory import get_row_ptr
from cann_bench.backends.triton.steps.spec_functions import MAX_INDEX, MAX_OFFSET
from cann_bench.backends.triton.views import TensorView, Views


class TokenRange(NamedTuple):
    """A sequence's queries, or its keys. These tokens are in bounds, whatever lengths the caller passed."""

    start: tl.tensor
    length: tl.tensor
    is_invalid: tl.tensor  # the caller's lengths are impossible


class WorkTile(NamedTuple):
    batch_idx: tl.tensor
    kv_head: tl.tensor
    block_idx: tl.tensor  # within the sequence; in a varlen call it may be one past the last
    split_idx: tl.tensor
    tokens: TokenRange  # the whole sequence's queries; in dK/dV, its keys
    is_padding: tl.tensor  # the tokens lie after the last entry of `cu_seqlens`


class SeqlenInfo(NamedTuple):
    batch_idx: tl.tensor
    q_start: tl.tensor
    seqlen_q: tl.tensor
    k_start: tl.tensor
    seqlen_k: tl.tensor
    q_offset: tl.tensor  # the first query's position among the keys
    is_invalid: tl.tensor
    is_padding: tl.tensor


@triton.jit
def for_each_work_tile(process: tl.constexpr, views: Views, sizes: TiledSizes, config: KernelConfig) -> None:
    if config.is_persistent:
        for tile_idx in range(tl.program_id(0), sizes.num_work_tiles, tl.num_programs(0)):
            process(tl.cast(tile_idx, tl.int32), views, sizes, config)
    else:
        process(tl.program_id(0), views, sizes, config)


@triton.jit
def make_dense_range(num_tokens: tl.tensor) -> TokenRange:
    return TokenRange(0, num_tokens, tl.cast(False, tl.int1))


@triton.jit
def get_work_tile(
    tile_idx: tl.tensor,
    cu_seqlens: TensorView,
    num_tokens: tl.tensor,
    sizes: TiledSizes,
    rows_per_token: tl.constexpr,
    block_size: tl.constexpr,
    is_reversed: tl.constexpr,
    search_lanes: tl.tensor,
) -> WorkTile:
    """Return work tile `tile_idx`. `is_reversed` starts the last blocks first, which under a causal mask are longest.

    Consecutive tiles cycle through `l2_swizzle_size` (batch, KV head) pairs, whose keys fit L2 together.
    """
    split_idx, tile_idx = tile_idx % sizes.num_splits, tile_idx // sizes.num_splits
    first_batch_head = tile_idx // (sizes.l2_swizzle_size * sizes.num_blocks) * sizes.l2_swizzle_size
    local_idx = tile_idx - first_batch_head * sizes.num_blocks
    swizzle_size = tl.minimum(sizes.l2_swizzle_size, sizes.num_batch_heads - first_batch_head)
    batch_head_idx, block_idx = first_batch_head + local_idx % swizzle_size, local_idx // swizzle_size
    if is_reversed:
        block_idx = sizes.num_blocks - 1 - block_idx
    if cu_seqlens is None:
        batch_idx, kv_head = batch_head_idx // sizes.num_kv_heads, batch_head_idx % sizes.num_kv_heads
        tile = WorkTile(batch_idx, kv_head, block_idx, split_idx, make_dense_range(num_tokens), tl.cast(False, tl.int1))
    else:
        batch_idx, block_idx, tokens = _find_varlen_block(
            block_idx, cu_seqlens, num_tokens, sizes, rows_per_token, block_size, search_lanes
        )
        is_padding = (batch_idx == sizes.batch_size) & ~tokens.is_invalid
        tile = WorkTile(batch_idx, batch_head_idx, block_idx, split_idx, tokens, is_padding)
    return tile


@triton.jit
def _find_varlen_block(
    block_idx: tl.tensor,
    cu_seqlens: TensorView,
    num_tokens: tl.tensor,
    sizes: SequenceSizes,
    rows_per_token: tl.constexpr,
    block_size: tl.constexpr,
    lanes: tl.tensor,
) -> tl.tuple:
    """Return the sequence that has block `block_idx`, the block's index in it, and its tokens.

    Sequence b's blocks are numbered from `start * rows_per_token // block_size + b`, which leaves room for a partial
    last one. If `cu_seqlens` does not rise from 0 to at most `num_tokens`, all tokens form one invalid sequence.
    """
    num_started, num_decreasing = lanes * 0, lanes * 0
    for first in range(0, sizes.batch_size + 1, lanes.shape[0]):
        b = first + lanes
        start = _load_cu_seqlen(cu_seqlens, b, num_tokens, sizes)
        end = _load_cu_seqlen(cu_seqlens, b + 1, num_tokens, sizes)
        has_started = (b <= sizes.batch_size) & (start.to(tl.int32) * rows_per_token // block_size + b <= block_idx)
        num_started += has_started.to(tl.int32)
        num_decreasing |= (end < start).to(tl.int32)
    is_invalid = (tl.max(num_decreasing) > 0) | _has_invalid_ends(cu_seqlens, num_tokens, sizes)
    batch_idx = tl.where(is_invalid, 0, tl.sum(num_started) - 1)
    local = _load_varlen_range(cu_seqlens, batch_idx, num_tokens, is_invalid, sizes)
    tokens = TokenRange(local.start, tl.where(is_invalid, num_tokens, local.length), is_invalid)
    return batch_idx, block_idx - (local.start * rows_per_token // block_size + batch_idx), tokens


@triton.jit
def _load_cu_seqlen(cu_seqlens: TensorView, index: tl.tensor, num_tokens: tl.tensor, sizes: SequenceSizes) -> tl.tensor:
    """Return `cu_seqlens[index]`, or past its last entry `num_tokens`, where the padding ends."""
    in_bounds = index <= sizes.batch_size
    return tl.where(in_bounds, tl.load(get_row_ptr(cu_seqlens, index, 0, 0), mask=in_bounds, other=0), num_tokens)


@triton.jit
def load_padding_start(cu_seqlens: TensorView, sizes: SequenceSizes) -> tl.tensor:
    return tl.load(get_row_ptr(cu_seqlens, sizes.batch_size, 0, 0))


@triton.jit
def _has_invalid_ends(cu_seqlens: TensorView, num_tokens: tl.tensor, sizes: SequenceSizes) -> tl.tensor:
    return (tl.load(cu_seqlens.ptr) != 0) | (load_padding_start(cu_seqlens, sizes) > num_tokens)


@triton.jit
def _load_varlen_range(
    cu_seqlens: TensorView, batch_idx: tl.tensor, num_tokens: tl.tensor, is_invalid: tl.tensor, sizes: SequenceSizes
) -> TokenRange:
    start = _load_cu_seqlen(cu_seqlens, batch_idx, num_tokens, sizes)
    end = _load_cu_seqlen(cu_seqlens, batch_idx + 1, num_tokens, sizes)
    is_invalid |= (start < 0) | (end < start) | (end > num_tokens)
    safe_start = tl.where(is_invalid, 0, start).to(tl.int32)
    return TokenRange(safe_start, tl.where(is_invalid, 0, end - start).to(tl.int32), is_invalid)


@triton.jit
def has_batch_entry(tile: WorkTile) -> tl.tensor:
    """Return whether tensors with an entry for each sequence may be read at `tile.batch_idx`."""
    return ~(tile.tokens.is_invalid | tile.is_padding)


@triton.jit
def load_inner_range(
    tile: WorkTile, cu_seqlens: TensorView, seqlens: TensorView, num_tokens: tl.tensor, sizes: SequenceSizes
) -> TokenRange:
    """Return the tokens that the main loop of `tile` iterates over. An invalid or padding sequence has none."""
    if cu_seqlens is not None:
        is_invalid = tile.tokens.is_invalid | _has_invalid_ends(cu_seqlens, num_tokens, sizes)
        local = _load_varlen_range(cu_seqlens, tile.batch_idx, num_tokens, is_invalid, sizes)
        length = tl.where(tile.is_padding, 0, local.length)
        tokens = TokenRange(local.start, length, local.is_invalid & ~tile.is_padding)
    elif seqlens is not None:
        length = tl.load(get_row_ptr(seqlens, tile.batch_idx, 0, 0), mask=has_batch_entry(tile), other=0)
        is_invalid = (length < 0) | (length > num_tokens)
        tokens = TokenRange(0, tl.where(is_invalid, 0, length).to(tl.int32), is_invalid)
    else:
        tokens = make_dense_range(num_tokens)
    return tokens


@triton.jit
def make_seqlen_info(
    tile: WorkTile, queries: TokenRange, keys: TokenRange, views: Views, sizes: AttentionSizes, config: AttentionConfig
) -> SeqlenInfo:
    is_invalid = queries.is_invalid | keys.is_invalid
    if views.q_offsets is not None:
        ptr = get_row_ptr(views.q_offsets, tile.batch_idx, 0, 0)
        unclamped = tl.load(ptr, mask=has_batch_entry(tile), other=0).to(tl.int64)
        q_offset = tl.minimum(tl.maximum(unclamped, -MAX_OFFSET), MAX_OFFSET)
        if config.score_mod_ir.is_user_defined:  # its positions have 32 bits
            is_invalid |= tl.abs(q_offset) > MAX_INDEX
    elif config.has_q_offset:
        q_offset = tl.cast(sizes.q_offset, tl.int64)
    else:
        q_offset = (keys.length - queries.length).to(tl.int64)
    return SeqlenInfo(
        tile.batch_idx, queries.start, queries.length, keys.start, keys.length, q_offset, is_invalid, tile.is_padding
    )


@triton.jit
def get_m_tile(
    tile_idx: tl.tensor, search_lanes: tl.tensor, views: Views, sizes: TiledSizes, config: AttentionConfig
) -> tl.tuple:
    """Return the `WorkTile` and `SeqlenInfo` of a kernel that loops over keys."""
    tile = get_work_tile(
        tile_idx, views.cu_seqlens_q, sizes.seqlen_q, sizes, config.rows_per_token, config.block_m, True, search_lanes
    )
    keys = load_inner_range(tile, views.cu_seqlens_k, views.cache_seqlens, sizes.seqlen_k, sizes)
    return tile, make_seqlen_info(tile, tile.tokens, keys, views, sizes, config)


@triton.jit
def get_n_tile(
    tile_idx: tl.tensor, search_lanes: tl.tensor, views: Views, sizes: TiledSizes, config: AttentionConfig
) -> tl.tuple:
    """Return the `WorkTile` and `SeqlenInfo` of a kernel that loops over queries."""
    tile = get_work_tile(tile_idx, views.cu_seqlens_k, sizes.seqlen_k, sizes, 1, config.block_n, False, search_lanes)
    queries = load_inner_range(tile, views.cu_seqlens_q, None, sizes.seqlen_q, sizes)
    return tile, make_seqlen_info(tile, queries, tile.tokens, views, sizes, config)

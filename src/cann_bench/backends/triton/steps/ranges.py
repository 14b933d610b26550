"""The bounds of a work tile's main loop under a causal mask or a sliding window."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.sizes import AttentionSizes, TiledSizes
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile
from cann_bench.backends.triton.steps.spec_functions import get_key_begin, get_key_end
from cann_bench.backends.triton.views import Views
from cann_bench.spec.window import Window


class LoopRange(NamedTuple):
    """Some row of a block attends to each key in `[begin, end)`, and every row to `[unmasked_begin, unmasked_end)`.

    In dK/dV, rows and keys swap roles.
    """

    begin: tl.tensor
    end: tl.tensor
    unmasked_begin: tl.tensor
    unmasked_end: tl.tensor


@triton.jit
def _apply_window(first: tl.tensor, last: tl.tensor, window: Window, length: tl.tensor) -> LoopRange:
    begin = get_key_begin(first, window.left, length).to(tl.int32)
    end = tl.where(last < first, begin, get_key_end(last, window.right, length).to(tl.int32))
    unmasked_begin = get_key_begin(last, window.left, length).to(tl.int32)
    return LoopRange(begin, end, unmasked_begin, get_key_end(first, window.right, length).to(tl.int32))


@triton.jit
def get_key_range(
    first_token: tl.tensor, last_token: tl.tensor, seqlen: SeqlenInfo, sizes: AttentionSizes
) -> LoopRange:
    return _apply_window(seqlen.q_offset + first_token, seqlen.q_offset + last_token, sizes.window, seqlen.seqlen_k)


@triton.jit
def get_query_range(
    first_position: tl.tensor, last_position: tl.tensor, seqlen: SeqlenInfo, sizes: AttentionSizes
) -> LoopRange:
    """Return the queries that attend to these keys, which are the keys' own window with its sides swapped."""
    mirrored = Window(sizes.window.right, sizes.window.left)
    return _apply_window(first_position - seqlen.q_offset, last_position - seqlen.q_offset, mirrored, seqlen.seqlen_q)


@triton.jit
def block_needs_mask(loop_range: LoopRange, start: tl.tensor, block_size: tl.constexpr) -> tl.tensor:
    return (start < loop_range.unmasked_begin) | (start + block_size > loop_range.unmasked_end)


@triton.jit
def get_n_block_min_max(
    tile: WorkTile, key_range: LoopRange, is_empty: tl.tensor, views: Views, sizes: TiledSizes, config: AttentionConfig
) -> tl.tuple:
    """Return `[n_block_min, n_block_max)` of the tile's KV split. With `indices`, these are blocks of its entries.

    The splits are computed in the kernel because `cache_seqlens` is in device memory.
    """
    if views.indices is None:
        begin, end = key_range.begin, key_range.end
    else:
        begin, end = 0, tl.where(is_empty | tile.is_padding, 0, sizes.topk)
    first = begin // config.block_n
    last = tl.where(end > begin, (end + config.block_n - 1) // config.block_n, first)
    blocks_per_split = (last - first + sizes.num_splits - 1) // sizes.num_splits
    return first + tile.split_idx * blocks_per_split, tl.minimum(first + (tile.split_idx + 1) * blocks_per_split, last)

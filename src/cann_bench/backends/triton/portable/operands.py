"""Finds a work tile's rows, and loads tiles of Q, K and V into registers."""

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.sizes import TiledSizes
from cann_bench.backends.triton.steps.keys import KeyBlock, get_key_ptrs
from cann_bench.backends.triton.steps.memory import load_tile
from cann_bench.backends.triton.steps.rows import RowBlock, get_packed_rows, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, get_m_tile
from cann_bench.backends.triton.views import TensorView, Views

SEARCH_WIDTH = tl.constexpr(256)  # entries of `cu_seqlens` in one load


@triton.jit
def get_tile_rows(tile_idx: tl.tensor, views: Views, sizes: TiledSizes, config: AttentionConfig) -> tl.tuple:
    """Return the `WorkTile`, `SeqlenInfo` and `RowBlock` of a kernel that loops over keys."""
    tile, seqlen = get_m_tile(tile_idx, tl.arange(0, SEARCH_WIDTH), views, sizes, config)
    return tile, seqlen, get_packed_rows(tile, tile.block_idx * config.block_m, tl.arange(0, config.block_m), config)


@triton.jit
def load_rows(view: TensorView, split: tl.constexpr, seqlen: SeqlenInfo, rows: RowBlock, views: Views) -> tl.tuple:
    return load_tile(view, get_query_ptrs(view, seqlen, rows), rows.is_valid, split, views.q.ptr.dtype.element_ty)


@triton.jit
def load_q(seqlen: SeqlenInfo, rows: RowBlock, views: Views, config: AttentionConfig) -> tl.tuple:
    """Return the chunks of q, then those of q_rope."""
    q = load_rows(views.q, config.head_dim, seqlen, rows, views)
    if config.rope_dim is not None:
        q += load_rows(views.q_rope, config.rope_dim, seqlen, rows, views)
    return q


@triton.jit
def _load_keys(
    view: TensorView, split: tl.constexpr, keys: KeyBlock, kv_head: tl.tensor, dtype: tl.constexpr
) -> tl.tuple:
    return load_tile(view, get_key_ptrs(view, keys, kv_head), keys.is_valid, split, dtype)


@triton.jit
def load_k(keys: KeyBlock, kv_head: tl.tensor, views: Views, config: AttentionConfig) -> tl.tuple:
    """Return the chunks of k, then those of k_rope."""
    k = _load_keys(views.k, config.head_dim, keys, kv_head, views.q.ptr.dtype.element_ty)
    if config.rope_dim is not None:
        k += _load_keys(views.k_rope, config.rope_dim, keys, kv_head, views.q.ptr.dtype.element_ty)
    return k


@triton.jit
def load_v(k: tl.tuple, keys: KeyBlock, kv_head: tl.tensor, views: Views, config: AttentionConfig) -> tl.tuple:
    """Return v in the dtype that P is rounded to. P times stored scales would exceed the range of float16."""
    dtype: tl.constexpr = tl.bfloat16 if config.v_scale_groups is not None and k[0].dtype == tl.float16 else k[0].dtype
    if config.v_is_k:
        v = [chunk.to(dtype) for chunk in k[: len(config.head_dim_v.widths)]]
    else:
        v = _load_keys(views.v, config.head_dim_v, keys, kv_head, dtype)
    return v

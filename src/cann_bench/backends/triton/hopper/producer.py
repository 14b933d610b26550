"""The producer's copies from global to shared memory.

They use cp.async, not TMA. That costs issue slots, but serves any page size, packed GQA and top-k keys, fills
invalid rows with zeros, and leaves the host no tensor maps to encode at each call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.hopper.configs import HopperSizes
from cann_bench.backends.triton.hopper.layouts import COPY_LAYOUT, COPY_ROWS, WGMMA_M, make_column_lanes, make_row_lanes
from cann_bench.backends.triton.hopper.pipeline import (
    Pipeline,
    get_buffer,
    get_full_barrier,
    producer_acquire,
    send_vectors,
)
from cann_bench.backends.triton.hopper.scheduler import KeyLoopTile, get_consumer_rows
from cann_bench.backends.triton.steps.keys import (
    NO_INVALID_KEY,
    KeyBlock,
    gather_topk_keys,
    get_contiguous_keys,
    get_key_ptrs,
)
from cann_bench.backends.triton.steps.memory import get_chunk_ptrs, get_row_ptr
from cann_bench.backends.triton.steps.rows import RowBlock, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo
from cann_bench.backends.triton.views import TensorView, Views

_BURST_WIDTH = gl.constexpr(64)
MASKED_KEY, INVALID_KEY = gl.constexpr(-1), gl.constexpr(-2)
"""The positions that stand for an unused entry of `indices`, and for one that is out of range or has no page."""

_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed after Triton 3.6


@gluon.jit
def _copy_chunks(
    operand: gl.tuple,
    index: gl.tensor,
    view: TensorView,
    row_ptrs: gl.tensor,
    is_valid: gl.tensor,
    split: gl.constexpr,
    first_chunk: gl.constexpr = 0,
    row_offsets: gl.tensor = None,
) -> None:
    """Fill item `index` of each pipeline of `operand` with a chunk of `split`, from `first_chunk` on."""
    for i in gl.static_range(len(operand)):
        for column in gl.static_range(0, gl.constexpr(operand[i].buffers.shape[2]), _BURST_WIDTH):
            lanes = column + make_column_lanes(min(operand[i].buffers.shape[2], _BURST_WIDTH), COPY_LAYOUT)
            ptrs, mask = get_chunk_ptrs(view, row_ptrs, is_valid, split, first_chunk + i, lanes)
            if row_offsets is not None:
                ptrs += row_offsets[:, None]
            # Only the first burst can block here. The later waits keep ptxas from merging the bursts into one long
            # run of copies, behind which the consumers' barrier instructions would queue.
            producer_acquire(operand[i], index)
            _async_load(get_buffer(operand[i], index).slice(column, lanes.shape[0], 1), ptrs, mask)
        async_copy.mbarrier_arrive(get_full_barrier(operand[i], index), increment_count=False)


@gluon.jit
def copy_rows(
    operand: gl.tuple, index: gl.tensor, view: TensorView, split: gl.constexpr, seqlen: SeqlenInfo, rows: RowBlock
) -> None:
    _copy_chunks(operand, index, view, get_query_ptrs(view, seqlen, rows), rows.is_valid, split)


@gluon.jit
def copy_keys(
    operand: gl.tuple,
    index: gl.tensor,
    view: TensorView,
    split: gl.constexpr,
    keys: KeyBlock,
    kv_head: gl.tensor,
    first_chunk: gl.constexpr = 0,
) -> None:
    if len(operand) == 0:
        pass
    elif len(keys.offset.shape) == 0:
        _copy_chunks(operand, index, view, get_key_ptrs(view, keys, kv_head), keys.is_valid, split, first_chunk)
    else:
        # A thread's contiguous keys are a constant distance apart. Adding that last makes it an immediate offset.
        first_rows = get_row_ptr(view, keys.page, keys.base, kv_head) + keys.offset % COPY_ROWS * view.token_stride
        row_offsets = keys.offset // COPY_ROWS * COPY_ROWS * view.token_stride
        _copy_chunks(operand, index, view, first_rows, keys.is_valid, split, first_chunk, row_offsets)


@gluon.jit
def copy_q(
    q: gl.tuple, index: gl.tensor, seqlen: SeqlenInfo, rows: RowBlock, views: Views, config: AttentionConfig
) -> None:
    copy_rows(q[: len(config.head_dim.widths)], index, views.q, config.head_dim, seqlen, rows)
    if config.rope_dim is not None:
        copy_rows(q[len(config.head_dim.widths) :], index, views.q_rope, config.rope_dim, seqlen, rows)


@gluon.jit
def copy_k(
    k: gl.tuple, index: gl.tensor, keys: KeyBlock, kv_head: gl.tensor, views: Views, config: AttentionConfig
) -> None:
    copy_keys(k[: len(config.head_dim.widths)], index, views.k, config.head_dim, keys, kv_head)
    if config.rope_dim is not None:
        copy_keys(k[len(config.head_dim.widths) :], index, views.k_rope, config.rope_dim, keys, kv_head)


@gluon.jit
def copy_tile_q(q: gl.tuple, tile_count: gl.tensor, work: KeyLoopTile, views: Views, config: AttentionConfig) -> None:
    """Copy the tile's queries. Each group of 64 rows is one item of `q`."""
    num_row_groups: gl.constexpr = config.block_m // WGMMA_M
    for row_group in gl.static_range(num_row_groups):
        rows = get_consumer_rows(work, row_group, COPY_LAYOUT, config)
        copy_q(q, tile_count * num_row_groups + row_group, work.seqlen, rows, views, config)


@gluon.jit
def get_tile_keys(
    i: gl.tensor, work: KeyLoopTile, views: Views, sizes: HopperSizes, config: AttentionConfig
) -> KeyBlock:
    """Return the keys of the tile's iteration `i`."""
    start, lanes = (work.n_block_min + i) * config.block_n, make_row_lanes(config.block_n, COPY_LAYOUT)
    if views.indices is None:
        keys = get_contiguous_keys(start, lanes, work.key_range, work.seqlen, views, sizes, config)
    else:
        token = work.tile.block_idx * config.block_m // config.rows_per_token
        keys = gather_topk_keys(start + lanes, token, work.key_range, work.seqlen, views, sizes, config)
    return keys


@gluon.jit
def send_positions(positions: Pipeline, index: gl.tensor, keys: KeyBlock) -> None:
    """Send the consumers the positions of top-k keys, so that they need not read `indices` again."""
    if positions is not None:
        code = gl.where(keys.first_invalid_key == NO_INVALID_KEY, MASKED_KEY, INVALID_KEY)
        send_vectors(positions, index, (gl.where(keys.is_valid, keys.position, code),))

"""A consumer's steps between the two matmuls of the forward pass, and its epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.hopper.configs import HopperForwardConfig, HopperSizes
from cann_bench.backends.triton.hopper.layouts import (
    WGMMA_M,
    convert_rows,
    get_acc_layout,
    make_column_lanes,
    make_search_lanes,
)
from cann_bench.backends.triton.hopper.memory import EPILOGUE_LAYOUT, store_accumulator, to_epilogue_layout
from cann_bench.backends.triton.hopper.pipeline import Pipeline, receive_vectors
from cann_bench.backends.triton.hopper.producer import MASKED_KEY
from cann_bench.backends.triton.hopper.scheduler import KeyLoopTile, get_consumer_rows
from cann_bench.backends.triton.hopper.wgmma import split_into_terms
from cann_bench.backends.triton.steps.epilogue import run_epilogue
from cann_bench.backends.triton.steps.keys import NO_INVALID_KEY, load_page
from cann_bench.backends.triton.steps.masking import MASK_VALUE, apply_mask, compute_scores
from cann_bench.backends.triton.steps.memory import scale_tile
from cann_bench.backends.triton.steps.ranges import block_needs_mask, get_key_range
from cann_bench.backends.triton.steps.score_mod import ScoreCoords
from cann_bench.backends.triton.steps.softmax import (
    ROW_MAX_INIT,
    SoftmaxState,
    add_to_row_sums,
    compute_p,
    compute_row_scale,
    update_row_max,
)
from cann_bench.backends.triton.views import Views


class RowState(NamedTuple):
    """The online softmax without its accumulator, which a wgmma is updating meanwhile."""

    row_sums: gl.tuple  # each [64, 1]
    row_max: gl.tensor  # [64]
    row_scale: gl.tensor  # [64]: the factor for the accumulator, before the latest P is added


@gluon.jit
def init_row_state(config: HopperForwardConfig) -> RowState:
    layout: gl.constexpr = get_acc_layout(config.block_n)
    row_sums: gl.tuple = ()
    for _ in gl.static_range(config.num_row_sums):
        row_sums += (gl.full([WGMMA_M, 1], 0.0, gl.float32, layout),)
    row_max = gl.full([WGMMA_M], ROW_MAX_INIT, gl.float32, gl.SliceLayout(1, layout))
    return RowState(row_sums, row_max, gl.zeros_like(row_max))


@gluon.jit
def compute_masked_scores(
    qk: gl.tensor,
    i: gl.tensor,
    work: KeyLoopTile,
    row_group: gl.constexpr,
    views: Views,
    sizes: HopperSizes,
    config: AttentionConfig,
) -> gl.tuple:
    """Return the scores of the contiguous keys of iteration `i`, and the derivative of `score_mod`."""
    start = (work.n_block_min + i) * config.block_n
    rows = get_consumer_rows(work, row_group, get_acc_layout(config.block_n), config)
    coords = ScoreCoords(work.seqlen, rows, start + make_column_lanes(config.block_n, get_acc_layout(config.block_n)))
    scores, score_mod_grad = compute_scores(qk, coords, views, sizes, config)
    key_range = get_key_range(rows.first_token, rows.last_token, work.seqlen, sizes)
    needs_mask = block_needs_mask(key_range, start, config.block_n)
    return apply_mask(scores, needs_mask, coords, views, sizes, config), score_mod_grad


@gluon.jit
def receive_positions(positions: Pipeline, index: gl.tensor, config: HopperForwardConfig) -> gl.tensor:
    """Return the positions [block_n] of top-k keys, or 0 if the keys are contiguous."""
    layout: gl.constexpr = gl.SliceLayout(0, get_acc_layout(config.block_n))
    return 0 if positions is None else receive_vectors(positions, index, layout)[0]


@gluon.jit
def compute_forward_scores(
    qk: gl.tensor,
    i: gl.tensor,
    position: gl.tensor,
    work: KeyLoopTile,
    row_group: gl.constexpr,
    views: Views,
    sizes: HopperSizes,
    config: HopperForwardConfig,
) -> gl.tensor:
    """Return the masked scores [64, block_n] of iteration `i`. `position` comes from `receive_positions`."""
    if views.indices is None:
        scores, _ = compute_masked_scores(qk, i, work, row_group, views, sizes, config)
    else:
        rows = get_consumer_rows(work, row_group, get_acc_layout(config.block_n), config)
        scores, _ = compute_scores(qk, ScoreCoords(work.seqlen, rows, position), views, sizes, config)
        fill_value = gl.where(position == MASKED_KEY, MASK_VALUE, float("nan"))
        scores = gl.where((position >= 0)[None, :], scores, fill_value[None, :])
    return scores


@gluon.jit
def exponentiate_scores(
    state: RowState,
    scores: gl.tensor,
    row_max: gl.tensor,
    views: Views,
    sizes: HopperSizes,
    config: HopperForwardConfig,
) -> gl.tuple:
    """Return `state` after `scores`, and their P. `row_max` already includes them."""
    row_scale = compute_row_scale(state.row_max, row_max, sizes, config)
    p = compute_p(scores, row_max, config.max_offset, sizes, config)
    row_sums = add_to_row_sums(scale_tile(state.row_sums, row_scale[:, None]), p, views.q.ptr.dtype.element_ty)
    return RowState(row_sums, row_max, row_scale), p


@gluon.jit
def update_softmax(
    state: RowState, scores: gl.tensor, views: Views, sizes: HopperSizes, config: HopperForwardConfig
) -> gl.tuple:
    """Return `state` after `scores`, and the terms of their P."""
    state, p = exponentiate_scores(state, scores, update_row_max(state.row_max, scores), views, sizes, config)
    return state, split_into_terms(p, views.q.ptr.dtype.element_ty, config.num_p_terms)


@gluon.jit
def find_first_invalid_key(
    work: KeyLoopTile, views: Views, sizes: HopperSizes, config: HopperForwardConfig
) -> gl.tensor:
    """Return the tile's first contiguous key without a page, or `NO_INVALID_KEY`. Such keys load as zeros."""
    lanes = make_search_lanes()
    first_invalid_key = NO_INVALID_KEY + lanes * 0
    if views.block_table is not None and views.indices is None:
        begin = gl.maximum(work.n_block_min * config.block_n, work.key_range.begin)
        end = gl.minimum((work.n_block_min + work.num_n_blocks) * config.block_n, work.key_range.end)
        end_page = gl.where(begin < end, gl.cdiv(end, config.page_size), 0)
        for first_page in range(begin // config.page_size, end_page, lanes.shape[0]):
            in_range = first_page + lanes < end_page
            position = gl.where(in_range, first_page + lanes, 0) * config.page_size
            _, exists = load_page(work.seqlen.batch_idx, position, in_range, views, sizes, config)
            first_invalid_key = gl.minimum(first_invalid_key, gl.where(in_range & ~exists, position, NO_INVALID_KEY))
    return gl.min(first_invalid_key, 0)


@gluon.jit
def store_tile_output(
    state: RowState,
    acc_o: gl.tuple,
    columns: gl.constexpr,
    first_invalid_key: gl.tensor,
    work: KeyLoopTile,
    row_group: gl.constexpr,
    views: Views,
    sizes: HopperSizes,
    config: HopperForwardConfig,
) -> None:
    rows = get_consumer_rows(work, row_group, EPILOGUE_LAYOUT, config)
    final = SoftmaxState(
        convert_rows(state.row_max, EPILOGUE_LAYOUT), to_epilogue_layout(state.row_sums), to_epilogue_layout(acc_o)
    )
    run_epilogue(
        final, first_invalid_key, work.tile, work.seqlen, rows, store_accumulator, columns, views, sizes, config
    )

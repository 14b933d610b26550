"""The kernel for dK and dV. Each consumer has 64 keys, and its scores are transposed: [keys, rows]."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait
from triton.language import range as loop_range

from cann_bench.backends.triton.hopper.configs import HopperBackwardConfig, HopperSizes
from cann_bench.backends.triton.hopper.layouts import (
    COPY_LAYOUT,
    WGMMA_M,
    get_acc_layout,
    make_column_lanes,
    make_row_lanes,
    make_search_lanes,
)
from cann_bench.backends.triton.hopper.memory import EPILOGUE_LAYOUT, store_accumulator, to_epilogue_layout
from cann_bench.backends.triton.hopper.pipeline import (
    Pipeline,
    allocate_operand,
    allocate_qk_operand,
    allocate_vectors,
    consumer_release,
    consumer_wait,
    load_vectors,
    release_operand,
    send_vectors,
    wait_operand,
)
from cann_bench.backends.triton.hopper.producer import copy_k, copy_keys, copy_q, copy_rows
from cann_bench.backends.triton.hopper.scheduler import count_program_tiles, get_tile_index
from cann_bench.backends.triton.hopper.warp_groups import specialize_warps
from cann_bench.backends.triton.hopper.wgmma import (
    get_buffers,
    issue_accumulation,
    issue_matmul_nt,
    make_accumulator,
    wait_accumulation,
)
from cann_bench.backends.triton.steps.gradients import (
    RowStatistics,
    finalize_gradient,
    load_row_statistics,
    load_statistic,
    recompute_p,
)
from cann_bench.backends.triton.steps.keys import KeyBlock, get_contiguous_keys, get_key_ptrs
from cann_bench.backends.triton.steps.masking import apply_mask, compute_scores
from cann_bench.backends.triton.steps.ranges import LoopRange, block_needs_mask, get_query_range
from cann_bench.backends.triton.steps.rows import RowBlock
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile, get_n_tile
from cann_bench.backends.triton.steps.score_mod import ScoreCoords
from cann_bench.backends.triton.views import Views


class DkvStorage(NamedTuple):
    q: gl.tuple
    do: gl.tuple
    k: gl.tuple
    v: gl.tuple
    statistics: Pipeline  # the `RowStatistics` of each block of rows


class QueryLoopTile(NamedTuple):
    """A work tile of dK/dV, which takes `blocks_per_head` iterations for each query head."""

    tile: WorkTile
    seqlen: SeqlenInfo
    query_range: LoopRange
    blocks_per_head: gl.tensor


@gluon.jit
def _get_query_loop_tile(
    tile_count: gl.tensor, views: Views, sizes: HopperSizes, config: HopperBackwardConfig
) -> QueryLoopTile:
    tile, seqlen = get_n_tile(get_tile_index(tile_count, sizes), make_search_lanes(), views, sizes, config)
    start = tile.block_idx * config.block_n
    query_range = get_query_range(start, gl.minimum(start + config.block_n, seqlen.seqlen_k) - 1, seqlen, sizes)
    return QueryLoopTile(tile, seqlen, query_range, gl.cdiv(query_range.end - query_range.begin, config.block_m))


@gluon.jit
def _get_consumer_keys(
    work: QueryLoopTile,
    consumer: gl.constexpr,
    layout: gl.constexpr,
    views: Views,
    sizes: HopperSizes,
    config: HopperBackwardConfig,
) -> KeyBlock:
    start = work.tile.block_idx * config.block_n + consumer * WGMMA_M
    all_keys = LoopRange(0, work.seqlen.seqlen_k, 0, 0)
    return get_contiguous_keys(start, make_row_lanes(WGMMA_M, layout), all_keys, work.seqlen, views, sizes, config)


@gluon.jit
def _get_loop_rows(
    local_head: gl.tensor, m_block: gl.tensor, lanes: gl.tensor, work: QueryLoopTile, config: HopperBackwardConfig
) -> RowBlock:
    first_token = work.query_range.begin + m_block * config.block_m
    token, head = first_token + lanes, work.tile.kv_head * config.q_heads_per_kv_head + local_head
    return RowBlock(token, head, token < work.query_range.end, first_token, first_token + config.block_m - 1)


@gluon.jit
def _load_loop_statistics(
    local_head: gl.tensor, m_block: gl.tensor, work: QueryLoopTile, views: Views, config: HopperBackwardConfig
) -> RowStatistics:
    lanes = gl.arange(0, config.block_m, gl.BlockedLayout([1], [32], [4], [0]))
    rows = _get_loop_rows(local_head, m_block, lanes, work, config)
    return load_row_statistics(load_statistic(views.delta, work.seqlen, rows), work.seqlen, rows, views)


@gluon.jit
def _run_producer(smem: DkvStorage, views: Views, sizes: HopperSizes, config: HopperBackwardConfig) -> None:
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = _get_query_loop_tile(tile_count, views, sizes, config)
        for consumer in gl.static_range(config.num_consumers):
            keys = _get_consumer_keys(work, consumer, COPY_LAYOUT, views, sizes, config)
            k_index = tile_count * config.num_consumers + consumer
            copy_k(smem.k, k_index, keys, work.tile.kv_head, views, config)
            copy_keys(smem.v, k_index, views.v, config.head_dim_v, keys, work.tile.kv_head)
        for local_head in loop_range(config.q_heads_per_kv_head, disable_licm=True):
            for m_block in loop_range(work.blocks_per_head, disable_licm=True):
                statistics = _load_loop_statistics(local_head, m_block, work, views, config)
                rows = _get_loop_rows(local_head, m_block, make_row_lanes(config.block_m, COPY_LAYOUT), work, config)
                copy_q(smem.q, index, work.seqlen, rows, views, config)
                copy_rows(smem.do, index, views.grad_out, config.head_dim_v, work.seqlen, rows)
                send_vectors(smem.statistics, index, statistics)
                index += 1


@gluon.jit
def _run_consumer(
    consumer: gl.constexpr, smem: DkvStorage, views: Views, sizes: HopperSizes, config: HopperBackwardConfig
) -> None:
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    layout: gl.constexpr = get_acc_layout(config.block_m)
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = _get_query_loop_tile(tile_count, views, sizes, config)
        position = _get_consumer_keys(work, consumer, layout, views, sizes, config).position
        k_index = tile_count * config.num_consumers + consumer
        wait_operand(smem.k, k_index)
        wait_operand(smem.v, k_index)
        dk, dv = make_accumulator(smem.q), make_accumulator(smem.do)  # [64, head_dim], [64, head_dim_v]
        for local_head in loop_range(config.q_heads_per_kv_head, disable_licm=True):
            for m_block in loop_range(work.blocks_per_head, disable_licm=True):
                pending_qk = issue_matmul_nt(get_buffers(smem.k, k_index), smem.q, index)
                pending_dp = issue_matmul_nt(get_buffers(smem.v, k_index), smem.do, index)
                consumer_wait(smem.statistics, index)
                qk = warpgroup_mma_wait(len(smem.do), deps=[pending_qk])  # [64, block_m]
                rows = _get_loop_rows(local_head, m_block, make_column_lanes(config.block_m, layout), work, config)
                coords = ScoreCoords(work.seqlen, rows, position)
                scores, score_mod_grad = compute_scores(qk, coords, views, sizes, config)
                needs_mask = block_needs_mask(work.query_range, rows.first_token, config.block_m)
                scores = apply_mask(scores, needs_mask, coords, views, sizes, config)
                lse, lse_residual, delta = load_vectors(smem.statistics, index, gl.SliceLayout(0, layout))
                p = recompute_p(scores, RowStatistics(lse, lse_residual, delta), 1)
                dp = warpgroup_mma_wait(0, deps=[pending_dp])  # [64, block_m]
                dqk = (p * (dp - delta[None, :]) * score_mod_grad).to(dtype)
                pending_dv = issue_accumulation(dv, (p.to(dtype),), get_buffers(smem.do, index))
                pending_dk = issue_accumulation(dk, (dqk,), get_buffers(smem.q, index))
                consumer_release(smem.statistics, index)
                dv = wait_accumulation(pending_dv, len(dk))
                release_operand(smem.do, index)
                dk = wait_accumulation(pending_dk)
                release_operand(smem.q, index)
                index += 1
        release_operand(smem.k, k_index)
        release_operand(smem.v, k_index)

        keys, kv_head = _get_consumer_keys(work, consumer, EPILOGUE_LAYOUT, views, sizes, config), work.tile.kv_head
        query_ranges = get_query_range(keys.position, keys.position, work.seqlen, sizes)
        dv = finalize_gradient(to_epilogue_layout(dv), 1.0, query_ranges, work.seqlen)
        store_accumulator(views.grad_v, get_key_ptrs(views.grad_v, keys, kv_head), keys.is_valid, config.head_dim_v, dv)
        dk = finalize_gradient(to_epilogue_layout(dk), sizes.softmax_scale, query_ranges, work.seqlen)
        store_accumulator(views.grad_k, get_key_ptrs(views.grad_k, keys, kv_head), keys.is_valid, config.head_dim, dk)
        if config.rope_dim is not None:
            row_ptrs = get_key_ptrs(views.grad_k_rope, keys, kv_head)
            store_accumulator(
                views.grad_k_rope, row_ptrs, keys.is_valid, config.rope_dim, dk[len(config.head_dim.widths) :]
            )


@gluon.jit
def hopper_backward_dkv(views: Views, sizes: HopperSizes, config: gl.constexpr) -> None:
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    smem = DkvStorage(
        allocate_qk_operand(dtype, config.num_stages, config.block_m, config.num_consumers, config),
        allocate_operand(dtype, config.num_stages, config.block_m, config.head_dim_v, config.num_consumers),
        allocate_qk_operand(dtype, config.num_consumers, WGMMA_M, 1, config),
        allocate_operand(dtype, config.num_consumers, WGMMA_M, config.head_dim_v, 1),
        allocate_vectors(gl.float32, config.num_stages, 3, config.block_m, config.num_consumers),
    )
    specialize_warps(_run_producer, _run_consumer, smem, views, sizes, config)

"""The kernel for dQ. Each consumer has 64 rows, and its elementwise steps overlap the other's matmuls.

As in the portable family, dQ and dK/dV have a kernel each, so that every sum has a fixed order.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait
from triton.language import range as loop_range

from cann_bench.backends.triton.hopper.configs import HopperBackwardConfig, HopperSizes
from cann_bench.backends.triton.hopper.layouts import COPY_LAYOUT, WGMMA_M, convert_rows, get_acc_layout
from cann_bench.backends.triton.hopper.memory import (
    EPILOGUE_LAYOUT,
    LOAD_LAYOUT,
    load_row_tile,
    store_accumulator,
    to_epilogue_layout,
)
from cann_bench.backends.triton.hopper.pipeline import (
    allocate_operand,
    allocate_qk_operand,
    release_operand,
    wait_operand,
)
from cann_bench.backends.triton.hopper.producer import copy_k, copy_keys, copy_q, copy_rows, get_tile_keys
from cann_bench.backends.triton.hopper.scheduler import (
    KeyLoopTile,
    count_program_tiles,
    get_consumer_rows,
    get_key_loop_tile,
)
from cann_bench.backends.triton.hopper.softmax import compute_masked_scores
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
    recompute_p,
    store_delta,
)
from cann_bench.backends.triton.steps.ranges import get_key_range
from cann_bench.backends.triton.steps.rows import get_query_ptrs
from cann_bench.backends.triton.views import Views


class DqStorage(NamedTuple):
    q: gl.tuple
    do: gl.tuple
    k: gl.tuple
    v: gl.tuple


@gluon.jit
def _run_producer(smem: DqStorage, views: Views, sizes: HopperSizes, config: HopperBackwardConfig) -> None:
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        for i in loop_range(work.num_n_blocks, disable_licm=True):
            keys = get_tile_keys(i, work, views, sizes, config)
            copy_k(smem.k, index, keys, work.tile.kv_head, views, config)
            copy_keys(smem.v, index, views.v, config.head_dim_v, keys, work.tile.kv_head)
            if i == 0:
                for consumer in gl.static_range(config.num_consumers):
                    rows = get_consumer_rows(work, consumer, COPY_LAYOUT, config)
                    q_index = tile_count * config.num_consumers + consumer
                    copy_q(smem.q, q_index, work.seqlen, rows, views, config)
                    copy_rows(smem.do, q_index, views.grad_out, config.head_dim_v, work.seqlen, rows)
            index += 1


@gluon.jit
def _compute_row_statistics(
    work: KeyLoopTile, consumer: gl.constexpr, views: Views, config: HopperBackwardConfig
) -> RowStatistics:
    """Return the statistics [64] of the consumer's rows, and store their `delta`."""
    rows = get_consumer_rows(work, consumer, LOAD_LAYOUT, config)
    row_ptrs = get_query_ptrs(views.grad_out, work.seqlen, rows)
    do = load_row_tile(views.grad_out, row_ptrs, rows.is_valid, config.head_dim_v, gl.float32)
    delta = store_delta(do, load_row_tile, work.seqlen, rows, views, config)
    statistics = load_row_statistics(delta, work.seqlen, rows, views)
    layout: gl.constexpr = get_acc_layout(config.block_n)
    return RowStatistics(
        convert_rows(statistics.lse, layout),
        convert_rows(statistics.lse_residual, layout),
        convert_rows(statistics.delta, layout),
    )


@gluon.jit
def _run_consumer(
    consumer: gl.constexpr, smem: DqStorage, views: Views, sizes: HopperSizes, config: HopperBackwardConfig
) -> None:
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        statistics = _compute_row_statistics(work, consumer, views, config)
        q_index = tile_count * config.num_consumers + consumer
        wait_operand(smem.q, q_index)
        wait_operand(smem.do, q_index)
        dq = make_accumulator(smem.k)  # [64, head_dim]
        for i in loop_range(work.num_n_blocks, disable_licm=True):
            pending_qk = issue_matmul_nt(get_buffers(smem.q, q_index), smem.k, index)
            pending_dp = issue_matmul_nt(get_buffers(smem.do, q_index), smem.v, index)
            qk = warpgroup_mma_wait(len(smem.v), deps=[pending_qk])  # [64, block_n]
            scores, score_mod_grad = compute_masked_scores(qk, i, work, consumer, views, sizes, config)
            p = recompute_p(scores, statistics, 0)
            dp = warpgroup_mma_wait(0, deps=[pending_dp])  # [64, block_n]
            release_operand(smem.v, index)
            dqk = (p * (dp - statistics.delta[:, None]) * score_mod_grad).to(views.q.ptr.dtype.element_ty)
            dq = wait_accumulation(issue_accumulation(dq, (dqk,), get_buffers(smem.k, index)))
            release_operand(smem.k, index)
            index += 1
        release_operand(smem.q, q_index)
        release_operand(smem.do, q_index)

        rows, seqlen = get_consumer_rows(work, consumer, EPILOGUE_LAYOUT, config), work.seqlen
        key_ranges = get_key_range(rows.token, rows.token, seqlen, sizes)
        dq = finalize_gradient(to_epilogue_layout(dq), sizes.softmax_scale, key_ranges, seqlen)
        store_accumulator(views.grad_q, get_query_ptrs(views.grad_q, seqlen, rows), rows.is_valid, config.head_dim, dq)
        if config.rope_dim is not None:
            row_ptrs = get_query_ptrs(views.grad_q_rope, seqlen, rows)
            store_accumulator(
                views.grad_q_rope, row_ptrs, rows.is_valid, config.rope_dim, dq[len(config.head_dim.widths) :]
            )


@gluon.jit
def hopper_backward_dq(views: Views, sizes: HopperSizes, config: gl.constexpr) -> None:
    """Compute dQ, and `delta`, which the dK/dV kernel reads."""
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    smem = DqStorage(
        allocate_qk_operand(dtype, config.num_consumers, WGMMA_M, 1, config),
        allocate_operand(dtype, config.num_consumers, WGMMA_M, config.head_dim_v, 1),
        allocate_qk_operand(dtype, config.num_stages, config.block_n, config.num_consumers, config),
        allocate_operand(dtype, config.num_stages, config.block_n, config.head_dim_v, config.num_consumers),
    )
    specialize_warps(_run_producer, _run_consumer, smem, views, sizes, config)

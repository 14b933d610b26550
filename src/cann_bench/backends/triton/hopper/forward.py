"""The forward kernel for `head_dim_v <= 256`. Each consumer has 64 rows, and all read the same keys.

As in FlashAttention-3, two overlaps keep the tensor cores busy. A consumer computes one block's softmax during the
previous block's PV. And the consumers issue their matmuls in turn (ping-pong), so one's softmax overlaps another's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait
from triton.language import range as loop_range

from cann_bench.backends.triton.hopper.configs import HopperForwardConfig, HopperSizes
from cann_bench.backends.triton.hopper.layouts import WGMMA_M
from cann_bench.backends.triton.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_operand,
    allocate_qk_operand,
    allocate_vectors,
    consumer_wait,
    release_operand,
    wait_operand,
)
from cann_bench.backends.triton.hopper.producer import copy_k, copy_keys, copy_tile_q, get_tile_keys, send_positions
from cann_bench.backends.triton.hopper.scheduler import count_program_tiles, get_key_loop_tile
from cann_bench.backends.triton.hopper.softmax import (
    compute_forward_scores,
    exponentiate_scores,
    find_first_invalid_key,
    init_row_state,
    receive_positions,
    store_tile_output,
    update_softmax,
)
from cann_bench.backends.triton.hopper.warp_groups import specialize_warps
from cann_bench.backends.triton.hopper.wgmma import (
    get_buffers,
    issue_accumulation,
    issue_matmul_nt,
    make_accumulator,
    scale_rows,
    split_into_terms,
    wait_accumulation,
)
from cann_bench.backends.triton.steps.softmax import update_row_max
from cann_bench.backends.triton.views import Views


class ForwardStorage(NamedTuple):
    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    positions: Pipeline | None
    turn_barriers: gl.shared_memory_descriptor  # one for each consumer


@gluon.jit
def _run_producer(smem: ForwardStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig) -> None:
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        for i in loop_range(work.num_n_blocks, disable_licm=True):
            keys = get_tile_keys(i, work, views, sizes, config)
            copy_k(smem.k, index, keys, work.tile.kv_head, views, config)
            send_positions(smem.positions, index, keys)
            if i == 0:  # after K, whose stage is free earlier
                copy_tile_q(smem.q, tile_count, work, views, config)
            copy_keys(smem.v, index, views.v, config.head_dim_v, keys, work.tile.kv_head)
            index += 1


@gluon.jit
def _wait_turn(smem: ForwardStorage, consumer: gl.constexpr, index: gl.tensor) -> None:
    phase = (index & 1) ^ (consumer == 0)  # consumer 0 has the first turn
    mbarrier.wait(smem.turn_barriers.index(consumer), phase)


@gluon.jit
def _pass_turn(smem: ForwardStorage, consumer: gl.constexpr) -> None:
    mbarrier.arrive(smem.turn_barriers.index((consumer + 1) % smem.turn_barriers.shape[0]))


@gluon.jit
def _run_consumer(
    consumer: gl.constexpr, smem: ForwardStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig
) -> None:
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    index, num_tiles, work = 0, count_program_tiles(sizes), get_key_loop_tile(0, views, sizes, config)
    for tile_count in loop_range(num_tiles, disable_licm=True):
        end_index = index + work.num_n_blocks  # Triton 3.6 drops a loop-carried value that is only a loop's bound
        first_invalid_key = find_first_invalid_key(work, views, sizes, config)
        q_index = tile_count * config.num_consumers + consumer
        wait_operand(smem.q, q_index)
        q = get_buffers(smem.q, q_index)  # [64, head_dim]

        _wait_turn(smem, consumer, index)
        first_qk = issue_matmul_nt(q, smem.k, index)
        _pass_turn(smem, consumer)
        position = receive_positions(smem.positions, index, config)
        qk = warpgroup_mma_wait(0, deps=[first_qk])  # [64, block_n]
        release_operand(smem.k, index)
        scores = compute_forward_scores(qk, 0, position, work, consumer, views, sizes, config)
        state, p_terms = update_softmax(init_row_state(config), scores, views, sizes, config)  # [64, block_n]
        acc_o = make_accumulator(smem.v)  # [64, head_dim_v]

        for i in loop_range(1, work.num_n_blocks, disable_licm=True):
            _wait_turn(smem, consumer, index + 1)
            pending_qk = issue_matmul_nt(q, smem.k, index + 1)
            acc_o = scale_rows(acc_o, state.row_scale)
            wait_operand(smem.v, index)
            pending_o = issue_accumulation(acc_o, p_terms, get_buffers(smem.v, index))
            _pass_turn(smem, consumer)
            position = receive_positions(smem.positions, index + 1, config)
            qk = warpgroup_mma_wait(len(acc_o) * len(p_terms), deps=[pending_qk])
            scores = compute_forward_scores(qk, i, position, work, consumer, views, sizes, config)
            row_max = update_row_max(state.row_max, scores)
            # The two waits for V return at once. They end basic blocks, without which ptxas would serialize the two
            # rows of a thread, and wait for PV before the exponentials.
            consumer_wait(smem.v[0], index)
            release_operand(smem.k, index + 1)
            state, p = exponentiate_scores(state, scores, row_max, views, sizes, config)
            consumer_wait(smem.v[0], index)
            acc_o = wait_accumulation(pending_o)
            release_operand(smem.v, index)
            p_terms = split_into_terms(p, dtype, config.num_p_terms)
            index += 1

        release_operand(smem.q, q_index)
        acc_o = scale_rows(acc_o, state.row_scale)
        wait_operand(smem.v, index)
        last_o = issue_accumulation(acc_o, p_terms, get_buffers(smem.v, index))
        # Finding a tile takes several integer divisions, whose latency the last PV hides.
        next_work = get_key_loop_tile(gl.minimum(tile_count + 1, num_tiles - 1), views, sizes, config)
        acc_o = wait_accumulation(last_o)
        release_operand(smem.v, index)
        store_tile_output(state, acc_o, config.head_dim_v, first_invalid_key, work, consumer, views, sizes, config)
        work, index = next_work, end_index


@gluon.jit
def hopper_forward(views: Views, sizes: HopperSizes, config: gl.constexpr) -> None:
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    num_consumers: gl.constexpr = config.num_consumers
    smem = ForwardStorage(
        allocate_qk_operand(dtype, num_consumers, WGMMA_M, 1, config),
        allocate_qk_operand(dtype, config.num_stages, config.block_n, num_consumers, config),
        allocate_operand(dtype, config.num_stages, config.block_n, config.head_dim_v, num_consumers),
        None if views.indices is None else allocate_vectors(gl.int32, 2, 1, config.block_n, num_consumers),
        allocate_barriers(num_consumers, 1),
    )
    specialize_warps(_run_producer, _run_consumer, smem, views, sizes, config)

"""The forward kernel for `head_dim_v > 256`, as in MLA, where the accumulator of 64 rows needs two warp groups.

A third computes the scores and the softmax, and sends P to those two through shared memory. They multiply one block
late, so that the tensor cores have work during each softmax:

    QK consumer    QK(j)  softmax(j)   QK(j + 1)  softmax(j + 1)
    PV consumers          PV(j - 1)               PV(j)

Shared memory has room for two blocks of 512 columns. If V is K, that is two stages; otherwise each has one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait
from triton.language import range as loop_range

from cann_bench.backends.triton.head_dim import HeadDimSplit
from cann_bench.backends.triton.hopper.configs import HopperForwardConfig, HopperSizes
from cann_bench.backends.triton.hopper.layouts import SHARED_VECTOR_LAYOUT, WGMMA_M, get_acc_layout, get_shared_layout
from cann_bench.backends.triton.hopper.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_operand,
    allocate_qk_operand,
    allocate_vectors,
    consumer_release,
    consumer_wait,
    get_buffer,
    name_fields,
    producer_acquire,
    producer_commit,
    release_operand,
    wait_operand,
)
from cann_bench.backends.triton.hopper.producer import copy_keys, copy_tile_q, get_tile_keys, send_positions
from cann_bench.backends.triton.hopper.scheduler import count_program_tiles, get_key_loop_tile
from cann_bench.backends.triton.hopper.softmax import (
    RowState,
    compute_forward_scores,
    find_first_invalid_key,
    init_row_state,
    receive_positions,
    store_tile_output,
    update_softmax,
)
from cann_bench.backends.triton.hopper.warp_groups import specialize_warps
from cann_bench.backends.triton.hopper.wgmma import (
    continue_matmul_nt,
    get_buffers,
    issue_accumulation,
    issue_matmul_nt,
    make_accumulator,
    scale_rows,
)
from cann_bench.backends.triton.steps.softmax import compute_row_scale
from cann_bench.backends.triton.views import Views

_CHUNKS_PER_CONSUMER = gl.constexpr(2)  # of 128 columns; the second PV consumer takes all that remain


class MlaStorage(NamedTuple):
    q: gl.tuple
    k: gl.tuple
    v: gl.tuple  # if V is K, these are the first chunks of `k`
    positions: Pipeline | None
    p: Pipeline  # one stage, with a buffer for each term
    statistics: gl.shared_memory_descriptor  # `row_max` and the row sums, under the barriers of `p`
    turn_barriers: gl.shared_memory_descriptor  # one for each PV consumer


@gluon.constexpr_function
def _slice_chunks(split: HeadDimSplit, begin: int, end: int | None = None) -> HeadDimSplit:
    return HeadDimSplit(split.size, split.starts[begin:end], split.widths[begin:end])


@gluon.jit
def _run_producer(smem: MlaStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig) -> None:
    """Load the chunks in the order in which the consumers release their stages, in which V is one block late."""
    num_shared: gl.constexpr = len(smem.v) if config.v_is_k else 0
    rope_start: gl.constexpr = len(config.head_dim.widths)
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        kv_head = work.tile.kv_head
        copy_tile_q(smem.q, tile_count, work, views, config)
        for i in loop_range(work.num_n_blocks + (0 if config.v_is_k else 1), disable_licm=True):
            if config.v_is_k or i < work.num_n_blocks:
                keys = get_tile_keys(i, work, views, sizes, config)
                copy_keys(smem.k[num_shared:rope_start], index + i, views.k, config.head_dim, keys, kv_head, num_shared)
                copy_keys(smem.k[rope_start:], index + i, views.k_rope, config.rope_dim, keys, kv_head)
                send_positions(smem.positions, index + i, keys)
                copy_keys(smem.k[:num_shared], index + i, views.k, config.head_dim, keys, kv_head)
            if not config.v_is_k and i > 0:
                previous_keys = get_tile_keys(i - 1, work, views, sizes, config)
                copy_keys(smem.v, index + i - 1, views.v, config.head_dim_v, previous_keys, kv_head)
        index += work.num_n_blocks


@gluon.jit
def _send_p(smem: MlaStorage, index: gl.tensor, state: RowState, p_terms: gl.tuple) -> None:
    producer_acquire(smem.p, index)
    smem.statistics.index(0).store(state.row_max)
    for i in gl.static_range(len(state.row_sums)):
        smem.statistics.index(1 + i).store(gl.sum(state.row_sums[i], 1))
    for i in gl.static_range(len(p_terms)):
        get_buffer(smem.p, index, i).store(p_terms[i])
    fence_async_shared()
    producer_commit(smem.p, index)


@gluon.jit
def _run_qk_consumer(smem: MlaStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig) -> None:
    # The chunks that are also V go last, which gives their loads the most time.
    num_shared: gl.constexpr = len(smem.v) if config.v_is_k else 0
    q_chunks = name_fields(smem.q[num_shared:] + smem.q[:num_shared])
    k = name_fields(smem.k[num_shared:] + smem.k[:num_shared])
    index = 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        wait_operand(smem.q, tile_count)
        first_qk = issue_matmul_nt(get_buffers(q_chunks, index), k, index)
        position = receive_positions(smem.positions, index, config)
        qk = warpgroup_mma_wait(0, deps=[first_qk])  # [64, block_n]
        release_operand(smem.k[num_shared:], index)
        scores = compute_forward_scores(qk, 0, position, work, 0, views, sizes, config)
        state, p_terms = update_softmax(init_row_state(config), scores, views, sizes, config)  # [64, block_n]

        for i in loop_range(1, work.num_n_blocks, disable_licm=True):
            q = get_buffers(q_chunks, index + 1)  # [64, head_dim]
            pending_qk = issue_matmul_nt(q[:2], k[:2], index + 1)
            _send_p(smem, index, state, p_terms)  # while the tensor cores multiply those two chunks
            pending_qk = continue_matmul_nt(pending_qk, q[2:], k[2:], index + 1)
            mbarrier.arrive(smem.turn_barriers.index(0))
            position = receive_positions(smem.positions, index + 1, config)
            qk = warpgroup_mma_wait(0, deps=[pending_qk])
            release_operand(smem.k[num_shared:], index + 1)
            scores = compute_forward_scores(qk, i, position, work, 0, views, sizes, config)
            state, p_terms = update_softmax(state, scores, views, sizes, config)
            index += 1

        release_operand(smem.q, tile_count)
        _send_p(smem, index, state, p_terms)
        mbarrier.arrive(smem.turn_barriers.index(0))
        index += 1


@gluon.jit
def _receive_row_state(
    smem: MlaStorage, index: gl.tensor, state: RowState, sizes: HopperSizes, config: HopperForwardConfig
) -> RowState:
    consumer_wait(smem.p, index)
    layout: gl.constexpr = gl.SliceLayout(1, get_acc_layout(config.block_n))
    row_max = smem.statistics.index(0).load(layout)
    row_sums: gl.tuple = ()
    for i in gl.static_range(config.num_row_sums):
        row_sums += (smem.statistics.index(1 + i).load(layout)[:, None],)
    return RowState(row_sums, row_max, compute_row_scale(state.row_max, row_max, sizes, config))


@gluon.jit
def _accumulate_pv(acc_o: gl.tuple, v: gl.tuple, half: gl.constexpr, smem: MlaStorage, index: gl.tensor) -> gl.tuple:
    """Return `acc_o + P @ v`, in this consumer's turn, and release each chunk of `v` as soon as it has been read."""
    p_terms: gl.tuple = ()
    for i in gl.static_range(gl.constexpr(smem.p.buffers.shape[0])):
        p_terms += (get_buffer(smem.p, index, i),)
    wait_operand(v, index)
    mbarrier.wait(smem.turn_barriers.index(half), index & 1)
    pending_o = issue_accumulation(acc_o, p_terms, get_buffers(v, index), False)
    if half == 0:
        mbarrier.arrive(smem.turn_barriers.index(1))
    updated: gl.tuple = ()
    for i in gl.static_range(len(v)):
        updated += (warpgroup_mma_wait((len(v) - 1 - i) * len(p_terms), deps=[pending_o[i]]),)
        consumer_release(v[i], index)
    consumer_release(smem.p, index)
    return updated


@gluon.jit
def _run_pv_consumer(
    half: gl.constexpr, smem: MlaStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig
) -> None:
    begin: gl.constexpr = half * _CHUNKS_PER_CONSUMER
    end: gl.constexpr = len(smem.v) if half else _CHUNKS_PER_CONSUMER
    columns: gl.constexpr = _slice_chunks(config.head_dim_v, begin, end)
    v, index = smem.v[begin:end], 0
    for tile_count in loop_range(count_program_tiles(sizes), disable_licm=True):
        work = get_key_loop_tile(tile_count, views, sizes, config)
        first_invalid_key = find_first_invalid_key(work, views, sizes, config)
        state = _receive_row_state(smem, index, init_row_state(config), sizes, config)
        acc_o = make_accumulator(v)  # [64, 256]
        # The rescaling ends an iteration, since ptxas would otherwise move it after the wait for this consumer's turn.
        for _ in loop_range(work.num_n_blocks - 1, disable_licm=True):
            acc_o = _accumulate_pv(acc_o, v, half, smem, index)
            state = _receive_row_state(smem, index + 1, state, sizes, config)
            acc_o = scale_rows(acc_o, state.row_scale)
            index += 1
        acc_o = _accumulate_pv(acc_o, v, half, smem, index)
        store_tile_output(state, acc_o, columns, first_invalid_key, work, 0, views, sizes, config)
        index += 1


@gluon.jit
def _run_consumer(
    consumer: gl.constexpr, smem: MlaStorage, views: Views, sizes: HopperSizes, config: HopperForwardConfig
) -> None:
    if consumer == 0:
        _run_qk_consumer(smem, views, sizes, config)
    else:
        _run_pv_consumer(consumer - 1, smem, views, sizes, config)


@gluon.jit
def hopper_forward_mla(views: Views, sizes: HopperSizes, config: gl.constexpr) -> None:
    dtype: gl.constexpr = views.q.ptr.dtype.element_ty
    block_n: gl.constexpr = config.block_n
    v = allocate_operand(dtype, config.num_stages, block_n, config.head_dim_v, 1)
    if config.v_is_k:
        k_only = allocate_operand(dtype, 1, block_n, _slice_chunks(config.head_dim, len(v)), 1)
        k = name_fields(v + k_only + allocate_operand(dtype, 1, block_n, config.rope_dim, 1))
    else:
        k = allocate_qk_operand(dtype, 1, block_n, 1, config)
    p_buffers = gl.allocate_shared_memory(dtype, [config.num_p_terms, WGMMA_M, block_n], get_shared_layout(block_n))
    smem = MlaStorage(
        allocate_qk_operand(dtype, 1, WGMMA_M, 1, config),
        k,
        v,
        None if views.indices is None else allocate_vectors(gl.int32, 2, 1, block_n, 1),
        Pipeline(p_buffers, allocate_barriers(1, 1), allocate_barriers(1, 2)),
        gl.allocate_shared_memory(gl.float32, [1 + config.num_row_sums, WGMMA_M], SHARED_VECTOR_LAYOUT),
        allocate_barriers(2, 1),
    )
    specialize_warps(_run_producer, _run_consumer, smem, views, sizes, config)

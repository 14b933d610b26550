"""The portable backward kernels.

The dQ kernel keeps a block of rows and loops over keys, and the dK/dV kernel keeps a block of keys and loops over
rows. A third sums the gradient of a mask that is broadcast over sequences or heads. Each sum belongs to one program
and has a fixed order, so gradients are bitwise repeatable.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.portable.block_iterator import KeyLoop, get_key_block_coords, iterate_blocks
from cann_bench.backends.triton.portable.captured_grads import accumulate_captured_grads
from cann_bench.backends.triton.portable.configs import BackwardConfig, MaskGrad
from cann_bench.backends.triton.portable.matmul import accumulate_matmul, expose_matmul_chain, matmul_nt
from cann_bench.backends.triton.portable.nonfinite_fallback import find_unmasked, has_nan, zero_unused_rows
from cann_bench.backends.triton.portable.operands import SEARCH_WIDTH, get_tile_rows, load_k, load_q, load_rows, load_v
from cann_bench.backends.triton.sizes import AttentionSizes, MaskGradSizes, TiledSizes
from cann_bench.backends.triton.steps import gradients, scheduler
from cann_bench.backends.triton.steps.axes import expand_rows
from cann_bench.backends.triton.steps.gradients import RowStatistics, finalize_gradient, load_row_statistics
from cann_bench.backends.triton.steps.keys import KeyBlock, get_contiguous_keys, get_key_ptrs
from cann_bench.backends.triton.steps.masking import apply_mask, compute_scores, draw_keep_mask
from cann_bench.backends.triton.steps.memory import get_row_ptr, load_tile, make_zero_tile, store_tile
from cann_bench.backends.triton.steps.ranges import LoopRange, block_needs_mask, get_key_range, get_query_range
from cann_bench.backends.triton.steps.rows import RowBlock, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile, for_each_work_tile, make_dense_range
from cann_bench.backends.triton.steps.score_mod import ScoreCoords, evaluate_function
from cann_bench.backends.triton.views import Views

_FULL, _PER_KEY = tl.constexpr(MaskGrad.FULL), tl.constexpr(MaskGrad.PER_KEY)


class ScoreGradients(NamedTuple):
    """Each field is [block_m, block_n], and transposed in dK/dV."""

    p: tl.tensor  # after dropout, but not yet multiplied by `dropout_scale`
    ds: tl.tensor
    dqk: tl.tensor  # `ds` times the derivative of `score_mod`, but not yet `softmax_scale`
    is_unmasked: tl.tensor


class QueryLoop(NamedTuple):
    """The invariants of the dK/dV loop, which takes `blocks_per_head` iterations for each query head."""

    seqlen: SeqlenInfo
    keys: KeyBlock
    query_range: LoopRange
    kv_head: tl.tensor
    blocks_per_head: tl.tensor


@triton.jit
def _compute_score_gradients(
    qk: tl.tensor,
    dp: tl.tensor,
    needs_mask: tl.tensor,
    statistics: RowStatistics,
    coords: ScoreCoords,
    keys: KeyBlock,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: AttentionSizes,
    config: BackwardConfig,
) -> ScoreGradients:
    scores, score_mod_grad = compute_scores(qk, coords, views, sizes, config)
    masked = apply_mask(scores, needs_mask, coords, views, sizes, config)
    scores = expose_matmul_chain(masked, scores, needs_mask, config)
    p = gradients.recompute_p(scores, statistics, config.row_axis)
    p_dropped = p
    if views.seed is not None:
        keep_mask = draw_keep_mask(coords, views, sizes, config)
        p_dropped, dp = tl.where(keep_mask, p, 0.0), tl.where(keep_mask, dp * sizes.dropout_scale, 0.0)
    ds = p * (dp - expand_rows(statistics.delta, config.row_axis))
    dqk, is_unmasked = ds * score_mod_grad, find_unmasked(scores, coords.rows, keys, config.row_axis)
    if zero_masked_operands or config.score_mod_ir.is_user_defined:  # its derivative may be NaN at a masked score
        p_dropped, dqk = tl.where(is_unmasked, p_dropped, 0.0), tl.where(is_unmasked, dqk, 0.0)
    # The NaN fallback revisits every block, and must not add to the captured gradients twice.
    if config.score_mod_ir.captured_grads is not None and not zero_masked_operands:
        captured_grads: tl.constexpr = config.score_mod_ir.captured_grads
        terms = evaluate_function(captured_grads, qk * sizes.softmax_scale, coords, views, sizes, config)
        accumulate_captured_grads(terms, ds, is_unmasked, views.captured, config)
    return ScoreGradients(p_dropped, tl.where(is_unmasked, ds, 0.0), dqk, is_unmasked)


@triton.jit
def _make_zero_qk_gradient(num_rows: tl.constexpr, config: BackwardConfig) -> tl.tuple:
    acc = make_zero_tile(num_rows, config.head_dim)
    if config.rope_dim is not None:
        acc += make_zero_tile(num_rows, config.rope_dim)
    return acc


@triton.jit
def _differentiate_n_block(
    start: tl.tensor,
    needs_mask_mod: tl.tensor,
    operands: tl.tuple,
    loop: KeyLoop,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: AttentionSizes,
    config: BackwardConfig,
) -> tl.tuple:
    """Return the `ScoreGradients` of the loop's rows with the keys from `start`, and those keys."""
    q, do, statistics = operands  # [block_m, head_dim], [block_m, head_dim_v]
    keys = get_contiguous_keys(start, tl.arange(0, config.block_n), loop.key_range, loop.seqlen, views, sizes, config)
    k = load_k(keys, loop.kv_head, views, config)  # [block_n, head_dim]
    qk = matmul_nt(q, k, config)  # [block_m, block_n]
    dp = matmul_nt(do, load_v(k, keys, loop.kv_head, views, config), config)  # [block_m, block_n]
    needs_mask = block_needs_mask(loop.key_range, start, config.block_n) | needs_mask_mod
    coords = ScoreCoords(loop.seqlen, loop.rows, keys.position)
    grads = _compute_score_gradients(
        qk, dp, needs_mask, statistics, coords, keys, zero_masked_operands, views, sizes, config
    )
    return grads, k


@triton.jit
def _store_mask_gradient(
    ds: tl.tensor, start: tl.tensor, seqlen: SeqlenInfo, rows: RowBlock, views: Views, config: BackwardConfig
) -> None:
    position = start + tl.arange(0, config.block_n)
    ptrs = get_query_ptrs(views.grad_mask, seqlen, rows)[:, None] + position[None, :]
    tl.store(ptrs, ds, mask=rows.is_valid[:, None] & (position < seqlen.seqlen_k)[None, :])


@triton.jit
def _accumulate_dq(
    dq: tl.tuple,
    n_block: tl.tensor,
    needs_mask_mod: tl.tensor,
    operands: tl.tuple,
    loop: KeyLoop,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: BackwardConfig,
) -> tl.tuple:
    start = n_block * config.block_n
    grads, k = _differentiate_n_block(start, needs_mask_mod, operands, loop, zero_masked_operands, views, sizes, config)
    if zero_masked_operands:
        k = zero_unused_rows(k, grads.is_unmasked)
    elif config.mask_grad == _FULL:
        _store_mask_gradient(grads.ds, start, loop.seqlen, loop.rows, views, config)
    return accumulate_matmul(dq, grads.dqk, k)  # [block_m, head_dim]


@triton.jit
def _run_dq_loop(
    operands: tl.tuple,
    tile: WorkTile,
    seqlen: SeqlenInfo,
    rows: RowBlock,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: BackwardConfig,
) -> tl.tuple:
    key_range = get_key_range(rows.first_token, rows.last_token, seqlen, sizes)
    n_block_min, n_block_max = key_range.begin // config.block_n, (key_range.end + config.block_n - 1) // config.block_n
    dq, loop = _make_zero_qk_gradient(config.block_m, config), KeyLoop(seqlen, rows, key_range, tile.kv_head)
    return iterate_blocks(
        _accumulate_dq, get_key_block_coords, dq, operands, loop, n_block_min, n_block_max,
        True, zero_masked_operands, views, sizes, config,
    )  # fmt: skip


@triton.jit
def _process_dq_tile(tile_idx: tl.tensor, views: Views, sizes: TiledSizes, config: BackwardConfig) -> None:
    tile, seqlen, rows = get_tile_rows(tile_idx, views, sizes, config)
    q = load_q(seqlen, rows, views, config)
    do = load_rows(views.grad_out, config.head_dim_v, seqlen, rows, views)
    delta = gradients.store_delta(do, load_tile, seqlen, rows, views, config)
    operands = q, do, load_row_statistics(delta, seqlen, rows, views)
    dq = _run_dq_loop(operands, tile, seqlen, rows, False, views, sizes, config)
    if has_nan(dq) if config.has_mask else False:
        dq = _run_dq_loop(operands, tile, seqlen, rows, True, views, sizes, config)

    dq = finalize_gradient(dq, sizes.softmax_scale, get_key_range(rows.token, rows.token, seqlen, sizes), seqlen)
    store_tile(views.grad_q, get_query_ptrs(views.grad_q, seqlen, rows), rows.is_valid, config.head_dim, dq)
    if config.rope_dim is not None:
        row_ptrs = get_query_ptrs(views.grad_q_rope, seqlen, rows)
        store_tile(views.grad_q_rope, row_ptrs, rows.is_valid, config.rope_dim, dq[len(config.head_dim.widths) :])


@triton.jit
def _get_loop_rows(iteration: tl.tensor, loop: QueryLoop, config: BackwardConfig) -> RowBlock:
    head = loop.kv_head * config.q_heads_per_kv_head + iteration // loop.blocks_per_head
    first_token = loop.query_range.begin + iteration % loop.blocks_per_head * config.block_m
    token = first_token + tl.arange(0, config.block_m)
    return RowBlock(token, head, token < loop.query_range.end, first_token, first_token + config.block_m - 1)


@triton.jit
def _get_query_block_coords(iteration: tl.tensor, loop: QueryLoop, config: BackwardConfig) -> ScoreCoords:
    rows = _get_loop_rows(iteration, loop, config)
    return ScoreCoords(loop.seqlen, rows, tl.minimum(loop.keys.position, loop.seqlen.seqlen_k - 1)[None, :])


@triton.jit
def _accumulate_dkv(
    acc: tl.tuple,
    iteration: tl.tensor,
    needs_mask_mod: tl.tensor,
    operands: tl.tuple,
    loop: QueryLoop,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: BackwardConfig,
) -> tl.tuple:
    dk, dv = acc
    k, v = operands  # [block_n, head_dim], [block_n, head_dim_v]
    seqlen, keys, rows = loop.seqlen, loop.keys, _get_loop_rows(iteration, loop, config)
    q = load_q(seqlen, rows, views, config)  # [block_m, head_dim]
    qk = matmul_nt(k, q, config)  # [block_n, block_m]
    do = load_rows(views.grad_out, config.head_dim_v, seqlen, rows, views)  # [block_m, head_dim_v]
    dp = matmul_nt(v, do, config)  # [block_n, block_m]
    statistics = load_row_statistics(gradients.load_statistic(views.delta, seqlen, rows), seqlen, rows, views)
    needs_mask = block_needs_mask(loop.query_range, rows.first_token, config.block_m) | needs_mask_mod
    coords = ScoreCoords(seqlen, rows, keys.position)
    grads = _compute_score_gradients(
        qk, dp, needs_mask, statistics, coords, keys, zero_masked_operands, views, sizes, config
    )
    if zero_masked_operands:
        q, do = zero_unused_rows(q, grads.is_unmasked), zero_unused_rows(do, grads.is_unmasked)
    dv = accumulate_matmul(dv, grads.p, do)  # [block_n, head_dim_v]
    dk = accumulate_matmul(dk, grads.dqk, q)  # [block_n, head_dim]
    if config.mask_grad == _PER_KEY and not zero_masked_operands:
        # Only this program adds to these elements, so the order is fixed.
        ptrs = get_row_ptr(views.grad_mask, seqlen.batch_idx, 0, rows.head) + keys.position
        tl.atomic_add(ptrs, tl.sum(grads.ds, 1), mask=keys.is_valid, sem="relaxed")
    return dk, dv


@triton.jit
def _run_dkv_loop(
    operands: tl.tuple,
    tile: WorkTile,
    seqlen: SeqlenInfo,
    keys: KeyBlock,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: BackwardConfig,
) -> tl.tuple:
    start = tile.block_idx * config.block_n
    query_range = get_query_range(start, tl.minimum(start + config.block_n, seqlen.seqlen_k) - 1, seqlen, sizes)
    blocks_per_head = (query_range.end - query_range.begin + config.block_m - 1) // config.block_m
    num_iterations = blocks_per_head * config.q_heads_per_kv_head
    # The pipeline's prologue divides by `blocks_per_head` even if the loop is empty.
    loop = QueryLoop(seqlen, keys, query_range, tile.kv_head, tl.maximum(blocks_per_head, 1))
    acc = _make_zero_qk_gradient(config.block_n, config), make_zero_tile(config.block_n, config.head_dim_v)
    return iterate_blocks(
        _accumulate_dkv, _get_query_block_coords, acc, operands, loop, 0, num_iterations,
        False, zero_masked_operands, views, sizes, config,
    )  # fmt: skip


@triton.jit
def _process_dkv_tile(tile_idx: tl.tensor, views: Views, sizes: TiledSizes, config: BackwardConfig) -> None:
    tile, seqlen = scheduler.get_n_tile(tile_idx, tl.arange(0, SEARCH_WIDTH), views, sizes, config)
    start, all_keys = tile.block_idx * config.block_n, LoopRange(0, seqlen.seqlen_k, 0, 0)
    keys = get_contiguous_keys(start, tl.arange(0, config.block_n), all_keys, seqlen, views, sizes, config)
    k = load_k(keys, tile.kv_head, views, config)
    operands = k, load_v(k, keys, tile.kv_head, views, config)
    dk, dv = _run_dkv_loop(operands, tile, seqlen, keys, False, views, sizes, config)
    if has_nan(dk) if config.has_mask else False:  # a NaN in dV implies one in dK
        dk, dv = _run_dkv_loop(operands, tile, seqlen, keys, True, views, sizes, config)

    query_ranges = get_query_range(keys.position, keys.position, seqlen, sizes)
    dk = finalize_gradient(dk, sizes.softmax_scale, query_ranges, seqlen)
    dv = finalize_gradient(dv, sizes.dropout_scale, query_ranges, seqlen)
    store_tile(views.grad_v, get_key_ptrs(views.grad_v, keys, tile.kv_head), keys.is_valid, config.head_dim_v, dv)
    store_tile(views.grad_k, get_key_ptrs(views.grad_k, keys, tile.kv_head), keys.is_valid, config.head_dim, dk)
    if config.rope_dim is not None:
        row_ptrs = get_key_ptrs(views.grad_k_rope, keys, tile.kv_head)
        store_tile(views.grad_k_rope, row_ptrs, keys.is_valid, config.rope_dim, dk[len(config.head_dim.widths) :])


@triton.jit
def _make_dense_seqlen(batch_idx: tl.tensor, views: Views, sizes: AttentionSizes, config: BackwardConfig) -> SeqlenInfo:
    tile = WorkTile(batch_idx, 0, 0, 0, make_dense_range(sizes.seqlen_q), tl.cast(False, tl.int1))
    return scheduler.make_seqlen_info(tile, tile.tokens, make_dense_range(sizes.seqlen_k), views, sizes, config)


@triton.jit
def _get_head_rows(first_token: tl.tensor, head: tl.tensor, sizes: AttentionSizes, config: BackwardConfig) -> RowBlock:
    token = first_token + tl.arange(0, config.block_m)
    is_valid, last_token = token < sizes.seqlen_q, tl.minimum(first_token + config.block_m, sizes.seqlen_q) - 1
    return RowBlock(token, head, is_valid, first_token, last_token)


@triton.jit
def _process_mask_tile(tile_idx: tl.tensor, views: Views, sizes: MaskGradSizes, config: BackwardConfig) -> None:
    """Sum dS for one [block_m, block_n] tile of the mask, over the sequences and heads that it is broadcast to."""
    start, tile_idx = tile_idx % sizes.num_n_blocks * config.block_n, tile_idx // sizes.num_n_blocks
    first_token, matrix_idx = tile_idx % sizes.num_m_blocks * config.block_m, tile_idx // sizes.num_m_blocks
    num_q_heads = sizes.num_kv_heads * config.q_heads_per_kv_head
    num_broadcast_heads = tl.where(views.grad_mask.head_stride == 0, num_q_heads, 1)
    num_iterations = tl.where(views.grad_mask.batch_stride == 0, sizes.batch_size, 1) * num_broadcast_heads
    num_mask_heads = num_q_heads // num_broadcast_heads
    mask_seqlen = _make_dense_seqlen(matrix_idx // num_mask_heads, views, sizes, config)
    mask_rows = _get_head_rows(first_token, matrix_idx % num_mask_heads, sizes, config)
    if views.q_offsets is None:  # every iteration has the same key range, which the tile may lie outside
        common_range = get_key_range(mask_rows.first_token, mask_rows.last_token, mask_seqlen, sizes)
        overlaps = (start < common_range.end) & (start + config.block_n > common_range.begin)
        num_iterations = tl.where(overlaps, num_iterations, 0)

    acc = tl.full([config.block_m, config.block_n], 0.0, tl.float32)
    for i in tl.range(num_iterations, disable_licm=True):
        seqlen = _make_dense_seqlen(mask_seqlen.batch_idx + i // num_broadcast_heads, views, sizes, config)
        rows = _get_head_rows(first_token, mask_rows.head + i % num_broadcast_heads, sizes, config)
        do = load_rows(views.grad_out, config.head_dim_v, seqlen, rows, views)
        statistics = load_row_statistics(gradients.load_statistic(views.delta, seqlen, rows), seqlen, rows, views)
        operands = load_q(seqlen, rows, views, config), do, statistics
        key_range = get_key_range(rows.first_token, rows.last_token, seqlen, sizes)
        loop = KeyLoop(seqlen, rows, key_range, rows.head // config.q_heads_per_kv_head)
        has_mask_mod = config.score_mod_ir.mask is not None
        grads, _ = _differentiate_n_block(start, has_mask_mod, operands, loop, False, views, sizes, config)
        acc += grads.ds
    _store_mask_gradient(acc, start, mask_seqlen, mask_rows, views, config)


@triton.jit
def attention_backward_dq(views: Views, sizes: TiledSizes, config: tl.constexpr) -> None:
    """Compute dQ, and `delta`, which the other two kernels read."""
    for_each_work_tile(_process_dq_tile, views, sizes, config)


@triton.jit
def attention_backward_dkv(views: Views, sizes: TiledSizes, config: tl.constexpr) -> None:
    for_each_work_tile(_process_dkv_tile, views, sizes, config)


@triton.jit
def attention_backward_dmask(views: Views, sizes: MaskGradSizes, config: tl.constexpr) -> None:
    for_each_work_tile(_process_mask_tile, views, sizes, config)

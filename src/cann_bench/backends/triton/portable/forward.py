"""The portable forward kernel. A program loads a block of Q, and runs the online softmax over one KV split.

Q, K, V and `acc_o` are tuples of chunks along the head dimension (see `HeadDimSplit`). The branches on
`make_opaque_true` are always taken: they only steer the compiler's layouts and pipelining (see `matmul.py`).
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.portable import nonfinite_fallback as fallback
from cann_bench.backends.triton.portable.block_iterator import KeyLoop, get_key_block_coords, iterate_blocks
from cann_bench.backends.triton.portable.configs import PortableForwardConfig
from cann_bench.backends.triton.portable.matmul import accumulate_pv, expose_matmul_chain, make_opaque_true, matmul_nt
from cann_bench.backends.triton.portable.operands import get_tile_rows, load_k, load_q, load_v
from cann_bench.backends.triton.portable.stored_scales import accumulate_scaled_pv, load_scales, matmul_scaled_qk
from cann_bench.backends.triton.sizes import TiledSizes
from cann_bench.backends.triton.steps import masking
from cann_bench.backends.triton.steps.epilogue import run_epilogue
from cann_bench.backends.triton.steps.keys import NO_INVALID_KEY, gather_topk_keys, get_contiguous_keys
from cann_bench.backends.triton.steps.masking import MASK_VALUE, apply_mask, compute_scores, draw_keep_mask
from cann_bench.backends.triton.steps.memory import load_head_scale, store_tile
from cann_bench.backends.triton.steps.ranges import block_needs_mask, get_key_range, get_n_block_min_max
from cann_bench.backends.triton.steps.rows import RowBlock
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile, for_each_work_tile
from cann_bench.backends.triton.steps.score_mod import ScoreCoords
from cann_bench.backends.triton.steps.softmax import SoftmaxState, add_to_row_sums, init_state, rescale_state
from cann_bench.backends.triton.views import Views


@triton.jit
def _matmul_qk(q: tl.tuple, k: tl.tuple, k_scale: tl.tensor, views: Views, config: PortableForwardConfig) -> tl.tensor:
    if not views.k.encoding.is_scaled:
        qk = matmul_nt(q, k, config)
    elif config.rope_dim is None or views.k_rope.encoding.is_scaled:
        qk = matmul_nt(q, k, config) * k_scale
    else:
        rope_start: tl.constexpr = len(config.head_dim.widths)
        qk = matmul_nt(q[:rope_start], k[:rope_start], config)
        qk = tl.fma(qk, k_scale, matmul_nt(q[rope_start:], k[rope_start:], config))
    return qk


@triton.jit
def _process_n_block(
    carry: tl.tuple,
    n_block: tl.tensor,
    needs_mask_mod: tl.tensor,
    operands: tl.tuple,
    loop: KeyLoop,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: PortableForwardConfig,
) -> tl.tuple:
    """Return the loop-carried `(state, first_invalid_key)` after key block `n_block`."""
    state, first_invalid_key = carry
    q, k_scale = operands  # [block_m, head_dim], and a scalar
    start, lanes = n_block * config.block_n, tl.arange(0, config.block_n)
    if views.indices is None:
        keys = get_contiguous_keys(start, lanes, loop.key_range, loop.seqlen, views, sizes, config)
    else:
        keys = gather_topk_keys(start + lanes, loop.rows.first_token, loop.key_range, loop.seqlen, views, sizes, config)
    k = load_k(keys, loop.kv_head, views, config)  # [block_n, head_dim]
    if config.k_scale_groups is None:  # K has no stored scales
        qk = _matmul_qk(q, k, k_scale, views, config)  # [block_m, block_n]
    else:
        qk = matmul_scaled_qk(q, k, keys, loop.kv_head, views, config)

    coords = ScoreCoords(loop.seqlen, loop.rows, keys.position)
    scores, _ = compute_scores(qk, coords, views, sizes, config)  # [block_m, block_n]
    if views.indices is None:
        needs_mask = block_needs_mask(loop.key_range, start, config.block_n) | needs_mask_mod
        masked = apply_mask(scores, needs_mask, coords, views, sizes, config)
        scores = expose_matmul_chain(masked, scores, needs_mask, config)
    elif make_opaque_true(sizes.topk) if config.split_warpgroups_n else True:
        scores = tl.where(keys.is_valid[None, :], scores, MASK_VALUE)
        scores = masking.apply_mask_mod(scores, coords, views, sizes, config)

    v = load_v(k, keys, loop.kv_head, views, config)  # [block_n, head_dim_v]
    is_used = keys.is_valid
    if zero_masked_operands:  # the NaN fallback
        is_unmasked = fallback.find_unmasked(scores, loop.rows, keys, 0)
        v, is_used = fallback.zero_unused_rows(v, is_unmasked), fallback.find_used_columns(is_unmasked)
    if config.v_scale_groups is not None:
        v_scales = load_scales(
            views.v_stored_scales, config.v_scale_groups, config.head_dim_v, keys, is_used, loop.kv_head
        )
    # With two stages, the next iteration's loads would start only after this one's matmul. Putting that in a final
    # branch makes the pipeliner issue the loads first.
    if make_opaque_true(sizes.num_blocks) if config.split_warpgroups_n else True:
        state, p = rescale_state(state, scores, config.max_offset, sizes, config)  # [block_m, block_n]
        row_sums = add_to_row_sums(state.row_sums, p, v[0].dtype)
        if views.seed is not None:
            p = tl.where(draw_keep_mask(coords, views, sizes, config), p, 0.0)
        if config.v_scale_groups is None:
            acc_o = accumulate_pv(state.acc_o, p, v, sizes, config)  # [block_m, head_dim_v]
        else:
            acc_o = accumulate_scaled_pv(state.acc_o, p, v, v_scales, sizes, config)
        state = SoftmaxState(state.row_max, row_sums, acc_o)
    return state, tl.minimum(first_invalid_key, keys.first_invalid_key)


@triton.jit
def _run_main_loop(
    tile: WorkTile,
    seqlen: SeqlenInfo,
    rows: RowBlock,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: TiledSizes,
    config: PortableForwardConfig,
) -> tl.tuple:
    """Return the `SoftmaxState` after the tile's keys, and the least `first_invalid_key` [block_n] of their blocks."""
    key_range = get_key_range(rows.first_token, rows.last_token, seqlen, sizes)
    is_empty = rows.last_token < rows.first_token
    n_block_min, n_block_max = get_n_block_min_max(tile, key_range, is_empty, views, sizes, config)
    operands = load_q(seqlen, rows, views, config), load_head_scale(views.k_scales, sizes.k_scale, tile.kv_head)
    state = init_state(config.block_m, config.block_n if config.defer_row_sum_reduce else 1, config)
    carry = state, tl.full([config.block_n], NO_INVALID_KEY, tl.int32)
    loop = KeyLoop(seqlen, rows, key_range, tile.kv_head)
    return iterate_blocks(
        _process_n_block, get_key_block_coords, carry, operands, loop, n_block_min, n_block_max,
        views.cu_seqlens_q is not None, zero_masked_operands, views, sizes, config,
    )  # fmt: skip


@triton.jit
def _process_work_tile(tile_idx: tl.tensor, views: Views, sizes: TiledSizes, config: PortableForwardConfig) -> None:
    tile, seqlen, rows = get_tile_rows(tile_idx, views, sizes, config)
    state, first_invalid_key = _run_main_loop(tile, seqlen, rows, False, views, sizes, config)
    if fallback.has_nan(state.acc_o) if config.has_mask else False:
        state, first_invalid_key = _run_main_loop(tile, seqlen, rows, True, views, sizes, config)
    if views.cu_seqlens_q is None:
        # Rematerialized, so that they take no registers during the loop. The opaque index prevents CSE.
        opaque_idx = tl.where(make_opaque_true(sizes.num_blocks), tile_idx, 0)
        tile, seqlen, rows = get_tile_rows(opaque_idx, views, sizes, config)
    run_epilogue(state, first_invalid_key, tile, seqlen, rows, store_tile, config.head_dim_v, views, sizes, config)


@triton.jit
def attention_forward(views: Views, sizes: TiledSizes, config: tl.constexpr) -> None:
    for_each_work_tile(_process_work_tile, views, sizes, config)

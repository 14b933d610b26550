"""Turns QKᵀ into scores: the scale, `score_mod`, the mask tensor, the window and `mask_mod`. Also the dropout mask."""

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.sizes import AttentionSizes
from cann_bench.backends.triton.steps.axes import expand_keys, expand_rows
from cann_bench.backends.triton.steps.memory import get_row_ptr
from cann_bench.backends.triton.steps.rows import get_query_ptrs
from cann_bench.backends.triton.steps.score_mod import ScoreCoords, evaluate_function
from cann_bench.backends.triton.steps.spec_functions import get_key_begin, get_key_end, mix_counter
from cann_bench.backends.triton.views import Views

MASK_VALUE = tl.constexpr(float("-inf"))


@triton.jit
def compute_scores(
    qk: tl.tensor, coords: ScoreCoords, views: Views, sizes: AttentionSizes, config: AttentionConfig
) -> tl.tuple:
    """Return the scores after `score_mod` and the mask tensor, and the derivative of `score_mod`."""
    scores, score_mod_grad = qk, 1.0
    if not config.defer_softmax_scale:
        scores *= sizes.softmax_scale
    if config.score_mod_ir.score is not None:
        score_mod: tl.constexpr = config.score_mod_ir.score
        results = evaluate_function(score_mod, scores, coords, views, sizes, config)
        scores = tl.broadcast_to(results[0], scores.shape)
        if len(results) > 1:
            score_mod_grad = results[1]
    if views.mask is not None:
        mask = load_mask(coords, views, sizes, config)
        if config.mask_is_additive:  # -inf masks even a NaN score
            scores = tl.where(mask.to(tl.float32) == MASK_VALUE, MASK_VALUE, scores + mask.to(tl.float32))
        else:
            scores = tl.where(mask != 0, scores, MASK_VALUE)
    return scores, score_mod_grad


@triton.jit
def load_mask(coords: ScoreCoords, views: Views, sizes: AttentionSizes, config: AttentionConfig) -> tl.tensor:
    """Return the mask tensor's elements at `coords`.

    The load stops at the mask's own length, not at the last unmasked key. That length is often a multiple of the
    vector size, and the compiler needs such a bound to vectorize the load.
    """
    row_axis: tl.constexpr = config.row_axis
    offsets, in_bounds = coords.key.to(tl.int64) * views.mask.column_stride, coords.key < sizes.mask_seqlen
    if config.mask_varies_by_row:
        row_ptrs = get_query_ptrs(views.mask, coords.seqlen, coords.rows)
        ptrs = expand_rows(row_ptrs, row_axis) + expand_keys(offsets, row_axis)
        is_valid = expand_rows(coords.rows.is_valid, row_axis) & expand_keys(in_bounds, row_axis)
        mask = tl.load(ptrs, mask=is_valid, other=0)
    else:
        ptrs = get_row_ptr(views.mask, coords.seqlen.batch_idx, 0, 0) + offsets
        mask = expand_keys(tl.load(ptrs, mask=in_bounds, other=0), row_axis)
    return mask


@triton.jit
def apply_mask_mod(
    scores: tl.tensor, coords: ScoreCoords, views: Views, sizes: AttentionSizes, config: AttentionConfig
) -> tl.tensor:
    if config.score_mod_ir.mask is not None:
        mask_mod: tl.constexpr = config.score_mod_ir.mask
        is_unmasked = evaluate_function(mask_mod, scores, coords, views, sizes, config)[0]
        scores = tl.where(is_unmasked, scores, MASK_VALUE)
    return scores


@triton.jit
def apply_mask(
    scores: tl.tensor,
    needs_mask: tl.tensor,
    coords: ScoreCoords,
    views: Views,
    sizes: AttentionSizes,
    config: AttentionConfig,
) -> tl.tensor:
    """Return `scores` under the window and `mask_mod`. A branch, unlike a second loop, keeps the load pipeline full."""
    if needs_mask:
        row_axis: tl.constexpr = config.row_axis
        position, key = coords.seqlen.q_offset + coords.rows.token, expand_keys(coords.key, row_axis)
        end = get_key_end(position, sizes.window.right, coords.seqlen.seqlen_k)
        is_unmasked = key < expand_rows(end.to(tl.int32), row_axis)
        if config.has_left_window:
            begin = get_key_begin(position, sizes.window.left, coords.seqlen.seqlen_k)
            is_unmasked &= key >= expand_rows(begin.to(tl.int32), row_axis)
        scores = apply_mask_mod(tl.where(is_unmasked, scores, MASK_VALUE), coords, views, sizes, config)
    return scores


@triton.jit
def draw_keep_mask(coords: ScoreCoords, views: Views, sizes: AttentionSizes, config: AttentionConfig) -> tl.tensor:
    """Return which elements of P dropout keeps."""
    bits = mix_counter(tl.load(views.seed.ptr).to(tl.uint32), coords.seqlen.batch_idx.to(tl.uint32))
    bits = mix_counter(mix_counter(bits, coords.rows.head.to(tl.uint32)), coords.rows.token.to(tl.uint32))
    bits = mix_counter(expand_rows(bits, config.row_axis), expand_keys(coords.key.to(tl.uint32), config.row_axis))
    signed = bits.to(tl.int32, bitcast=True) ^ -(2**31)  # Ascend has no unsigned comparison
    return signed >= sizes.dropout_threshold

"""Implements `flash_attn_with_kvcache` as `append_kv` followed by `paged_attention`, without copying the cache."""

import torch
from torch import Tensor

from cann_bench.api.cache import append_kv
from cann_bench.api.general import Result, paged_attention
from cann_bench.integrations.flash_attn import conventions, rotary, validation
from cann_bench.integrations.flash_attn.conventions import convert_options
from cann_bench.integrations.flash_attn.validation import INDEX_DTYPES, call_with_names, check_same_device, check_tensor

# These map the terms in our error messages to flash-attn's.
_NAMES = {"start_positions": "cache_seqlens"}
_BATCH_IDX_NAMES = {"block_table": "cache_batch_idx", "page size": "capacity", "pages": "rows", "page": "row"}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Append `k` and `v`, if present, to the cache, and attend over the cache. The result is not differentiable.

    Args:
        q: `[B,S,N,D]`.
        k_cache: `[pages,page size,H,D]` with a `block_table`, else `[rows,capacity,H,D]`.
        v_cache: The same shape as `k_cache`.
        k: `[B,new tokens,H,D]`, written in place from position `cache_seqlens` on.
        v: The same shape as `k`, written to `v_cache`.
        rotary_cos: `[positions,R/2]`: rotates the first R channels of q and k. Key i has position `cache_seqlens + i`.
            So does query i if the call is causal or has a window; otherwise all queries are at `cache_seqlens`.
        rotary_sin: The same shape as `rotary_cos`.
        cache_seqlens: An int or `[B]`: the slots in use before the write, padding included. None is all of them.
        cache_batch_idx: `[B]`: each sequence's row of the cache. None is the first B rows.
        cache_leftpad: `[B]`: how many slots at the start of each sequence are padding.
        block_table: `[B,max pages]`: each sequence's pages, in order.
        softmax_scale: As in `flash_attn_func`, like `causal`, `window_size`, `softcap` and `alibi_slopes`.
        rotary_interleaved: Rotate the channel pairs `(2i, 2i + 1)`. If False, rotate the pairs `(i, i + R/2)`.
        num_splits: Ignored: keys are split automatically.
        return_softmax_lse: Return `(out, lse)`, with a float32 `[B,N,S]` LSE.
    """
    check_tensor("q", q, ("batch size", "query length", "query heads", "head size"))
    block_table, capacity = _get_block_table(q, k_cache, block_table, cache_batch_idx)
    _check_optional_arguments(k, v, rotary_cos, rotary_sin, cache_seqlens)
    seqlens = capacity if cache_seqlens is None else cache_seqlens
    options = convert_options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    options["mask"] = None if cache_leftpad is None else _make_leftpad_mask(q, cache_leftpad, capacity)

    names = _NAMES if cache_batch_idx is None else _NAMES | _BATCH_IDX_NAMES
    with torch.no_grad():
        if k is not None:
            # A call with zero queries validates every argument and computes nothing, and `append_kv` validates the
            # new slots. So no validation error is raised after the cache has been modified.
            call_with_names(names, paged_attention, q[:, :0], k_cache, v_cache, seqlens, block_table, **options)
            if rotary_cos is not None and rotary_sin is not None:
                check_tensor("k", k, (q.shape[0], "new tokens", *k_cache.shape[2:]))
                check_same_device(q, "k", k)
                rotary.check_tables(rotary_cos, rotary_sin, q, capacity)
                # flash-attn treats a window side of `capacity` or more as unbounded.
                increment_q = causal or any(0 <= side < capacity for side in options["window_size"])
                q, k = rotary.apply_rotary(q, k, rotary_cos, rotary_sin, seqlens, rotary_interleaved, increment_q)
            call_with_names(names, append_kv, k_cache, v_cache, k, v, seqlens, block_table)
            seqlens = seqlens + k.shape[1]
        result = call_with_names(names, paged_attention, q, k_cache, v_cache, seqlens, block_table, **options)
    if not return_softmax_lse:
        return result

    out, lse = result
    if (slopes := conventions.get_causal_alibi_slopes(options, capacity)) is not None:
        seqlens_k = seqlens if cache_leftpad is None else seqlens - cache_leftpad
        lse = conventions.add_causal_alibi(lse, slopes.detach(), seqlens_k)
    return out, conventions.mark_masked_rows(lse)


def _get_block_table(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None
) -> tuple[Tensor | None, int]:
    """Return the block table and each sequence's capacity. A row of an unpaged cache is one page, to avoid a copy."""
    batch_size = q.shape[0]
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with a block_table: pass block_table[cache_batch_idx]")
        check_tensor("k_cache", k_cache, ("pages", "page size", "KV heads", "head size"))
        check_tensor("block_table", block_table, (batch_size, "pages per sequence"))
        return block_table, block_table.shape[1] * k_cache.shape[1]

    check_tensor("k_cache", k_cache, ("rows", "capacity", "KV heads", "head size"))
    num_rows, capacity = k_cache.shape[:2]
    if cache_batch_idx is not None:
        check_tensor("cache_batch_idx", cache_batch_idx, (batch_size,))
        return cache_batch_idx[:, None], capacity
    return torch.arange(batch_size, device=q.device)[:, None] if num_rows > batch_size else None, capacity


def _check_optional_arguments(
    k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None, cache_seqlens: int | Tensor | None
) -> None:
    if (k is None) != (v is None):
        raise ValueError(f"k and v must be passed together, but {'k' if k is None else 'v'} is None")
    if (cos is None) != (sin is None):
        missing = "rotary_cos" if cos is None else "rotary_sin"
        raise ValueError(f"rotary_cos and rotary_sin must be passed together, but {missing} is None")
    if k is None and cos is not None:
        raise ValueError("rotary_cos and rotary_sin need new tokens to rotate, but k and v are None")
    if k is not None and cache_seqlens is None:
        raise ValueError("cache_seqlens must specify the positions at which k and v are written, got None")


def _make_leftpad_mask(q: Tensor, cache_leftpad: Tensor, capacity: int) -> Tensor:
    """Return a mask that excludes the padding. Windows and ALiBi use relative positions, so they need no correction."""
    check_tensor("cache_leftpad", cache_leftpad, (q.shape[0],), INDEX_DTYPES)
    check_same_device(q, "cache_leftpad", cache_leftpad)
    if validation.is_host_readable(cache_leftpad) and (min_leftpad := int(cache_leftpad.min())) < 0:
        raise ValueError(f"cache_leftpad must not be negative, got {min_leftpad}")
    return torch.arange(capacity, device=q.device) >= cache_leftpad.reshape(-1, 1, 1, 1)

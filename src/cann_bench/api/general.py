"""Attention over dense batches, varlen batches and KV caches. Names follow flash-attn's."""

from typing import Any, Unpack

from torch import Tensor

from cann_bench.api.functions import run_attention_with_mods
from cann_bench.api.options import (
    Options,
    build_problem_from_options,
    check_option_names,
    split_arguments,
    to_position_tensor,
    to_seqlen_hint,
)
from cann_bench.api.scales import infer_v_scale_to_read
from cann_bench.runtime.calls import run_attention
from cann_bench.spec.tensors import Tensors

Result = Any
"""A tensor, or with `return_lse=True` the pair `(out, lse)`. A union type would make every caller narrow it."""


def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[Options]) -> Result:
    """Attention over a batch of sequences of equal length.

    Args:
        q: `[B,S,N,D]`, in float16, bfloat16 or float32.
        k: `[B,T,H,D]`, where H divides N.
        v: `[B,T,H,E]`.
        return_lse: Also return each row's log-sum-exp (LSE), float32 `[B,N,S]`.
        options: See `Options`.

    Returns:
        `[B,S,N,E]`. A fully masked row is zero.
    """
    check_option_names(attention, options)
    return _run_with_options({"q": q, "k": k, "v": v}, return_lse=return_lse, **options)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Attention over sequences of any lengths, packed end to end.

    Args:
        q: `[query tokens,N,D]`.
        k: `[key tokens,H,D]`.
        v: `[key tokens,H,E]`.
        cu_seqlens_q: `[B+1]`, nondecreasing from 0: where each sequence starts. Rows after the last one give zeros.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: An upper bound on the query lengths, as a hint.
        max_seqlen_k: The same for the keys.
        return_lse: Also return the LSE, float32 `[N,query tokens]`.
        options: See `Options`.

    Returns:
        `[query tokens,N,E]`.
    """
    check_option_names(varlen_attention, options)
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    hint_q, hint_k = to_seqlen_hint("max_seqlen_q", max_seqlen_q), to_seqlen_hint("max_seqlen_k", max_seqlen_k)
    return _run_with_options(tensors, max_seqlen_q=hint_q, max_seqlen_k=hint_k, return_lse=return_lse, **options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor,
    block_table: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    indices: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Attention over a KV cache.

    Args:
        q: `[B,S,N,D]`, or `[tokens,N,D]` with `cu_seqlens_q`.
        k_cache: `[pages,page size,H,D]` with a `block_table`, else `[B,capacity,H,D]`. In q's dtype, float8_e4m3fn,
            int8, or uint8 for two 4-bit elements per byte.
        v_cache: Likewise, with head size E. For a latent cache, pass a view of `k_cache`'s leading columns.
        cache_seqlens: An int or `[B]`: the number of cached tokens, including the queries' own.
        block_table: `[B,max pages]`: each sequence's pages, in order.
        cu_seqlens_q: `[B+1]`: where each sequence's packed queries start.
        indices: `[B,S,K]` or `[tokens,K]`: each query's key positions. -1 is padding; a repeated key counts twice.
        k_scale: The dequantization scale of an 8-bit or 4-bit cache. Stored scales are laid out like the
            cache, with a last axis of G scale groups. A float8 cache may instead have a float or `[H]`.
        v_scale: Likewise; None means `k_scale`.
        return_lse: Also return the LSE, float32 `[B,N,S]` or `[N,tokens]`.
        options: See `Options`.

    Returns:
        q's shape, with head size E.
    """
    check_option_names(paged_attention, options)
    cache_seqlens = to_position_tensor("cache_seqlens", cache_seqlens, q)
    return _run_with_options(
        {"q": q, "k": k_cache, "v": v_cache, "cache_seqlens": cache_seqlens},
        cu_seqlens_q=cu_seqlens_q,
        block_table=block_table,
        indices=indices,
        k_scale=k_scale,
        v_scale=infer_v_scale_to_read(k_scale, k_cache, v_cache) if v_scale is None else v_scale,
        return_lse=return_lse,
        **options,
    )


def _run_with_options(tensors: Tensors, score_mod: Any = None, mask_mod: Any = None, **arguments: Any) -> Result:
    scalars = split_arguments(tensors, arguments)
    if score_mod is None and mask_mod is None:  # skipping one Python call is measurable on small inputs
        out, lse = run_attention(build_problem_from_options, tensors, *scalars)
    else:
        out, lse = run_attention_with_mods(score_mod, mask_mod, build_problem_from_options, tensors, *scalars)
    return out if lse is None else (out, lse)

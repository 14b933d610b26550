"""Converts between flash-attn's conventions for options and LSEs and those of `cann_bench.attention`."""

from typing import Any

import torch
from torch import Tensor


def convert_options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> dict[str, Any]:
    """Return the equivalent keyword arguments of `attention`, `varlen_attention` and `paged_attention`."""
    if return_attn_probs and dropout_p:
        raise ValueError(
            f"dropout_p must be 0 with return_attn_probs, got {dropout_p!r}: the dropout mask is never stored. "
            "For the LSE alone, pass return_lse=True to cann_bench.attention or cann_bench.varlen_attention"
        )
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be a pair of ints (left, right), got {window_size!r}") from None
    # flash-attn accepts a tensor, and any negative size as unbounded. `attention` rejects the other types.
    sides = [side.tolist() if isinstance(side, Tensor) else side for side in (left, right)]
    return {
        "dropout_p": dropout_p,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": tuple([max(side, -1) if isinstance(side, int) else side for side in sides]),
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "return_lse": bool(return_attn_probs),
    }


def get_causal_alibi_slopes(options: dict[str, Any], max_seqlen_k: int | Tensor) -> Tensor | None:
    """Return the float32 ALiBi slopes if flash-attn would select its causal kernel, and otherwise None or zeros.

    That kernel adds `slope * j` to a score instead of `-slope * (p - j)`. The softmax is the same, but the LSE of
    the query at position p is larger by `slope * p`.
    """
    left, right = options["window_size"]
    if options["alibi_slopes"] is None or not (options["causal"] or right == 0):
        return None
    slopes = options["alibi_slopes"].float()
    if left < 0:
        return slopes
    if isinstance(max_seqlen_k, Tensor):  # a branch on its value would synchronize with the device
        return slopes * (left >= max_seqlen_k)
    return slopes if left >= max_seqlen_k else None


def add_causal_alibi(lse: Tensor, slopes: Tensor, seqlens_k: int | Tensor) -> Tensor:
    """Add `slope * p` to `lse`, `[B,N,S]`, where p is each query's position."""
    if isinstance(seqlens_k, Tensor):
        seqlens_k = seqlens_k.reshape(-1, 1, 1)
    positions = torch.arange(-lse.shape[-1], 0, device=lse.device) + seqlens_k
    return lse + slopes[..., None] * positions


def add_varlen_causal_alibi(lse: Tensor, slopes: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    """Add `slope * p` to `lse`, `[N,tokens]`, where p is each query's position in its sequence."""
    token_idx = torch.arange(lse.shape[-1], device=lse.device)
    batch_idx = torch.searchsorted(cu_seqlens_q[1:-1].contiguous(), token_idx, right=True)
    positions = token_idx + (cu_seqlens_k.diff() - cu_seqlens_q[1:])[batch_idx]
    return lse + (slopes[batch_idx].T if slopes.ndim == 2 else slopes[:, None]) * positions


def mark_masked_rows(lse: Tensor) -> Tensor:
    """Replace the -inf LSE of each fully masked row with +inf, which is what flash-attn returns."""
    return lse.masked_fill(lse.isneginf(), torch.inf)

"""Applies the rotary embedding of `flash_attn_with_kvcache` to its queries and new keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_bench.integrations.flash_attn.validation import check_same_device, check_tensor, is_host_readable

_TABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_tables(cos: Any, sin: Any, q: Tensor, capacity: int) -> None:
    check_tensor("rotary_cos", cos, ("positions", "rotary_dim / 2"), _TABLE_DTYPES)
    check_tensor("rotary_sin", sin, cos.shape, _TABLE_DTYPES)
    check_same_device(q, "rotary_cos", cos)
    check_same_device(q, "rotary_sin", sin)
    if cos.shape[0] < max(capacity, 1) or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have a row for each of the cache's {capacity} positions, and at most half as many "
            f"columns as the head size of {q.shape[-1]}; got shape {list(cos.shape)}"
        )


def apply_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, interleaved: bool, increment_q: bool
) -> tuple[Tensor, Tensor]:
    """Rotate key i to position `offsets + i`, and query i to `offsets + i` if `increment_q`, else to `offsets`."""
    start = offsets.reshape(-1, 1) if isinstance(offsets, Tensor) else torch.full((1, 1), offsets, device=q.device)
    num_q_positions, seqlen_k = q.shape[1] if increment_q else 1, k.shape[1]
    k_positions = start + torch.arange(seqlen_k, device=q.device)
    rotate_keys = _get_rotation(k_positions, cos, sin, interleaved)
    if num_q_positions == seqlen_k:
        return rotate_keys(q), rotate_keys(k)

    # The tables cover every position of the cache, but with more queries than keys a query may lie beyond it.
    q_positions = start + torch.arange(num_q_positions, device=q.device)
    if is_host_readable(q_positions) and (max_pos := int(q_positions.max())) >= cos.shape[0]:
        raise ValueError(f"rotary_cos has {cos.shape[0]} rows, but cache_seqlens puts a query at position {max_pos}")
    q = _get_rotation(q_positions, cos, sin, interleaved)(q)
    return q.masked_fill(q_positions[..., None, None] >= cos.shape[0], torch.nan), rotate_keys(k)


def _get_rotation(positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Callable[[Tensor], Tensor]:
    """Return a function that maps channel pairs `(a, b)` to `(a cos - b sin, b cos + a sin)` in float32, and rounds."""
    # An out-of-range index would trigger a device-side assert. The callers reject such a token or set it to NaN.
    indices = positions.clamp(0, cos.shape[0] - 1).unsqueeze(-1)  # broadcasts over the heads
    cos, sin = cos[indices].float(), sin[indices].float()
    pair_dim = -1 if interleaved else -2  # the dimension of size 2 in the view [pairs, 2] or [2, pairs]
    rotary_dim, cos, signed_sin = 2 * cos.shape[-1], cos.unsqueeze(pair_dim), torch.stack([-sin, sin], pair_dim)

    def rotate_channels(x: Tensor) -> Tensor:
        pairs = x[..., :rotary_dim].unflatten(-1, signed_sin.shape[-2:])
        rotated = torch.addcmul(pairs * cos, pairs.flip(pair_dim), signed_sin).flatten(-2).to(x.dtype)
        return rotated if rotary_dim == x.shape[-1] else torch.cat([rotated, x[..., rotary_dim:]], dim=-1)

    return rotate_channels

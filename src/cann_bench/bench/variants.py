"""This module defines attention variants as `score_mod` and `mask_mod` functions, whose windows scale with `kv_len`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench.bench.workloads import Case

_NEIGHBORHOOD_SIZE = 13  # tokens along each axis
_DILATION = 4
_SOFTCAP = 30.0
_MAX_BIAS_DISTANCE = 128  # more distant keys share one learned bias


class AttentionVariant(NamedTuple):
    score_mod: Any = None
    mask_mod: Any = None
    builtin_options: dict[str, Any] | None = None  # the equivalent options of `attention`
    parameters: tuple[Tensor, ...] = ()  # the trainable tensors that the functions capture

    def remap_indices(self, batch_idx: int, head_idx: Tensor, query_idx: Tensor) -> dict[str, Any]:
        """Return the options that apply this variant to a q that was gathered at these indices."""

        def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return self.score_mod(score, b + batch_idx, head_idx[h], query_idx[q_idx], kv_idx)

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return self.mask_mod(b + batch_idx, head_idx[h], query_idx[q_idx], kv_idx)

        return {"score_mod": self.score_mod and score_mod, "mask_mod": self.mask_mod and mask_mod, "q_offset": 0}


def make_document_offsets(seqlen: int, fraction: float) -> Tensor:
    """Return the `cu_seqlens` of documents that total `seqlen` tokens. Each takes `fraction` of the remainder."""
    offsets = [0]
    while offsets[-1] < seqlen:
        offsets.append(offsets[-1] + max(1, int(fraction * (seqlen - offsets[-1]))))
    return torch.tensor(offsets)


def _mask_causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return kv_idx <= q_idx


def _make_sliding_window(case: Case) -> AttentionVariant:
    window = case.kv_len // 16
    return AttentionVariant(
        mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx <= window),
        builtin_options={"window_size": (window, 0)},
    )


def _make_dilated_window(case: Case) -> AttentionVariant:
    window = case.kv_len // 16

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        distance = (q_idx - kv_idx).abs()
        return (distance <= window) & (distance % _DILATION == 0)

    return AttentionVariant(mask_mod=mask_mod)


def _make_document_mask(case: Case) -> AttentionVariant:
    doc_id = torch.repeat_interleave(make_document_offsets(case.kv_len, 0.2).diff())
    return AttentionVariant(mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (doc_id[q_idx] == doc_id[kv_idx]))


def _make_prefix_lm(case: Case) -> AttentionVariant:
    prefix_len = case.kv_len // 4
    return AttentionVariant(mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < prefix_len))


def _make_neighborhood(case: Case) -> AttentionVariant:
    grid_width, radius = 1 << case.kv_len.bit_length() // 2, _NEIGHBORHOOD_SIZE // 2

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        dy, dx = q_idx // grid_width - kv_idx // grid_width, q_idx % grid_width - kv_idx % grid_width
        return (dy.abs() <= radius) & (dx.abs() <= radius)

    return AttentionVariant(mask_mod=mask_mod)


def _apply_softcap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return _SOFTCAP * torch.tanh(score / _SOFTCAP)


def _make_alibi(case: Case) -> AttentionVariant:
    slopes = torch.exp2(-8 * torch.arange(1, case.q_heads + 1) / case.q_heads)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + slopes[h] * (kv_idx - q_idx)

    return AttentionVariant(score_mod, _mask_causal, {"causal": True, "alibi_slopes": slopes})


def _make_learned_bias(case: Case) -> AttentionVariant:
    bias_table = torch.randn(case.q_heads, 2 * _MAX_BIAS_DISTANCE + 1, generator=torch.Generator().manual_seed(0))

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        distance = (kv_idx - q_idx).clamp(-_MAX_BIAS_DISTANCE, _MAX_BIAS_DISTANCE)
        return score + bias_table[h, distance + _MAX_BIAS_DISTANCE]

    return AttentionVariant(score_mod, parameters=(bias_table,))


VARIANTS: dict[str, Callable[[Case], AttentionVariant]] = {
    "causal": lambda case: AttentionVariant(mask_mod=_mask_causal, builtin_options={"causal": True}),
    "window": _make_sliding_window,
    "dilated": _make_dilated_window,
    "documents": _make_document_mask,
    "prefix": _make_prefix_lm,
    "neighbourhood": _make_neighborhood,
    "softcap": lambda case: AttentionVariant(_apply_softcap, _mask_causal, {"causal": True, "softcap": _SOFTCAP}),
    "alibi": _make_alibi,
    "learned": _make_learned_bias,
}

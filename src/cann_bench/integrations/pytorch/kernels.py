"""Our kernels for PyTorch's attention ops. Each takes the arguments of its op."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled  # despite the name, it also applies to CPUs
from torch.nn import Parameter
from torch.nn.functional import linear

from cann_bench.api.general import attention, varlen_attention
from cann_bench.api.options import build_problem_from_options
from cann_bench.api.sdpa import collapse_broadcast_axes, pytorch_would_fuse, scaled_dot_product_attention
from cann_bench.integrations.pytorch import compiled
from cann_bench.runtime.calls import run_attention
from cann_bench.runtime.internals import (
    FUSED_ATTENTION,
    FUSED_LAYER,
    UNFUSED_ATTENTION,
    has_saved_tensor_hooks,
    is_intercepted,
)
from cann_bench.spec.formats import FLOAT_DTYPES

FALLBACK_ERRORS = TypeError, ValueError, NotImplementedError
"""The errors with which our kernels reject a call. PyTorch's kernel then runs it, or raises its own error."""
_MASKING_BIAS = -9000.0  # the weakest in common use is -10,000, which bfloat16 rounds
_PLAIN_TYPES = {Tensor, Parameter, type(None)}


class KernelOverride(NamedTuple):
    op: Any
    dispatch_keys: tuple[str, ...]
    kernel: Callable[..., Any]
    counts_fallbacks: bool = True  # False if a rejected call goes on to another override, which counts it


def _run_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Run SDPA above autograd. Modes and subclasses know only PyTorch's ops, so they take `_run_fused_attention`."""
    if not flash_sdp_enabled():
        raise NotImplementedError("sdpa_kernel has ruled out fused kernels")
    is_training = torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad or getattr(attn_mask, "requires_grad", False)
    )
    # Checkpointing repeats a call, perhaps without the mode that saw it first. Both runs must use the same dropout mask
    # and save the same tensors, so a mode that only monitors ops must not decide whose kernel runs.
    must_be_repeatable = dropout_p > 0 or (is_training and has_saved_tensor_hooks())
    has_subclass = not {type(query), type(key), type(value), type(attn_mask)} <= _PLAIN_TYPES
    needs_pytorch_op = has_subclass or is_intercepted(ignore_monitoring_modes=must_be_repeatable)
    if needs_pytorch_op and not (is_training and compiled.claim_compiled_graph()):
        raise NotImplementedError("a tracer, mode, transform or tensor subclass needs PyTorch's own op")
    out = scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    if not pytorch_would_fuse(query, key, value, attn_mask, dropout_p, enable_gqa):
        return out.contiguous()
    # PyTorch's fused result is laid out like the query, and ours always has the batch outermost.
    batch_stride, head_stride, token_stride, _ = query.stride()
    if batch_stride > 0 and (batch_stride < head_stride or batch_stride < token_stride) and query.shape[0] > 1:
        return torch.empty_like(query).copy_(out)
    return out


def _run_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the fused op below autograd. PyTorch's backward pass may read the outputs, and graphs check their strides."""
    if dropout_p:
        raise NotImplementedError("this op has no dropout")
    out = torch.empty_like(query)
    q, k, v, o = (tensor.detach().transpose(1, 2) for tensor in (query, key, value, out))
    mask = None if attn_mask is None else attn_mask.detach()
    _, lse = attention(q, k, v, mask=mask, causal=is_causal, q_offset=0, softmax_scale=scale, out=o, return_lse=True)
    # PyTorch's LSE has its heads innermost, and is 0 for a fully masked row.
    return out, lse.nan_to_num_(torch.nan, torch.inf, 0.0).mT.contiguous().mT


def _run_fused_layer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    """Run the self-attention fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""
    if need_weights or not (query is key is value) or query.dim() != 3 or query.dtype not in FLOAT_DTYPES:
        raise NotImplementedError("only self-attention with need_weights=False is supported")
    if not query.is_nested:
        qkv = linear(query, in_weight, in_bias)
        q, k, v = qkv.view(*query.shape[:2], 3, num_heads, embed_dim // num_heads).unbind(2)
        tensors = {"q": q, "k": k, "v": v}
        if mask is not None:
            tensors["mask"] = _make_keep_mask(mask, mask_type)
        out, _ = run_attention(build_problem_from_options, tensors)  # skips the cost of parsing `attention`'s options
        return linear(out.flatten(2), out_weight, out_bias), None

    # `nn.TransformerEncoder` nests a padded batch.
    if mask is not None:
        raise NotImplementedError("a nested batch has no mask")
    sequences = query.unbind()
    seqlens = [len(sequence) for sequence in sequences]
    cu_seqlens = torch.tensor([0, *accumulate(seqlens)], device=query.device)
    q, k, v = linear(torch.cat(sequences), in_weight, in_bias).unflatten(1, (3, num_heads, -1)).unbind(1)
    out = linear(varlen_attention(q, k, v, cu_seqlens, cu_seqlens).flatten(1), out_weight, out_bias)
    return torch.nested.as_nested_tensor(out.split(seqlens)), None


def _make_keep_mask(mask: Tensor, mask_type: int | None) -> Tensor:
    """Return which keys are unmasked. The fast path masks wherever `mask` is nonzero. `mask_type` 1 is `[B,T]`."""
    mask = collapse_broadcast_axes(mask[:, None, None] if mask_type == 1 else mask)
    keep_mask = mask == 0
    if mask.is_floating_point() and not (keep_mask | (mask <= _MASKING_BIAS)).all():
        raise NotImplementedError("PyTorch's fast and slow paths treat a finite bias in mask differently")
    return keep_mask


def _reject_unfused_attention(*arguments: Any, **keywords: Any) -> None:
    raise NotImplementedError("this override only counts calls that are nested or that `_run_sdpa` rejected")


_DENSE, _NESTED = ("CPU", "AutogradCPU"), ("NestedTensorCPU", "AutogradNestedTensor")
OVERRIDES = (
    KernelOverride(torch.ops.aten.scaled_dot_product_attention.default, _DENSE, _run_sdpa, counts_fallbacks=False),
    KernelOverride(FUSED_ATTENTION, ("CPU",), _run_fused_attention),
    KernelOverride(FUSED_LAYER, ("CPU", "NestedTensorCPU"), _run_fused_layer),
    KernelOverride(UNFUSED_ATTENTION, _DENSE + _NESTED, _reject_unfused_attention),
)

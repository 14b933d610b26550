"""Implements the attention function that a model's layers call."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cann_bench.integrations.transformers import latent, lazy_mask, paged
from cann_bench.integrations.transformers.packed import LayerCall, separate_documents
from cann_bench.integrations.transformers.quantised_layer import DISABLE_HINT, get_cache_view
from cann_bench.integrations.transformers.quantized_attention import attend_to_quantized_cache
from cann_bench.runtime.calls import run_attention
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem
from cann_bench.spec.window import CAUSAL, FULL_WINDOW, Window

_UNSUPPORTED_OPTIONS = {
    "output_attentions": "fused attention never stores its probabilities",
    "sinks": "sinks must be per head, as in s_aux, not per token",
    "block_indices": "the model leaves its key selection to a block-sparse kernel",
}


def raise_unsupported(option: str) -> NoReturn:
    raise ValueError(
        f"cann_bench does not support {option}: {_UNSUPPORTED_OPTIONS[option]}. "
        "Load the model with attn_implementation='eager', or call its set_attn_implementation('eager')"
    )


def attention_forward(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Return the contiguous `[B,S,N,E]` attention output for a `[B,N,S,D]` `query`, as `AttentionInterface` requires.

    `key` and `value` are tensors, or proxies for a latent, paged or quantized cache. `attention_mask` already includes
    the `sliding_window` and top-k `indices` in `kwargs`, but may lack the boundaries of packed documents.
    """
    for name in _UNSUPPORTED_OPTIONS:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise_unsupported(name)

    softcap, is_latent = softcap or 0.0, isinstance(key, tuple)  # see `latent.override_expand_kv`
    key, value = key if is_latent else (key, value)
    if isinstance(key, paged.PagedStep):
        if attention_mask is not None or position_bias is not None:
            raise paged.make_batching_error(module, "it has a mask or a position bias of its own")
        options = {"softmax_scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
        return paged.attend_to_pages(module, query, key, is_latent, options), None

    view = None if isinstance(key, Tensor) else get_cache_view(key, value)
    if view is not None and is_latent and not latent.can_absorb(module.kv_b_proj):
        raise ValueError(
            "a quantized latent cache is never expanded, so kv_b_proj must be a plain nn.Linear: "
            f"merge its adapter, or {DISABLE_HINT}"
        )
    batch_size, q_length, kv_length = key.shape[0], query.shape[2], key.shape[2]

    if attention_mask is not None:
        pattern = lazy_mask.get_pattern(attention_mask)
    else:
        pattern = _infer_pattern(module, q_length, kv_length, is_causal, kwargs.get("sliding_window"))
    window, q_offset, is_lazy = pattern.window, pattern.q_offset, lazy_mask.has_pattern(attention_mask)
    token_count = lazy_mask.get_base_mask(attention_mask).shape[2] if is_lazy else q_length
    call = LayerCall(batch_size, q_length, kv_length, token_count, pattern, is_lazy)
    allow_varlen = position_bias is None and (view is None or view.quantized is None)
    mask, cu_seqlens = separate_documents(module, call, kwargs, allow_varlen)
    if position_bias is not None and mask is not None:
        position_bias = position_bias.where(mask, -torch.inf) if mask.dtype == torch.bool else position_bias + mask
    mask = mask if position_bias is None else position_bias
    extras = {name: tensor for name, tensor in (("mask", mask), ("sinks", s_aux)) if tensor is not None}

    if view is not None and view.quantized is not None:
        settings = Settings(query.shape[3] ** -0.5 if scaling is None else scaling, softcap, window, dropout_p=dropout)
        return attend_to_quantized_cache(module, query, view, extras, settings, int(q_offset)), None
    if view is not None:
        view.layer.start_quantizing(pattern.mask, is_latent)  # for the next call: this one reads unquantized tokens
        key, value = view.tail

    if is_latent:
        tensors, value_weight = latent.build_operands(module, query, key, value)
    else:
        if query.shape[0] != batch_size:  # learned queries are broadcast over the batch
            query = query.expand(batch_size, -1, -1, -1)
        tensors, value_weight = {"q": query, "k": key, "v": value}, None

    if cu_seqlens:
        tensors = {name: tensor.transpose(1, 2).flatten(0, 1) for name, tensor in tensors.items()} | cu_seqlens
        out = run_attention(_build_call_problem, tensors | extras, scaling, softcap, window, None, dropout)[0]
        out = out.unflatten(0, (batch_size, q_length)).transpose(1, 2)
    else:
        if isinstance(q_offset, Tensor):
            extras["q_offsets"], q_offset = q_offset, 0
        out = run_attention(_build_call_problem, tensors | extras, scaling, softcap, window, q_offset, dropout)[0]
    if value_weight is not None:
        out = latent.project_values(out, value_weight)
    return out.transpose(1, 2).contiguous(), None


def _infer_pattern(
    module: nn.Module, q_length: int, kv_length: int, is_causal: bool | None, sliding_window: object
) -> lazy_mask.MaskPattern:
    """Return the pattern of a call without a mask. Causality is then top-left, but a single query follows every key."""
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return lazy_mask.MaskPattern()
    if isinstance(sliding_window, int) and sliding_window > 0:
        return lazy_mask.MaskPattern(None, Window(sliding_window - 1, 0), 0 if q_length > 1 else kv_length - 1)
    return lazy_mask.MaskPattern(None, CAUSAL if q_length > 1 else FULL_WINDOW)


def _build_call_problem(
    tensors: Tensors, scale: float | None, softcap: float, window: Window, q_offset: int | None, dropout_p: float
) -> Problem:
    is_dense = "cu_seqlens_q" not in tensors
    settings = Settings(scale, softcap, window, q_offset, dropout_p=dropout_p, heads_first=is_dense)
    problem = build_problem(tensors, settings)
    return problem.match_layout(tensors["q"]) if is_dense else problem

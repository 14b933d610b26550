"""Attends to a cache layer's quantized tokens and to its unquantized tail, and merges the two results by their LSEs."""

from typing import Any

import torch
from torch import Tensor, nn

from cann_bench.integrations.transformers import latent
from cann_bench.integrations.transformers.quantised_layer import CacheView, disable_compilation
from cann_bench.integrations.transformers.quantized_kv import rotate_rows
from cann_bench.runtime.calls import build_problem_from_fields, run_attention
from cann_bench.runtime.merging import merge_partials
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import Tensors


@disable_compilation
def attend_to_quantized_cache(
    module: nn.Module, query: Tensor, view: CacheView, tensors: Tensors, settings: Settings, q_offset: int
) -> Tensor:
    """Return the `[B,S,N,E]` output for a `[B,N,S,D]` `query`. `tensors` has the mask and the sinks, if any."""
    if not view.quantized.is_latent:
        return _attend_and_merge(view, tensors | {"q": query.transpose(1, 2)}, settings, q_offset)
    q, q_rope, value_weight = latent.absorb_key_weight(module, query)
    queries = {"q": q.transpose(1, 2), "q_rope": q_rope.transpose(1, 2)}
    out = _attend_and_merge(view, tensors | queries, settings, q_offset)
    return latent.project_values(out.transpose(1, 2), value_weight).transpose(1, 2).contiguous()


def _attend_and_merge(view: CacheView, tensors: Tensors, settings: Settings, q_offset: int) -> Tensor:
    """Return the output for the `[B,S,N,D]` queries in `tensors`, in the same layout."""
    kv, q = view.quantized, tensors["q"]
    mean = kv.per_sequence.get("mean")
    quantized = tensors | kv.get_operands(view.kv_offset) | {"q": rotate_rows(q).to(q.dtype)}
    # Centering shifts all scores of a row equally. Softmax is invariant to that, but a soft cap and a sink are not.
    if mean is not None and (settings.softcap or "sinks" in tensors):
        quantized |= {"q_rope": q, "k_rope": mean.expand(-1, quantized["k"].shape[1], -1, -1)}
        mean = None
    if not view.tail:
        return _attend_quantized(quantized, kv.is_latent, view.kv_length, settings, q_offset)[0].to(q.dtype)

    first_token = kv.per_sequence["first_key"], kv.per_sequence["first_value"]
    k, v = (torch.cat(pair, 2).transpose(1, 2) for pair in zip(first_token, view.tail, strict=True))
    unquantized = tensors | ({"k": k, "v": k, "k_rope": v} if kv.is_latent else {"k": k, "v": v})
    tail_start = view.kv_length - view.tail[0].shape[2]
    # The first token's copy is at `tail_start - 1`, so every query's window must cover that index and the true one.
    covers_copy = q_offset + settings.window.right >= tail_start - 1
    movable = range(max(q_offset + q.shape[1] - 1 - settings.window.left, 0) if covers_copy else tail_start, tail_start)
    first_index = kv.per_sequence["first_position"] - view.kv_offset
    quantized["mask"], unquantized["mask"] = _split_mask(tensors.get("mask"), first_index, movable, view.kv_length)
    quantized.pop("sinks", None)  # only one of the two calls may count the sinks

    settings = settings._replace(out_dtype=torch.float32, return_lse=True)
    tail_settings = settings._replace(q_offset=q_offset - (tail_start - 1))
    if mean is not None:  # halve the keys and double the softmax scale, since `k - mean` can overflow float16
        unquantized["k"] = torch.sub(k / 2, mean, alpha=0.5)
        scale = q.shape[-1] ** -0.5 if settings.softmax_scale is None else settings.softmax_scale
        tail_settings = tail_settings._replace(softmax_scale=2 * scale)
    quantized_state: Any = _attend_quantized(quantized, kv.is_latent, tail_start, settings, q_offset)
    tail_state: Any = run_attention(build_problem_from_fields, unquantized, *tail_settings)
    outs, lses = zip(quantized_state, tail_state, strict=True)
    return merge_partials(outs, lses)[0].to(q.dtype)


def _attend_quantized(
    tensors: Tensors, is_latent: bool, kv_length: int, settings: Settings, q_offset: int
) -> tuple[Tensor, Tensor | None]:
    """Return the output and LSE over the first `kv_length` slots. Positions are tensors, so steps share one plan."""
    q = tensors["q"]
    tensors = tensors | {"cache_seqlens": torch.full((), kv_length, device=q.device)}
    if q_offset != kv_length - q.shape[1]:
        tensors["q_offsets"] = torch.full((), q_offset, device=q.device)
    if not is_latent:
        return run_attention(build_problem_from_fields, tensors, *settings)
    # The values are the rotated keys. Rotation can take an element out of the range of `q.dtype`, and so can the
    # quantization error after the inverse rotation.
    out, lse = run_attention(build_problem_from_fields, tensors, *settings._replace(out_dtype=torch.float32))
    return rotate_rows(out).clamp(torch.finfo(q.dtype).min, torch.finfo(q.dtype).max), lse


def _split_mask(mask: Tensor | None, first_index: Tensor, movable: range, kv_length: int) -> tuple[Tensor, Tensor]:
    """Return the quantized and the unquantized tokens' masks. Key `first_index` goes to the second if in `movable`."""
    key_indices = torch.arange(kv_length, device=first_index.device)
    if mask is None:
        mask = torch.ones_like(key_indices, dtype=torch.bool)
    is_moved = (key_indices == first_index) & (first_index >= movable.start) & (first_index < movable.stop)
    mask_value = False if mask.dtype == torch.bool else -torch.inf
    remaining, first_column = mask.where(~is_moved, mask_value), mask.where(is_moved, mask_value).amax(3, keepdim=True)
    return remaining, torch.cat([first_column, remaining[..., movable.stop :]], 3)

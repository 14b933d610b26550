"""Restricts a layer's attention to each document of a packed batch: by `varlen_attention`, or else by a mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cann_bench.integrations.transformers import documents
from cann_bench.integrations.transformers.lazy_mask import MaskPattern
from cann_bench.runtime.onnx import is_exporting_to_onnx
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.window import FULL_WINDOW


class LayerCall(NamedTuple):
    """Holds the sizes and the mask of one call of an attention layer."""

    batch_size: int
    q_length: int
    kv_length: int
    token_count: int  # the model's input length; more than `q_length` in Gemma 4 layers that keep only the last queries
    pattern: MaskPattern
    is_lazy: bool  # `pattern` describes Transformers' own mask, and not the user's or the model's


def separate_documents(
    module: nn.Module, call: LayerCall, kwargs: Mapping[str, Any], allow_varlen: bool
) -> tuple[Tensor | None, Tensors]:
    """Return the mask and the `cu_seqlens` tensors that add the boundaries in `kwargs` to the pattern of `call`.

    There are `cu_seqlens` only with `allow_varlen`, and then no mask. They index the flattened batch.
    """
    pattern, cu_seqlens_q = call.pattern, kwargs.get("cu_seq_lens_q")
    document_ids = _select_document_ids(call, kwargs) if cu_seqlens_q is None else None
    if cu_seqlens_q is None and document_ids is None:
        return pattern.mask, {}

    allow_varlen = allow_varlen and not is_exporting_to_onnx()
    cu_seqlens_k = kwargs.get("cu_seq_lens_k")
    if _is_cross_attention(module) or (call.kv_length != call.q_length and not call.is_lazy and pattern.mask is None):
        if cu_seqlens_q is None or cu_seqlens_k is None:
            return pattern.build_mask(), {}
        return _separate_sequences(call, cu_seqlens_q, cu_seqlens_k, allow_varlen)
    if call.kv_length != call.q_length and not call.is_lazy:
        return pattern.mask, {}  # the keys' token indices are unknown, as for compressed keys

    has_no_past = not isinstance(pattern.q_offset, Tensor) and pattern.q_offset == 0
    allow_varlen = allow_varlen and call.kv_length == call.q_length and has_no_past
    if cu_seqlens_q is not None:
        _check_cu_seqlens("cu_seq_lens_q", cu_seqlens_q, call.batch_size, call.token_count, call.batch_size == 1)
        if allow_varlen and pattern.mask is None:
            cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
            return None, {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        sequence_ids = documents.expand_cu_seqlens(cu_seqlens_q, call.batch_size, call.token_count)
        document_ids = sequence_ids - sequence_ids[:, :1]
    assert document_ids is not None
    if document_ids.shape[1] != call.token_count:
        return pattern.build_mask(), {}  # the layer attends over something other than the tokens, such as patches

    document_ids = document_ids.expand(call.batch_size, -1)
    has_padding_only = pattern.mask is None or (call.is_lazy and pattern.mask.shape[2] == 1)
    if allow_varlen and has_padding_only and documents.can_read_values(document_ids):
        is_real = None if pattern.mask is None else pattern.mask[:, 0, 0]
        cu_seqlens = documents.compute_cu_seqlens(document_ids, is_real)
        if cu_seqlens is not None:
            return None, {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return _build_document_mask(call, document_ids), {}


def _separate_sequences(
    call: LayerCall, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, allow_varlen: bool
) -> tuple[Tensor | None, Tensors]:
    """Return what `separate_documents` does, for keys that have boundaries of their own in `cu_seqlens_k`."""
    _check_cu_seqlens("cu_seq_lens_q", cu_seqlens_q, call.batch_size, call.q_length, allow_padding=False)
    _check_cu_seqlens("cu_seq_lens_k", cu_seqlens_k, call.batch_size, call.kv_length, allow_padding=False)
    if allow_varlen and call.pattern.mask is None:
        return None, {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    query_ids = documents.expand_cu_seqlens(cu_seqlens_q, call.batch_size, call.q_length)
    key_ids = documents.expand_cu_seqlens(cu_seqlens_k, call.batch_size, call.kv_length)
    return _restrict_mask(call.pattern.mask, query_ids[:, None, :, None] == key_ids[:, None, None]), {}


def _is_cross_attention(module: nn.Module) -> bool:
    """Return whether the keys of `module` are another sequence's. Transformers has no single attribute for it."""
    if getattr(module, "is_cross_attention", False) or "CrossAtt" in type(module).__name__:
        return True
    config = getattr(module, "config", None)
    is_in_decoder = getattr(module, "is_decoder", False) or getattr(config, "is_decoder", False)
    return bool(is_in_decoder) and not getattr(module, "is_causal", True)


def _check_cu_seqlens(name: str, cu_seqlens: Tensor, batch_size: int, length: int, allow_padding: bool) -> None:
    """Raise unless `cu_seqlens` delimits `batch_size` rows of `length` tokens, or fewer with `allow_padding`."""
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"{name} must have shape [documents + 1], got {list(cu_seqlens.shape)}")
    if not (cu_seqlens.is_cpu and documents.can_read_values(cu_seqlens)):  # a read would stall an accelerator
        return
    boundaries, token_count = cu_seqlens.tolist(), batch_size * length
    has_valid_end = boundaries[-1] == token_count or (allow_padding and boundaries[-1] < token_count)
    if boundaries[0] != 0 or boundaries != sorted(boundaries) or not has_valid_end:
        raise ValueError(
            f"{name} must increase from 0 to the layer's {token_count} tokens ({batch_size} rows of {length}), "
            f"got {cu_seqlens}"
        )


def _select_document_ids(call: LayerCall, kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the document ids from the most explicit of `seq_idx`, the pattern and `position_ids`, or None."""
    if (seq_idx := kwargs.get("seq_idx")) is not None:
        return (seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)).long().cumsum(1)  # counts label changes
    packing = kwargs.get(documents.PACKING_KEYWORD)
    if packing is not None and not packing.has_position_ids:
        return None  # under a tracer, Transformers reports even default positions as packed
    if call.pattern.document_ids is not None:
        return call.pattern.document_ids
    if packing is not None:
        return packing.document_ids
    position_ids = kwargs.get("position_ids")
    if not call.is_lazy or position_ids is None or call.q_length == 1 or position_ids.shape[1:] != (call.q_length,):
        return None
    return documents.find_document_ids(position_ids, _find_real_tokens(call))


def _find_query_indices(call: LayerCall, device: torch.device) -> Tensor:
    """Return the index of each query's own key, `[B or 1,S]`."""
    mask, offset = call.pattern.mask, call.pattern.q_offset
    if call.is_lazy and mask is not None and call.pattern.window == FULL_WINDOW:
        # A dense mask has no offset, and a static cache has unused slots after the last query's key.
        last_key_index = (mask[:, :, -1] * torch.arange(call.kv_length, device=device)).max()
        offset = (last_key_index - (call.q_length - 1)).clamp(min=0)
    elif isinstance(offset, Tensor):
        offset = offset[:, None]
    return torch.arange(call.q_length, device=device)[None] + offset


def _find_real_tokens(call: LayerCall) -> Tensor | None:
    """Return which queries under a lazy mask are not padding, `[B,S]`: those that attend to their own key."""
    if (mask := call.pattern.mask) is None:
        return None
    query_indices = _find_query_indices(call, mask.device).expand(call.batch_size, -1)
    return mask[:, 0].expand(call.batch_size, call.q_length, -1).gather(2, query_indices[..., None])[..., 0]


def _build_document_mask(call: LayerCall, document_ids: Tensor) -> Tensor:
    """Return the mask of `call` without other documents' keys. Cached keys belong to a row's first document."""
    query_indices = _find_query_indices(call, document_ids.device)
    key_indices = torch.arange(call.kv_length, device=document_ids.device)
    first_token_index = query_indices[:, -1:] - (call.token_count - 1)
    key_token_indices = (key_indices - first_token_index).clamp(0, call.token_count - 1).expand(call.batch_size, -1)

    def match_labels(labels: Tensor) -> Tensor:
        query_labels = labels[:, None, call.token_count - call.q_length :, None]
        return query_labels == labels.gather(1, key_token_indices)[:, None, None]

    mask, chunk_size = call.pattern.mask, call.pattern.chunk_size
    if chunk_size is not None and mask is not None:
        # Transformers counted the chunks from the row's first token, and each document must count from its own.
        first_tokens = torch.searchsorted(document_ids.contiguous(), document_ids.contiguous())
        chunk_ids = (torch.arange(call.q_length, device=mask.device) - first_tokens) // chunk_size
        is_causal = key_indices <= query_indices[:, None, :, None]
        is_real: Any = _find_real_tokens(call)
        in_chunk = match_labels(chunk_ids) & is_causal & is_real.gather(1, key_token_indices)[:, None, None]
        mask = mask.where(document_ids[:, None, :, None] == 0, in_chunk)
    return _restrict_mask(mask, match_labels(document_ids))


def _restrict_mask(mask: Tensor | None, is_unmasked: Tensor) -> Tensor:
    """Return a bool or additive `mask` that also masks the pairs where `is_unmasked` is False."""
    if mask is None:
        return is_unmasked
    return mask & is_unmasked if mask.dtype == torch.bool else mask.where(is_unmasked, -torch.inf)

"""Converts Transformers' mask functions to a window and a padding mask, or else to a dense bool mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from cann_bench.integrations.transformers.documents import can_read_values
from cann_bench.integrations.transformers.internals import read_closure
from cann_bench.integrations.transformers.lazy_mask import MaskPattern, create_lazy_mask
from cann_bench.spec.window import CAUSAL, FULL_WINDOW, Window

_BOOL_MASK_MODEL_TYPES = ("nemotron_asr_streaming_encoder",)  # these would invert an additive mask


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor:
    """Return the mask for `AttentionMaskInterface`. It is never None, since attention would have to infer causality."""
    window = _match_window(mask_function, kv_offset + kv_length, **hints)
    if window is None and (packed_pattern := _match_packed_mask(mask_function, kv_length, hints)) is not None:
        pattern = packed_pattern
    elif window is None:
        is_chunked = hints.get("allow_is_causal_skip") and _is_chunk_size(hints.get("local_size"), hints.get("config"))
        hints |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
        arguments: Any = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
        dense_mask: Any = masking_utils.sdpa_mask(*arguments, **hints)
        if getattr(hints.get("config"), "model_type", None) in _BOOL_MASK_MODEL_TYPES:
            return dense_mask
        if q_length == 1:  # padding changes the strides, which a compiled decoding step is specialized on
            dense_mask = dense_mask.clone(memory_format=torch.contiguous_format)
        pattern = MaskPattern(dense_mask, chunk_size=hints["local_size"] if is_chunked else None)
    else:
        offset = q_offset - kv_offset  # also a snapshot: a static cache advances its tensor in place
        offsets = offset.expand(batch_size) if isinstance(offset, Tensor) else offset
        padding = _build_padding_mask(attention_mask, kv_length, kv_offset)
        # Transformers forbids skipping the mask in a static cache's decode step, so one graph handles any padding.
        if q_length == 1 and window == CAUSAL and not hints.get("allow_is_causal_skip", True):
            is_real = torch.ones(batch_size, 1, 1, kv_length, dtype=torch.bool, device=device)
            padding = is_real if padding is None else is_real.copy_(padding)
        pattern = MaskPattern(padding, window, offsets)
    return create_lazy_mask(pattern, (batch_size, 1, q_length, kv_length), dtype, device)


def _match_packed_mask(mask_function: Any, kv_length: int, hints: dict[str, Any]) -> MaskPattern | None:
    """Return the pattern of a `mask_function` that is one window within each document, or None for any other.

    Transformers passes the document ids only inside this closure, and only without padding or a cache.
    """
    terms = read_closure(mask_function, "and_mask", "mask_functions")
    if hints.get("use_vmap") or terms is None or len(terms) != 2:  # `use_vmap` marks a model's custom mask function
        return None
    document_ids = read_closure(terms[1], "inner_mask", "packed_sequence_mask")
    base_function = read_closure(terms[0], "inner_mask", "mask_function")
    if document_ids is None or base_function is None or document_ids.shape[1] != kv_length:
        return None
    # The bidirectional builders are the only ones that pass `allow_is_bidirectional_skip`.
    skip_flag = "allow_is_bidirectional_skip" if "allow_is_bidirectional_skip" in hints else "allow_is_causal_skip"
    window = _match_window(base_function, kv_length, **(hints | {skip_flag: True}))
    return None if window is None else MaskPattern(window=window, document_ids=document_ids)


def _is_chunk_size(local_size: int | None, config: Any) -> bool:
    return local_size is not None and local_size == getattr(config, "attention_chunk_size", None)


def _match_window(
    mask_function: Callable,
    kv_end: int,
    config: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Window | None:
    """Return the window that is equivalent to `mask_function`, or None if none is known to be."""
    if mask_function is masking_utils.causal_mask_function:
        return CAUSAL
    if mask_function is masking_utils.bidirectional_mask_function:
        return FULL_WINDOW
    # The rest are closures. A skip flag is set only if the mask is just the window or chunk of `local_size`.
    if local_size is not None and _is_chunk_size(local_size, config):
        in_first_chunk = not is_tracing() and kv_end <= local_size
        return CAUSAL if allow_is_causal_skip and in_first_chunk else None
    window_size = getattr(config, "sliding_window", None)
    if window_size is None or local_size != window_size:
        return None
    if allow_is_causal_skip and window_size > 0:
        return Window(window_size - 1, 0)  # a causal window's size counts the query's own key
    if allow_is_bidirectional_skip and window_size >= 0:
        return Window(window_size, window_size)
    return None


def _build_padding_mask(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    """Return the `[B,1,1,T]` bool form of `attention_mask`, or None if it masks no key."""
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return None
    padding = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return None if can_read_values(padding) and padding.all() else padding

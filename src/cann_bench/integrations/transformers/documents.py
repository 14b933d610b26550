"""Finds the documents of a packed batch, which must not attend to each other.

A *document id* tensor is `[B,S]`: it starts at 0 in each row, and increases at the first token of each later document.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from cann_bench.integrations.transformers.internals import is_enabled
from cann_bench.integrations.transformers.patching import PicklableHook

PACKING_KEYWORD = "cann_bench_packing"


class PackingInfo(NamedTuple):
    """Describes the `position_ids` that a model was called with. Attention layers get it as `PACKING_KEYWORD`."""

    has_position_ids: bool
    document_ids: Tensor | None = None  # None if no row has a second document


def can_read_values(tensor: Tensor) -> bool:
    """Return whether Python may branch on the values of `tensor`, which tracers and graph capture forbid."""
    return not (is_tracing(tensor) or tensor.is_meta)


def find_document_ids(position_ids: Tensor, is_real: Tensor | None) -> Tensor | None:
    """Return the document ids of `position_ids`, or None if each row is known to be one document.

    As under flash-attn, a document starts at each token that has its row's lowest position. Padding, where `is_real`
    is False, has arbitrary positions and starts none.
    """
    is_real = torch.ones_like(position_ids, dtype=torch.bool) if is_real is None else is_real.to(position_ids.device)
    lowest_position = position_ids.where(is_real, position_ids.max()).amin(1, keepdim=True)
    is_start = (position_ids == lowest_position) & is_real & (is_real.long().cumsum(1) > 1)
    if can_read_values(is_start) and not is_start.any():
        return None
    return is_start.long().cumsum(1)


def expand_cu_seqlens(cu_seqlens: Tensor, batch_size: int, length: int) -> Tensor:
    """Return the index in `cu_seqlens` of each token's sequence, `[batch_size,length]`, over the flattened batch."""
    token_indices = torch.arange(batch_size * length, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:].long(), token_indices, right=True).view(batch_size, length)


def compute_cu_seqlens(document_ids: Tensor, is_real: Tensor | None) -> Tensor | None:
    """Return the boundaries of the documents and of each padding segment, over the flattened batch.

    The result is None if padding, where `is_real` is False, lies between two tokens of one document.
    """
    if is_real is not None:
        labels = document_ids.where(is_real, -1)
        resumes_document = is_real[:, 1:] & ~is_real[:, :-1] & (labels[:, 1:] == labels.cummax(1).values[:, :-1])
        if resumes_document.any():
            return None
        document_ids = labels
    is_start = nn.functional.pad(document_ids.diff() != 0, (1, 0), value=True)
    return nn.functional.pad(is_start.flatten(), (0, 1), value=True).nonzero()[:, 0]


def add_packing_hook(model: PreTrainedModel) -> None:
    """Make `model` pass a `PackingInfo` to its layers, if it is a text model with no submodel.

    Some models, such as ModernBERT, do not pass `position_ids` on. The others pass default ones too, which a
    compiled layer could not tell from the caller's. The hook also searches once per call, not per layer.
    """
    pass_packing_info.remove_from(model)
    parameters = inspect.signature(type(model).forward).parameters
    is_innermost = sum(isinstance(module, PreTrainedModel) for module in model.modules()) == 1
    takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if is_innermost and takes_keywords and {"input_ids", "attention_mask", "position_ids"} <= parameters.keys():
        model.register_forward_pre_hook(pass_packing_info, with_kwargs=True)


def hook_loaded_model(post_init: Callable, model: PreTrainedModel) -> None:
    """Run `post_init`, and add the packing hook to a `model` that is constructed with cann_bench attention."""
    post_init(model)
    if is_enabled(model.config):
        add_packing_hook(model)


@PicklableHook
def pass_packing_info(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if not is_enabled(model.config) or kwargs.get("cu_seq_lens_q") is not None:
        return None
    arguments = kwargs
    if len(args) > 1:
        arguments = dict(zip(list(inspect.signature(type(model).forward).parameters)[1:], args, strict=False)) | kwargs
    position_ids, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if position_ids is not None and position_ids.ndim != 2:
        return None  # a multimodal model extracts the text positions, and passes them to its layers
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        packing = PackingInfo(has_position_ids=True)  # a 4-D mask overrides positions, as for a draft token tree
    elif position_ids is None or position_ids.shape[1] == 1:
        packing = PackingInfo(has_position_ids=position_ids is not None)
    else:
        length = position_ids.shape[1]
        if mask is not None and mask.shape[1] < length:
            return None
        is_real = None if mask is None else _select_new_tokens(mask, length, arguments.get("cache")).bool()
        packing = PackingInfo(True, find_document_ids(position_ids, is_real))
        if packing.document_ids is not None and hasattr(model.config, "index_topk"):
            kwargs = kwargs | _build_indexer_keywords(packing.document_ids, is_real, arguments)
    return args, kwargs | {PACKING_KEYWORD: packing}


def _build_indexer_keywords(document_ids: Tensor, is_real: Tensor | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return flash-attn's keywords for `document_ids`, the only boundaries that a top-k indexer reads.

    They describe one unpadded row with no cached tokens, so for other `arguments` the result is empty.
    """
    inputs = arguments["inputs_embeds"] if arguments.get("input_ids") is None else arguments["input_ids"]
    cache = arguments.get("cache")
    if len(inputs) != 1 or not can_read_values(document_ids) or (cache is not None and cache.get_seq_length() > 0):
        return {}
    if is_real is not None and not is_real.all():
        return {}
    cu_seqlens: Any = compute_cu_seqlens(document_ids, None)
    keywords = {"cu_seq_lens": cu_seqlens.int(), "max_length": int(cu_seqlens.diff().max())}
    return {f"{name}_{side}": value for name, value in keywords.items() for side in "qk"}


def _select_new_tokens(attention_mask: Tensor, length: int, cache: Any) -> Tensor:
    """Return the columns of `attention_mask` for the `length` tokens that a call adds to `cache`."""
    if getattr(cache, "is_compileable", False):  # a static cache's mask may also cover its unused slots
        columns = torch.arange(length, device=attention_mask.device) + cache.get_seq_length()
        return attention_mask[:, columns.clamp(max=attention_mask.shape[1] - 1)]
    return attention_mask[:, -length:]

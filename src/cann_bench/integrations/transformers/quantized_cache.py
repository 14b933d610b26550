"""Replaces the layers of each `DynamicCache` that a model is called with by quantized ones."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import DummyLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.generation.continuous_batching import PagedAttentionCache

from cann_bench.integrations.transformers.internals import is_enabled
from cann_bench.integrations.transformers.patching import PicklableHook
from cann_bench.integrations.transformers.quantised_layer import DISABLE_HINT, QuantisedLayer
from cann_bench.integrations.transformers.quantized_kv import QUANT_CONFIGS
from cann_bench.runtime.internals import is_exporting

_FORMAT_ATTRIBUTE = "_cann_bench_kv_cache"  # pickled with the model, so the name cannot change


def validate_cache_format(kv_cache: object) -> None:
    if kv_cache not in (None, *QUANT_CONFIGS):
        raise ValueError(f"kv_cache must be None, {' or '.join(map(repr, QUANT_CONFIGS))}, got {kv_cache!r}")


def set_cache_format(model: nn.Module, kv_cache: str | None) -> None:
    """Make `model` quantize its caches to `kv_cache`, or stop quantizing them if `kv_cache` is None."""
    vars(model).pop(_FORMAT_ATTRIBUTE, None)
    convert_caches.remove_from(model)
    lock_caches.remove_from(model)
    if kv_cache is not None:
        vars(model)[_FORMAT_ATTRIBUTE] = kv_cache
        model.register_forward_pre_hook(convert_caches, with_kwargs=True, prepend=True)
        model.register_forward_hook(lock_caches, with_kwargs=True, always_call=True)


@PicklableHook
def convert_caches(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Convert the layers of the caches in `args` and `kwargs`, and allow their `update` during this forward pass."""
    if not is_enabled(model.config):
        return
    kv_cache = vars(model)[_FORMAT_ATTRIBUTE]
    if isinstance(kwargs.get("cache"), PagedAttentionCache):
        raise _make_error(kv_cache, "quantize generate_batch's pages: use generate, or")
    for cache in _find_caches(args, kwargs):
        if not isinstance(cache, DynamicCache) or cache.offloading:
            cache_type = f"{'an offloaded' if cache.offloading else 'a'} {type(cache).__name__}"
            raise _make_error(kv_cache, f"quantize {cache_type}: use the default cache, or")
        if is_exporting() or torch.jit.is_tracing():
            raise _make_error(kv_cache, "be exported: export without a cache, or")
        if torch.is_grad_enabled():
            raise _make_error(kv_cache, "carry gradients: decode under torch.no_grad(), train with use_cache=False, or")
        cache.layers[:] = [_convert_layer(layer, kv_cache) for layer in cache.layers]
        _allow_updates(cache, True)


@PicklableHook
def lock_caches(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    for cache in _find_caches(args, kwargs):
        _allow_updates(cache, False)


def _allow_updates(cache: Any, is_allowed: bool) -> None:
    for layer in filter(_is_quantized, cache.layers):
        layer.is_update_allowed = is_allowed


def _find_caches(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [getattr(arg, "self_attention_cache", arg) for arg in (*args, *kwargs.values()) if isinstance(arg, Cache)]


def _is_quantized(layer: Any) -> bool:
    return hasattr(layer, "is_update_allowed")  # its class may predate a re-import


def _make_error(kv_cache: str, problem: str) -> ValueError:
    return ValueError(f"kv_cache={kv_cache!r} cannot {problem} {DISABLE_HINT}")


def _convert_layer(layer: Any, kv_cache: str) -> Any:
    if _is_quantized(layer) and layer.kv_cache != kv_cache:
        raise ValueError(f"this cache has kv_cache={layer.kv_cache!r}, but the model has {kv_cache!r}")
    if _is_quantized(layer) or type(layer) in (DummyLayer, LinearAttentionLayer):  # those two store no tokens
        return layer
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
        raise _make_error(kv_cache, f"quantize a cache's {type(layer).__name__}:")
    converted = QuantisedLayer(kv_cache, getattr(layer, "sliding_window", None), getattr(layer, "record_past", False))
    if length := layer.get_seq_length():
        converted.token_range, converted.tail = range(length - layer.keys.shape[2], length), (layer.keys, layer.values)
    return converted

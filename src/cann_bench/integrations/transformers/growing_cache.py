"""Appends to the default cache in place. Transformers copies it at every step, which costs as much as attention.

The layers stay plain `DynamicLayer`s, since export and some models accept no subclass. Their `update` is overridden
only during a forward pass, so a pickled cache does not refer to cann_bench.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from cann_bench.integrations.transformers.internals import is_enabled
from cann_bench.integrations.transformers.patching import PicklableHook
from cann_bench.runtime.internals import get_forward_hooks, ignoring_modes, ignoring_subclasses, tree_leaves

_MIN_ELEMENTS = 1 << 15  # copying a smaller tensor is faster than appending in place
_RESERVE_DIVISOR = 8  # reserve an eighth of the length, so that each token is copied about eight times in total
_MAX_RESERVED_TOKENS = 1024  # one copy in this many steps is negligible

# The results of these neither expose the reserved capacity nor alias its storage.
_NON_ALIASING_FUNCTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.index_select, torch.cat}
_NON_ALIASING_FUNCTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}


class GrowingTensor(Tensor):
    """Views the leading tokens of a larger `[B,H,capacity,D]` buffer.

    Any read, write, save or copy first turns it into the plain, contiguous tensor that `torch.cat` would have
    returned. It changes class in place, as PyTorch's lazy parameters do.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (func in _NON_ALIASING_FUNCTIONS and "out" not in kwargs):
            with ignoring_subclasses():
                return func(*args, **kwargs)
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, cls):
                argument.release_capacity()
        return func(*args, **kwargs)

    def release_capacity(self) -> None:
        vars(self).pop("token_capacity", None)
        self.__class__ = Tensor  # type: ignore[assignment]
        # A tracer may be the first reader, and must not record this copy in its graph.
        with ignoring_modes(), torch.inference_mode(self.is_inference()):
            self.data = self.clone(memory_format=torch.contiguous_format)


def compute_capacity(token_count: int) -> int:
    return token_count + min(token_count // _RESERVE_DIVISOR, _MAX_RESERVED_TOKENS)


def wrap_view(view: Tensor) -> Tensor:
    """Return a `GrowingTensor` that aliases `view`, and does not own the reserved capacity after it."""
    alias = view.data  # unlike a view, this does not keep the buffer alive after `release_capacity`
    alias.__class__ = GrowingTensor
    return alias


def _can_append(cached: Any, new: Tensor) -> bool:
    """Return whether writing `new` after `cached` is equivalent to `torch.cat`."""
    return (
        type(cached) in (Tensor, GrowingTensor)
        and type(new) is Tensor
        and not torch.is_grad_enabled()  # autograd rejects a saved tensor whose storage has been written to
        and (cached.shape[:2], cached.shape[3:], cached.dtype) == (new.shape[:2], new.shape[3:], new.dtype)
        and cached.device == new.device
    )


def _append_tokens(cached: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Return `cached` followed by `new`, both as a plain view for attention and as a `GrowingTensor` for the cache.

    Only the newest `GrowingTensor` owns the reserved capacity, so a cropped or shared cache overwrites nothing.
    """
    batch_size, num_heads, length, head_dim = cached.shape
    new_length = length + new.shape[2]
    capacity = vars(cached).pop("token_capacity", 0)
    if capacity < new_length or cached.is_inference() != torch.is_inference_mode_enabled():
        capacity = compute_capacity(new_length)
        buffer = new.new_empty(batch_size, num_heads, capacity, head_dim)
        buffer[:, :, new_length:].zero_()
        cached = buffer[:, :, :length].copy_(cached)
    view = cached.as_strided((batch_size, num_heads, new_length, head_dim), cached.stride())
    view[:, :, length:] = new
    owner = wrap_view(view)
    vars(owner)["token_capacity"] = capacity
    return view, owner


class _InPlaceUpdate:
    """Overrides `layer.update`. Ctrl-C skips its removal, so it holds `layer` weakly and pickles as the original."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.layer = weakref.ref(layer)

    def __call__(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        layer: Any = self.layer()
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            with ignoring_subclasses():  # otherwise reading the cached tensors would release their capacity
                is_large = layer.keys is not None and layer.keys.numel() >= _MIN_ELEMENTS
                if is_large and _can_append(layer.keys, key_states) and _can_append(layer.values, value_states):
                    keys, layer.keys = _append_tokens(layer.keys, key_states)
                    values, layer.values = _append_tokens(layer.values, value_states)
                    return keys, values
        return DynamicLayer.update(layer, key_states, value_states, *args, **kwargs)

    def __reduce__(self) -> tuple[Callable, tuple[Any, ...]]:
        return partial, (DynamicLayer.update, self.layer())


def add_growth_hooks(model: nn.Module) -> None:
    """Make `model` append in place to the plain layers of each `DynamicCache` that it is called with."""
    if not any(map(override_update.is_same_hook, get_forward_hooks(model))):
        model.register_forward_pre_hook(override_update, with_kwargs=True)
        model.register_forward_hook(restore_update, with_kwargs=True, always_call=True)


@PicklableHook
def override_update(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and is_enabled(model.config):
        for layer in _iter_plain_layers(kwargs.values()):
            vars(layer).setdefault("update", _InPlaceUpdate(layer))


@PicklableHook
def restore_update(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_compiling():
        for layer in _iter_plain_layers(kwargs.values()):
            if isinstance(layer.update, _InPlaceUpdate):
                del layer.update


def generate_and_compact(generate: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call `generate`, and release the reserved capacity of each cache that it received or returned."""
    result = generate(*args, **kwargs)
    if not torch.compiler.is_compiling():
        outputs = result.values() if isinstance(result, Mapping) else ()
        for layer in _iter_plain_layers([*kwargs.values(), *outputs]):
            for tensor in layer.keys, layer.values:
                if tensor is not None and hasattr(tensor, "release_capacity"):  # its class may predate a re-import
                    tensor.release_capacity()
    return result


def crop_without_copying(crop: Callable, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Call `crop` on `layer` without the copy that slicing a `GrowingTensor` makes. Assisted decoding crops often."""
    if torch.compiler.is_compiling() or not (type(layer.keys) is type(layer.values) is GrowingTensor):
        crop(layer, *args, **kwargs)
        return
    with ignoring_subclasses():
        crop(layer, *args, **kwargs)
    if type(layer.keys) is Tensor:  # otherwise nothing was cropped
        layer.keys, layer.values = wrap_view(layer.keys), wrap_view(layer.values)


def _iter_plain_layers(arguments: Iterable[Any]) -> Iterator[DynamicLayer]:
    for argument in arguments:
        cache = getattr(argument, "self_attention_cache", argument)
        if isinstance(cache, DynamicCache) and not cache.offloading:
            yield from (layer for layer in cache.layers if type(layer) is DynamicLayer)

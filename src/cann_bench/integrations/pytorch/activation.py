"""Registers our kernels with PyTorch's dispatcher, counts their calls, and unregisters them."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from cann_bench.integrations.pytorch import compiled
from cann_bench.integrations.pytorch.kernels import FALLBACK_ERRORS, OVERRIDES, KernelOverride
from cann_bench.runtime.internals import clear_dispatch_caches

_NO_KEYS = torch.DispatchKeySet(torch.DispatchKey.Undefined)  # none of PyTorch's kernels for these ops reads them
_lock = threading.Lock()
_activations: tuple["Activation", ...] = ()
_library: torch.library.Library | None = None  # its kernels are registered for as long as it lives


class Activation:
    """The handle that `activate` returns. It stays active until it is removed, even if nothing refers to it."""

    def __init__(self) -> None:
        self.served = 0
        """The number of calls that ran on our kernels."""
        self.passed_on = 0
        """The number of calls on CPU tensors that fell back to PyTorch's kernels."""

    def remove(self) -> None:
        """Deactivate this handle, if it is active. Removing the last one restores PyTorch's kernels."""
        global _activations, _library
        with _lock:
            _activations = tuple(other for other in _activations if other is not self)
            if _library and not _activations:
                _library = None
                clear_dispatch_caches(override.op for override in OVERRIDES)
                compiled.remove_cache_tag()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Activation(served={self.served}, passed_on={self.passed_on})"


def activate() -> Activation:
    """Run PyTorch's own attention on our kernels, for CPU tensors, in every thread of this process.

    This covers `scaled_dot_product_attention`, `nn.MultiheadAttention` and the `nn.Transformer` layers. Unsupported
    calls fall back to PyTorch. Use the result as a context manager, or call its `remove`.
    """
    global _activations, _library
    with _lock:
        _library = _library or _register_overrides()
        _activations += (Activation(),)
        compiled.add_cache_tag()
        return _activations[-1]


def _register_overrides() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    slots = [(override, key) for override in OVERRIDES for key in override.dispatch_keys]
    originals = [torch.library.get_kernel(override.op, key) for override, key in slots]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (override, key), original in zip(slots, originals, strict=True):
            library.impl(override.op, _wrap_with_fallback(original, override), key, allow_override=True)
    clear_dispatch_caches(override.op for override in OVERRIDES)
    return library


def _wrap_with_fallback(original: Any, override: KernelOverride) -> Callable[..., Any]:
    def run_kernel(query: Tensor, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = override.kernel(query, *arguments, **keywords)
        except FALLBACK_ERRORS:
            pass
        else:
            for activation in _activations:
                activation.served += 1
            return result
        for activation in _activations if override.counts_fallbacks and query.is_cpu else ():
            activation.passed_on += 1
        return original.call_boxed(_NO_KEYS, query, *arguments, **keywords)

    return run_kernel

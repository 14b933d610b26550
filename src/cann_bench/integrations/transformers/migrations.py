"""Resolves the names that occur only in earlier releases' pickles. Unpickling any of them imports this module."""

import sys
from types import ModuleType
from typing import Any

import torch
from transformers import DynamicLayer

from cann_bench.integrations.transformers import growing_cache, quantized_cache
from cann_bench.integrations.transformers.patching import PicklableHook


class _LegacyLayer(DynamicLayer):
    """Unpickles as a plain `DynamicLayer`. Version 0.1.0 left its reserved capacity uninitialized, so none is used."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__class__ = DynamicLayer  # type: ignore[assignment]
        for name in "keys", "values":
            if type(state[name]) is torch.Tensor and not state[name].requires_grad:
                setattr(self, name, growing_cache.wrap_view(state[name]))


@PicklableHook
def upgrade_hooks(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        growing_cache.add_growth_hooks(model)


for _module_name, _stored_name, _replacement in (
    ("growing_cache", "GrowingLayer", _LegacyLayer),
    ("growing_cache", "_convert_caches", upgrade_hooks),
    ("growing_cache", "_lend_update", growing_cache.override_update),
    ("growing_cache", "_take_back_update", growing_cache.restore_update),
    ("quantised_cache", "_open_caches", quantized_cache.convert_caches),
    ("quantised_cache", "_close_caches", quantized_cache.lock_caches),
):
    _path = f"{__package__}.{_module_name}"
    setattr(sys.modules.setdefault(_path, ModuleType(_path)), _stored_name, _replacement)

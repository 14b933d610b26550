"""Holds every private name of Transformers and Accelerate that the package uses."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor

NAME = "cann_bench"  # the name of this attention implementation

supports_sdpa = attrgetter("_supports_sdpa")  # this and the next two take a model or its class
declares_attention_interface = attrgetter("_supports_attention_backend")
can_set_implementation = methodcaller("_can_set_attn_implementation")


def get_implementation(config: Any) -> str | None:
    return config._attn_implementation


def is_enabled(config: Any) -> bool:
    return get_implementation(config) == NAME


def set_implementation(config: Any, implementation: str | None) -> None:
    """Set `implementation` on `config` without validation, and without changing its sub-configs."""
    config._attn_implementation_internal = implementation


def allow_set_implementation(model_class: Any) -> None:
    model_class._can_set_attn_implementation_cached_value = True


def get_persistent_manager(model: Any) -> Any:
    return getattr(model, "_cached_continuous_batching_manager", None)


def get_slot_views(allocator: Any, layer_idx: int) -> tuple[Tensor, ...]:
    """Return `[slots,H,D]` views of the keys and values, or of the latent and RoPE keys, of layer `layer_idx`."""
    if hasattr(allocator, "kv_lora_rank"):
        return tuple(slots[:, None] for slots in allocator._latent_token_views[layer_idx])
    return allocator._kv_token_views[layer_idx]


def get_accelerate_hook(module: Any) -> tuple[Any, Callable | None]:
    """Return Accelerate's hook on `module` and the `forward` that it wraps, or None for both."""
    return (module._hf_hook, module._old_forward) if hasattr(module, "_hf_hook") else (None, None)


def read_closure(function: Any, function_name: str, variable_name: str) -> Any:
    """Return the free variable `variable_name` of `function` if that is named `function_name`, or else None."""
    if getattr(function, "__name__", None) != function_name or variable_name not in function.__code__.co_freevars:
        return None
    return function.__closure__[function.__code__.co_freevars.index(variable_name)].cell_contents

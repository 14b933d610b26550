"""Every private name of PyTorch that the package uses. Each has no public equivalent, or only a slow one."""

# ruff: noqa: F401  # other modules import these names from here

from collections.abc import Callable, Iterable
from typing import Any

from torch import DispatchKey, Tensor, __version__, compiler, nn, ops
from torch._C import DisableTorchFunctionSubclass as ignoring_subclasses
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C import (
    _dispatch_tls_is_dispatch_key_excluded,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C import _is_any_autocast_enabled as may_autocast
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._dynamo.guards import TensorGuards
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_on_cpu  # type: ignore[attr-defined]
from torch._C._functorch import get_interpreter_stack
from torch._C._functorch import is_legacy_batchedtensor as is_batched_gradient
from torch._guards import CompileContext
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes as ignoring_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

_BEFORE_2_13 = __version__ < "2.13"

is_zero_tensor = Tensor._is_zerotensor
"""Returns whether a tensor is all zeros and has no storage, as some derivatives are."""

VIEW_QUERIES: set[Any] = {Tensor._is_view, Tensor._base.__get__}  # type: ignore[union-attr]
"""The functions that `__torch_function__` receives when PyTorch asks whether a tensor is a view, or for its base."""

FUSED_ATTENTION = ops.aten._scaled_dot_product_flash_attention_for_cpu.default
UNFUSED_ATTENTION = ops.aten._scaled_dot_product_attention_math.default
FUSED_LAYER = ops.aten._native_multi_head_attention.default


def get_core_decompositions() -> dict[Any, Callable]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


def clear_dispatch_caches(changed_ops: Iterable[Any]) -> None:
    """Clear the per-op kernel caches of the Python dispatcher, which registering a new kernel does not invalidate."""
    for op in changed_ops:
        op._dispatch_cache.clear()


def is_intercepted(ignore_monitoring_modes: bool = False) -> bool:
    """Return whether, from inside the dispatcher, a tracer, mode or transform has yet to see the current op.

    A monitoring mode is a dispatch mode that belongs neither to a tracer nor to selective checkpointing.
    """
    if is_transforming() or _is_tracing() or forward_ad._current_level >= 0:
        return True
    if not (ignore_monitoring_modes and _len_torch_dispatch_stack()):
        return bool(_len_torch_dispatch_stack())
    return any(
        mode.is_infra_mode() or isinstance(mode, (_CachingTorchDispatchMode, _CachedTorchDispatchMode))
        for mode in _get_current_dispatch_mode_stack()
    )


def has_saved_tensor_hooks() -> bool:
    """Return whether hooks receive what autograd saves, as in both forward passes of a non-reentrant checkpoint."""
    return _top_saved_tensors_default_hooks(False) is not None


def add_flop_formula(op: Any, formula: Callable[..., int]) -> None:
    """Give each active `FlopCounterMode` `formula` for `op`, unless it has one.

    The module of the public `register_flop_formula` imports Triton, and a counter copies its registry when it is made.
    """
    for mode in () if is_dynamo_compiling() else _get_current_dispatch_mode_stack():
        if type(mode).__name__ == "_FlopCounterMode":
            mode.counter.flop_registry.setdefault(op, formula)  # type: ignore[attr-defined]


def requires_dispatcher() -> bool:
    """Return whether an active tracer, mode, transform or profiler needs ops to pass through the dispatcher."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or is_transforming()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def make_tensor_guard(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Return a test for the type, dispatch keys, dtype, device, shape, strides and `requires_grad` of `tensor`."""
    return TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[misc, arg-type]


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing. In PyTorch 2.10 the public function is false inside a kernel."""
    return CompileContext.try_get() is not None


def is_inferring_shapes() -> bool:
    """Return whether Dynamo is running one node of its graph on fake tensors, to infer the output's metadata."""
    from torch._dynamo.utils import get_current_node

    return get_current_node() is not None


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing. Before 2.13 the public function may be true under `torch.compile`."""
    return compiler._is_exporting_flag if _BEFORE_2_13 else compiler.is_exporting()  # type: ignore[attr-defined]


def has_tangents(tensors: dict[str, Tensor]) -> bool:
    """Return whether forward-mode AD may be tracking `tensors`. A nested transform hides an outer one's tangents."""
    if forward_ad._current_level < 0:
        return False
    if is_transforming():
        return True
    if not is_dynamo_compiling() and _dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality):
        return False  # below autograd, where `unpack_dual` fails an assertion
    return any(forward_ad.unpack_dual(t).tangent is not None for t in tensors.values())


def get_active_transforms() -> set[str]:
    """Return the kinds of the active `torch.func` transforms: "Grad", "Jvp", "Vmap" or "Functionalize".

    The set is empty under Dynamo, which cannot read them.
    """
    if not is_transforming() or is_dynamo_compiling():
        return set()
    return {layer.key().name for layer in get_interpreter_stack()}


def get_version_counter(tensor: Tensor) -> int:
    """Return the counter that increases with each write to `tensor` or to a view of it."""
    return tensor._version


def get_forward_hooks(module: nn.Module) -> list[Callable]:
    """Return the forward pre-hooks and forward hooks of `module`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def remove_forward_hooks(module: nn.Module, should_remove: Callable[[Callable], bool]) -> None:
    """Remove the hooks of `module` that `should_remove` selects. No handle is needed, since pickling loses handles."""
    pre_hook_tables = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    hook_tables = module._forward_hooks, module._forward_hooks_with_kwargs, module._forward_hooks_always_called
    for tables in pre_hook_tables, hook_tables:
        for key in [key for key, hook in tables[0].items() if should_remove(hook)]:
            for table in tables:
                table.pop(key, None)

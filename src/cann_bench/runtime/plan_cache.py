"""Caches plans by a call's *signature*: everything about it except its tensors' values and addresses."""

from collections.abc import Callable, Hashable
from operator import call
from typing import Any, TypeVar

from torch import Tensor, strided
from torch.nn import Parameter

from cann_bench.backends import backend_override
from cann_bench.runtime.internals import is_zero_tensor, make_tensor_guard
from cann_bench.spec.tensors import Tensors

T = TypeVar("T")

_MAX_KEYS = 4096
_MAX_PLANS_PER_KEY = 16
cached_plans: dict[Hashable, tuple[tuple[list[Callable[[Tensor], bool]], Any], ...]] = {}
"""Maps the quickly hashed part of a signature to `(tensor guards, plan)` pairs, newest first."""


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a strided non-subclass tensor whose storage holds its values."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout != strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor))


def get_cached_plan(make_plan: Callable[..., T], tensors: Tensors, *arguments: Any) -> T:
    """Return `make_plan(tensors, *arguments)`, cached by signature."""
    values = tensors.values()
    try:
        # The key includes types, since 2.0 == 2 but is not a valid int argument.
        key = make_plan, arguments, backend_override.get(), *tensors, *map(Tensor.numel, values), *map(type, arguments)
        candidates = cached_plans.get(key, ())
    except TypeError:  # an unhashable argument, or a non-tensor: validation reports it
        return make_plan(tensors, *arguments)
    for guards, plan in candidates:
        if all(map(call, guards, values)):
            return plan

    plan = make_plan(tensors, *arguments)
    if all(map(is_plain_tensor, values)):
        if len(cached_plans) >= _MAX_KEYS:
            cached_plans.clear()
        cached_plans[key] = ([*map(make_tensor_guard, values)], plan), *candidates[: _MAX_PLANS_PER_KEY - 1]
    return plan

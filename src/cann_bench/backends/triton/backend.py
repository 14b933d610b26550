"""The `Backend` protocol on Triton."""

from collections.abc import Callable

import torch

from cann_bench.backends import Launch
from cann_bench.backends.triton import plan
from cann_bench.backends.triton.call import DeviceCall, check_head_dims, make_call
from cann_bench.backends.triton.kernel import VECTOR_BYTES
from cann_bench.backends.triton.launch import KernelLaunch, bind_launch
from cann_bench.backends.triton.layout import VECTORIZED, PointerAlignment
from cann_bench.backends.triton.portable import family as portable
from cann_bench.backends.triton.self_check import passes_self_check, warn_of_fallback
from cann_bench.backends.triton.targets import get_target
from cann_bench.spec.problem import AppendProblem, Problem
from cann_bench.spec.tensors import Tensors


def _plan_attention(problem: Problem, tensors: Tensors) -> Launch:
    check_head_dims(problem)
    target = get_target(tensors["q"].device)
    return _cache_by_alignment(
        lambda tensors, alignment: _bind_best_family(make_call(problem, tensors, alignment, target)), tensors
    )


plan_forward = plan_backward = _plan_attention


def plan_append(append: AppendProblem, tensors: Tensors) -> Launch:
    def bind_append(tensors: Tensors, alignment: PointerAlignment) -> Launch:
        device = tensors["k"].device
        return bind_launches(portable.plan_append(append, tensors, alignment, get_target(device)), device)

    return _cache_by_alignment(bind_append, tensors)


def _bind_best_family(call: DeviceCall) -> Launch:
    *preferred_families, last_family = plan.iter_families(call)
    for family in preferred_families:
        if passes_self_check(family, call, _bind_call):
            try:
                return _bind_call(call, family)
            except Exception as error:  # the self-check did not compile this call's options
                warn_of_fallback(call, f"{type(error).__name__}: {error}")
    return _bind_call(call, last_family)


def _bind_call(call: DeviceCall, family: plan.KernelFamily) -> Launch:
    if "grad_out" in call.tensors:
        return bind_launches(plan.plan_backward(call, family), call.device)
    return bind_forward(plan.plan_forward(call, family), call.device)


def _get_alignment(tensors: Tensors) -> PointerAlignment:
    misaligned = frozenset(name for name in VECTORIZED & tensors.keys() if tensors[name].data_ptr() % VECTOR_BYTES)
    return PointerAlignment(misaligned, _can_alias_kv(tensors) and tensors["k"].data_ptr() == tensors["v"].data_ptr())


def _can_alias_kv(tensors: Tensors) -> bool:
    """Return whether v would be the leading columns of k if the two had one address."""
    if "q" not in tensors:
        return False
    k, v = tensors["k"], tensors["v"]
    same_strides = all(size <= 1 or a == b for size, a, b in zip(v.shape, k.stride(), v.stride(), strict=True))
    return same_strides and k.dtype == v.dtype and 0 < v.shape[-1] <= k.shape[-1]


def _cache_by_alignment(bind: Callable[[Tensors, PointerAlignment], Launch], tensors: Tensors) -> Launch:
    """Return a launch that calls `bind` once for each alignment, since a plan is reused for other addresses."""
    names, can_alias_kv = list(VECTORIZED & tensors.keys()), _can_alias_kv(tensors)
    launches: dict[object, Launch] = {}

    def launch_for_alignment(tensors: Tensors) -> None:
        address_bits = 0
        for name in names:
            address_bits |= tensors[name].data_ptr()
        if address_bits % VECTOR_BYTES:
            key: object = _get_alignment(tensors)
        else:  # the common case, in which only `v_is_k` can vary
            key = can_alias_kv and tensors["k"].data_ptr() == tensors["v"].data_ptr()
        if key not in launches:
            launches[key] = bind(tensors, _get_alignment(tensors))
        launches[key](tensors)

    return launch_for_alignment


def bind_launches(launches: list[KernelLaunch], device: torch.device) -> Launch:
    bound_launches = [bind_launch(launch, device) for launch in launches]

    def launch_all(tensors: Tensors) -> None:
        for launch in bound_launches:
            launch(tensors)

    return launch_all


def bind_forward(forward: plan.ForwardPlan, device: torch.device) -> Launch:
    launches, shape = forward
    launch_all, placeholder = bind_launches(launches, device), torch.empty(0, dtype=torch.float32, device=device)

    def launch_with_workspace(tensors: Tensors) -> None:
        # A new workspace for each call is safe on any stream, and in a captured graph.
        workspace = torch.empty(*shape, dtype=torch.float32, device=device) if shape else placeholder
        launch_all({**tensors, "out_partial": workspace})

    return launch_with_workspace

"""Plans calls on real tensors. A plan is valid for any call with the same signature, so callers cache it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from cann_bench.backends import Launch, get_backend
from cann_bench.runtime import storage
from cann_bench.runtime.internals import empty_strided_on_cpu
from cann_bench.runtime.plan_cache import get_cached_plan
from cann_bench.runtime.tracing import trace_graph
from cann_bench.spec import dropout
from cann_bench.spec.outputs import OutputSpec, get_backward_specs, get_forward_specs
from cann_bench.spec.problem import Problem
from cann_bench.spec.tensors import APPEND_TARGETS, CAPTURED, Tensors
from cann_bench.spec.validation import ProblemBuilder, build_append_problem

Results = tuple[torch.Tensor, torch.Tensor | None]
"""A call's output, and its LSE if `return_lse` is set."""


class Plan(NamedTuple):
    problem: Problem
    run: Callable[[Tensors], Results]  # also adds the outputs to its argument


def plan_forward(tensors: Tensors, builder: ProblemBuilder, output_names: tuple[str, ...], *arguments: Any) -> Plan:
    """Plan the call that `builder(tensors, *arguments)` validates. Empty `output_names` means the default outputs."""
    problem = builder(tensors, *arguments)
    specs = get_forward_specs(problem, output_names)
    return _make_plan(get_backend(tensors["q"].device).plan_forward, problem, specs, tensors)


def plan_backward(tensors: Tensors, problem: Problem, with_mask: bool) -> Plan:
    specs = get_backward_specs(problem, tensors, with_mask)
    return _make_plan(get_backend(tensors["q"].device).plan_backward, problem, specs, tensors)


@lru_cache(maxsize=1024)
def find_nondifferentiable_captures(functions: str, on_cpu: bool) -> frozenset[str]:
    """Return the names in `CAPTURED` with respect to which the recorded `functions` have no derivative."""
    outputs = trace_graph(functions, on_cpu).operands
    return frozenset(CAPTURED) - {CAPTURED[x.argument] for x in outputs if x.operation == "captured_grad"}


def _make_plan(
    plan_launch: Callable[..., Launch], problem: Problem, specs: dict[str, OutputSpec], tensors: Tensors
) -> Plan:
    """Return a plan that allocates the missing outputs in `specs`, draws any seed, and runs the back end's launch."""
    device, check_bounds = tensors["q"].device, storage.make_bounds_check(tensors)
    missing = [(name, *spec) for name, spec in specs.items() if name not in tensors]
    has_mask_grad, needs_seed = "grad_mask" in specs, problem.settings.dropout_p > 0 and "seed" not in tensors
    launch: Launch | None = None
    if problem.settings.functions:
        problem = problem._replace(graph=trace_graph(problem.settings.functions, device.type == "cpu"))

    def allocate_on_device(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    allocate = empty_strided_on_cpu if device.type == "cpu" else allocate_on_device

    def run_attention(tensors: Tensors) -> Results:
        nonlocal launch
        check_bounds(tensors)
        for name, shape, strides, dtype in missing:
            tensors[name] = allocate(shape, strides, dtype)
        if has_mask_grad:
            tensors["grad_mask"].zero_()
        if needs_seed:
            tensors["seed"] = dropout.draw_seed(device)
        if launch is None:
            launch = plan_launch(problem, tensors)
        launch(tensors)
        return tensors["out"], tensors.get("lse")

    return Plan(problem, run_attention)


def plan_append(tensors: Tensors, k_scale: float, v_scale: float) -> Launch:
    problem = build_append_problem(tensors, k_scale, v_scale)
    launch = get_backend(tensors["k"].device).plan_append(problem, tensors)
    check_bounds = storage.make_bounds_check(tensors)
    written_names = [name for name in APPEND_TARGETS if name in tensors]
    read_names = [name for name in tensors if name not in written_names]

    def run_append(tensors: Tensors) -> None:
        check_bounds(tensors)
        caches = [tensors[name] for name in written_names]
        if overlapping := storage.find_overlapping(caches, tensors, read_names):  # a kernel must not read its output
            disjoint = tensors | {name: tensors[name].clone() for name in overlapping}
            get_cached_plan(plan_append, disjoint, k_scale, v_scale)(disjoint)
        else:
            launch(tensors)
            torch.autograd.graph.increment_version(caches)

    return run_append

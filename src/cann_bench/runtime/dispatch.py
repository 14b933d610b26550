"""Selects a call's dispatch path: its plan directly, an `autograd.Function`, or a `torch.library` op.

PyTorch's dispatcher and autograd each cost more than a small attention call, so a call bypasses those it does not need.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from cann_bench.runtime import gradients, higher_derivatives, library, onnx, plans, storage
from cann_bench.runtime.internals import has_tangents, is_batched_gradient, is_exporting, requires_dispatcher
from cann_bench.runtime.plan_cache import get_cached_plan, is_plain_tensor
from cann_bench.runtime.plans import Results
from cann_bench.spec.outputs import TRAINING_OUTPUTS
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import ROW_TENSORS, Tensors
from cann_bench.spec.validation import ProblemBuilder

RunAttention = Callable[[Problem, Tensors], Results]


def dispatch_forward(builder: ProblemBuilder, tensors: Tensors, arguments: tuple, fallback: RunAttention) -> Results:
    """Run a call on the cheapest path that the active modes allow. Modes, transforms and subclasses take `fallback`."""
    if not requires_dispatcher():
        fast_path = get_cached_plan(_plan_fast_forward, tensors, builder, is_grad_enabled(), *arguments)
        if fast_path:
            return fast_path(tensors)
    return fallback(builder(tensors, *arguments), tensors)


def can_bypass_dispatcher(tensors: Tensors) -> bool:
    """Return whether neither autograd nor the dispatcher needs to see a call on `tensors`."""
    return not requires_dispatcher() and all(map(is_plain_tensor, tensors.values())) and not needs_gradient(tensors)


def _plan_fast_forward(
    tensors: Tensors, builder: ProblemBuilder, grad_enabled: bool, *arguments: Any
) -> Callable | None:
    """Return a function that bypasses the dispatcher, or None. `grad_enabled` is only part of the cache key."""
    if not all(map(is_plain_tensor, tensors.values())):
        return None
    if needs_gradient(tensors) and not torch.is_inference_mode_enabled():
        if "out" in tensors:
            return None
        return partial(_run_with_autograd, plans.plan_forward(tensors, builder, TRAINING_OUTPUTS, *arguments))
    plan = plans.plan_forward(tensors, builder, (), *arguments)
    return partial(_run_into_out, plan, storage.make_bounds_check(tensors)) if "out" in tensors else plan.run


def _run_with_autograd(plan: plans.Plan, tensors: Tensors) -> Results:
    results = _AttentionFunction.apply(plan, tensors, *tensors.values())
    return results if plan.problem.settings.return_lse else (results, None)


def _run_into_out(plan: plans.Plan, check_bounds: Callable[[Tensors], None], tensors: Tensors) -> Results:
    if storage.find_overlapping([tensors["out"]], tensors, tensors.keys() - {"out"}):
        check_bounds(tensors)
        return run_via_dispatcher(plan.problem, tensors)
    results = plan.run(tensors)
    torch.autograd.graph.increment_version(tensors["out"])
    return results


def run_via_dispatcher(problem: Problem, tensors: Tensors) -> Results:
    if "out" in tensors:
        check_no_derivatives(tensors, "a call with out=")
        out = tensors.pop("out")  # the op allocates its own output
        result, lse = run_via_dispatcher(problem, tensors)
        return out.copy_(result), lse
    is_onnx = onnx.is_exporting_to_onnx()
    if problem.settings.dropout_p > 0 and "seed" not in tensors and not is_onnx:
        tensors["seed"] = library.draw_seed(tensors["q"].device)
    if is_onnx:
        out, lse = run_in_memory_order(onnx.compute_attention, problem, tensors)
    elif higher_derivatives.requires_composite(tensors):
        out, lse = run_in_memory_order(higher_derivatives.compute_attention, problem, tensors)
    elif needs_gradient(tensors) and not is_exporting():  # export runs with gradients on, but is usually for inference
        out, lse = library.call_forward_op(problem, tensors, is_training=True)
    else:
        out, lse = run_in_memory_order(library.call_forward_op, problem, tensors)
    return out, lse if problem.settings.return_lse else None


def run_in_memory_order(run: RunAttention, problem: Problem, tensors: Tensors) -> Results:
    """Call `run`, whose output is always contiguous, on BSND views if the output must be transposed in memory."""
    if not problem.settings.transposed:
        return run(problem, tensors)
    settings = problem.settings._replace(heads_first=False, transposed=False)
    views = {name: tensor.transpose(1, 2) if name in ROW_TENSORS else tensor for name, tensor in tensors.items()}
    out, lse = run(problem._replace(settings=settings), views)
    return out.transpose(1, 2), lse


def needs_gradient(tensors: Tensors) -> bool:
    return is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())


def check_no_derivatives(tensors: Tensors, caller: str) -> None:
    """Raise an error if `tensors` need a derivative, which `caller` would silently drop."""
    if has_tangents(tensors):
        raise NotImplementedError(f"{caller} has no forward-mode derivative")
    if needs_gradient(tensors):
        name = next(name for name, tensor in tensors.items() if tensor.requires_grad)
        raise ValueError(f"{name} requires a gradient, which {caller} cannot compute: detach it or use torch.no_grad()")


def dispatch_backward(tensors: Tensors, settings: Settings, input_names: list[str]) -> Tensors:
    """Return the gradients of `input_names`. `tensors` has the call's inputs and its `BACKWARD_INPUTS`."""
    settings, with_mask, run = gradients.select_score_mod_grads(settings, input_names), "mask" in input_names, None
    if not requires_dispatcher():
        run = get_cached_plan(_plan_fast_backward, tensors, is_grad_enabled(), settings, with_mask)
    run = run or partial(library.call_backward_op, settings=settings, with_mask=with_mask)
    return gradients.compute_input_grads(run, tensors, input_names)


def _plan_fast_backward(tensors: Tensors, grad_enabled: bool, settings: Settings, with_mask: bool) -> Callable | None:
    if not can_bypass_dispatcher(tensors) or any(map(is_batched_gradient, tensors.values())):
        return None  # the dispatcher loops over a batch of output gradients
    return gradients.plan_gradients(tensors, settings, with_mask)


class _AttentionFunction(torch.autograd.Function):
    """The training op without the dispatcher, whose autograd wrapper costs more than a small call."""

    @staticmethod
    def forward(ctx: Any, plan: plans.Plan, inputs: Tensors, *_: Tensor) -> Any:
        """Run `plan`. The values of `inputs` follow it, since autograd tracks only direct tensor arguments."""
        ctx.inputs, ctx.settings = tuple(inputs), plan.problem.settings
        ctx.unused_inputs = gradients.find_unused_inputs(inputs, ctx.settings)
        plan.run(inputs)
        gradients.save_tensors(ctx, inputs)
        return (inputs["out"], inputs["lse"]) if ctx.settings.return_lse else inputs["out"]

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        input_names = [name for name in compress(ctx.inputs, ctx.needs_input_grad[2:]) if name not in ctx.unused_inputs]
        grads = dispatch_backward(gradients.restore_tensors(ctx, *output_grads), ctx.settings, input_names)
        return None, None, *map(grads.get, ctx.inputs)

"""Saves a call for its backward pass, and converts a back end's outputs to input gradients, on every dispatch path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_bench.runtime import plans
from cann_bench.runtime.plan_cache import get_cached_plan
from cann_bench.spec import exact_sums
from cann_bench.spec.outputs import TRAINING_OUTPUTS
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import CAPTURED, DIFFERENTIABLE, INPUT_AXES, OUTPUT_AXES, QKV_INPUTS, Tensors
from cann_bench.spec.validation import build_backward_problem, build_seeded_problem

RunBackward = Callable[[Tensors], Tensors]
# Checkpointing pairs saved tensors by their order, and may recompute a call on another dispatch path.
_SAVE_ORDER = (*OUTPUT_AXES, *INPUT_AXES)


def save_tensors(ctx: Any, tensors: Tensors, names: Sequence[str] = _SAVE_ORDER) -> None:
    ctx.names = [name for name in names if name in tensors]
    ctx.save_for_backward(*[tensors[name] for name in ctx.names])
    ctx.set_materialize_grads(False)  # a zero gradient for an unused output would be as large as the output


def restore_tensors(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Tensors:
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    tensors["grad_out"] = torch.zeros_like(tensors["out"]) if grad_out is None else grad_out
    if grad_lse is not None:
        tensors["grad_lse"] = grad_lse
    return tensors


def find_unused_inputs(tensors: Tensors, settings: Settings) -> frozenset[str]:
    """Return the captured tensors to which autograd finds no path from the score. Their gradient is None."""
    if not settings.functions:
        return frozenset()
    return plans.find_nondifferentiable_captures(settings.functions, tensors["q"].device.type == "cpu")


def select_score_mod_grads(settings: Settings, input_names: Sequence[str]) -> Settings:
    """Return `settings` with gradients enabled for the `SCORE_MOD_INPUTS` among `input_names`."""
    if not settings.functions and "alibi_slopes" not in input_names:
        return settings
    slots = tuple(slot for slot, name in enumerate(CAPTURED) if name in input_names)
    return settings._replace(captured_grad_slots=slots, alibi_requires_grad="alibi_slopes" in input_names)


def compute_input_grads(run_backward: RunBackward, tensors: Tensors, input_names: Sequence[str]) -> Tensors:
    """Return the gradients of `input_names` from `run_backward(tensors)`, by input name and in each input's dtype."""
    for name in input_names:
        if name not in DIFFERENTIABLE:
            raise NotImplementedError(
                f"{name} requires a gradient, but only {', '.join(QKV_INPUTS)}, mask, sinks, alibi_slopes and the "
                "tensors that score_mod reads can have one"
            )
    grads = run_backward(tensors)
    return {
        name: grads[f"grad_{name}"] if name in QKV_INPUTS else grads[f"grad_{name}"].to(tensors[name].dtype)
        for name in input_names
    }


def plan_gradients(tensors: Tensors, settings: Settings, with_mask: bool) -> RunBackward:
    """Return a function that adds `delta` and the gradients to `tensors`, which has the inputs and `BACKWARD_INPUTS`.

    The gradients of `QKV_INPUTS` have their inputs' dtypes, and the others are float32.
    """
    problem = build_backward_problem(tensors, settings)
    if "out_residual" not in tensors and tensors["out"].dtype != torch.float32:
        return partial(_recompute_and_run_backward, settings, with_mask)
    backward_plan = plans.plan_backward(tensors, problem, with_mask)
    run: Callable[[Tensors], object] = backward_plan.run
    if settings.score_mod_grad_inputs:
        count_terms = partial(backward_plan.problem.count_gradient_terms, tensors)
        limb_counts = {name: exact_sums.count_limbs(count_terms(name)) for name in settings.score_mod_grad_inputs}
        run = partial(_run_with_exact_sums, run, limb_counts)

    def run_backward(tensors: Tensors) -> Tensors:
        run(tensors)
        if with_mask:
            terms = tensors["grad_mask"] if "grad_mask" in tensors else compute_row_bias_grad(tensors)
            tensors["grad_mask"] = sum_to_shape(terms, tensors["mask"].shape)
        if "sinks" in tensors:
            tensors["grad_sinks"] = sum_to_shape(_compute_sink_grad(tensors), (len(tensors["sinks"]), 1)).flatten()
        return tensors

    return run_backward


def _run_with_exact_sums(run: Callable[[Tensors], object], limb_counts: dict[str, int], tensors: Tensors) -> None:
    """Call `run(tensors)` with superaccumulators for the tensors in `limb_counts`, then reduce them to gradients."""
    for name, limb_count in limb_counts.items():
        tensors[f"grad_{name}"] = tensors[name].new_zeros(tensors[name].shape, dtype=torch.float32)
        tensors[f"limbs_{name}"] = exact_sums.allocate_limbs(limb_count, tensors[name])
    run(tensors)
    for name in limb_counts:
        exact_sums.add_limbs(tensors[f"grad_{name}"], tensors.pop(f"limbs_{name}"))


def _recompute_and_run_backward(settings: Settings, with_mask: bool, tensors: Tensors) -> Tensors:
    """Run the backward pass of a call that saved no `out_residual`, such as one in an exported program."""
    inputs = {name: tensor for name, tensor in tensors.items() if name in INPUT_AXES}
    get_cached_plan(plans.plan_forward, inputs, build_seeded_problem, TRAINING_OUTPUTS, settings).run(inputs)
    tensors |= {name: inputs[name] for name in OUTPUT_AXES}
    return get_cached_plan(plan_gradients, tensors, settings, with_mask)(tensors)


def _compute_sink_grad(tensors: Tensors) -> Tensor:
    """Return each row's contribution to the gradient of `sinks`. A sink acts as a key whose value is zero."""
    sinks, lse = tensors["sinks"][:, None], tensors["lse"]
    sink_probs = torch.where(lse == torch.inf, 1.0, torch.exp(sinks - lse - tensors["lse_residual"]))
    return torch.where(lse == -torch.inf, 0.0, -sink_probs * tensors["delta"])


def compute_row_bias_grad(tensors: Tensors) -> Tensor:
    """Return the `[B,N,S,1]` gradient of a bias that is constant along each row.

    If the bias were added to the sink too, it would shift only the LSE. So its gradient is the LSE's minus the sink's.
    """
    grad_lse = torch.where(tensors["lse"] == -torch.inf, 0.0, tensors.get("grad_lse", 0.0)).float()
    return (grad_lse - _compute_sink_grad(tensors) if "sinks" in tensors else grad_lse)[..., None]


def sum_to_shape(terms: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum `terms` to `shape`. A CPU uses `cumsum`, because the order of `sum` depends on the thread count."""
    padded_shape = (*[1] * (terms.ndim - len(shape)), *shape)
    for axis, size in enumerate(padded_shape):
        if terms.shape[axis] != size:
            use_cumsum = terms.is_cpu and terms.shape[axis] > 0
            terms = terms.cumsum(axis).narrow(axis, -1, 1).clone() if use_cumsum else terms.sum(axis, keepdim=True)
    return terms.contiguous().view(shape)

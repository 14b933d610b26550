"""The entry points through which the public functions run a call."""

from typing import Any

from cann_bench.runtime import autocast, dispatch, library, plans
from cann_bench.runtime import migrations as migrations  # importing it defines its ops
from cann_bench.runtime.internals import may_autocast
from cann_bench.runtime.plan_cache import get_cached_plan
from cann_bench.runtime.plans import Results
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import ProblemBuilder, build_append_problem, build_problem


def run_attention(builder: ProblemBuilder, tensors: Tensors, *arguments: Any) -> Results:
    """Run the call that `builder(tensors, *arguments)` validates. Return its output, and its LSE or None."""
    if may_autocast():
        tensors = autocast.cast_inputs(tensors)
    return dispatch.dispatch_forward(builder, tensors, arguments, _run_via_dispatcher)


def build_problem_from_fields(tensors: Tensors, *settings: Any) -> Problem:
    return build_problem(tensors, Settings(*settings))


def _run_via_dispatcher(problem: Problem, tensors: Tensors) -> Results:
    if any(hasattr(tensor, "device_mesh") for tensor in tensors.values()):
        if problem.settings.functions:
            raise NotImplementedError(
                "score_mod and mask_mod cannot take DTensors: call attention on each rank's to_local() tensors"
            )
        from cann_bench.runtime import sharded  # importing DTensor takes a second

        return dispatch.run_in_memory_order(sharded.attend_dtensors, problem, tensors)
    return dispatch.run_via_dispatcher(problem, tensors)


def run_append(tensors: Tensors, k_scale: float, v_scale: float) -> None:
    if may_autocast():
        tensors = autocast.cast_inputs(tensors)
    if dispatch.can_bypass_dispatcher(tensors):
        get_cached_plan(plans.plan_append, tensors, k_scale, v_scale)(tensors)
        return
    problem = build_append_problem(tensors, k_scale, v_scale)
    dispatch.check_no_derivatives(tensors, "append_kv")
    library.call_append_op(tensors, problem.k_scale, problem.v_scale)

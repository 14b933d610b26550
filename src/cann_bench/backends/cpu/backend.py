"""Implements `Backend` for CPUs."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from cann_bench.backends import Launch
from cann_bench.backends.cpu.compiler import target
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.isa import INSTRUCTIONS
from cann_bench.backends.cpu.kernels import append, backward, forward
from cann_bench.backends.cpu.launch import make_launch
from cann_bench.backends.cpu.plan import make_append_job, make_attention_job
from cann_bench.backends.cpu.prefetch_tuning import select_prefetch_config
from cann_bench.spec.problem import AppendProblem, Problem
from cann_bench.spec.tensors import ROW_TENSORS, Tensors


def get_info() -> dict[str, str]:
    return {
        "instruction set": f"{target.INSTRUCTION_SET} ({target.LANES} lanes)",
        "matmul instructions": ", ".join(repr(x) for x in INSTRUCTIONS if x.is_available()),
        "compiled for": target.CPU_NAME,
    }


def plan_forward(problem: Problem, tensors: Tensors) -> Launch:
    return _plan_with_contiguous_rows(partial(_plan_attention, forward.run_forward, problem), tensors, "out")


def plan_backward(problem: Problem, tensors: Tensors) -> Launch:
    return _plan_with_contiguous_rows(partial(_plan_attention, backward.run_backward, problem), tensors)


def plan_append(problem: AppendProblem, tensors: Tensors) -> Launch:
    return _plan_with_contiguous_rows(lambda x: make_launch(append.run_append, make_append_job(problem, x), x), tensors)


def _plan_attention(kernel: Callable[[Job], int], problem: Problem, tensors: Tensors) -> Launch:
    job = make_attention_job(problem, tensors, select_prefetch_config(problem, tensors))
    results = ("grad_q", "grad_k", "grad_v") if "grad_out" in tensors else ("out", "out_residual")
    return make_launch(kernel, job, tensors, results)


def _plan_with_contiguous_rows(plan: Callable[[Tensors], Launch], tensors: Tensors, output_name: str = "") -> Launch:
    strided = _find_strided_tensors(tensors)
    if not strided:
        return plan(tensors)
    launch: Launch | None = None

    def launch_on_copies(tensors: Tensors) -> None:
        nonlocal launch
        contiguous = tensors | {name: _make_rows_contiguous(tensors[name]) for name in strided}
        launch = launch or plan(contiguous)
        launch(contiguous)
        if output_name in strided:
            tensors[output_name].copy_(contiguous[output_name])

    return launch_on_copies


def _find_strided_tensors(tensors: Tensors) -> list[str]:
    """Return the tensors whose last axis is not contiguous, except broadcast masks and caches, which stay in place."""
    return [
        name
        for name, tensor in tensors.items()
        if (name in ROW_TENSORS or (name == "mask" and tensor.ndim and tensor.stride(-1)))
        and not name.endswith("_cache")
        and tensor.stride(-1) != 1
        and tensor.shape[-1] > 1
        and tensor.numel()
    ]


def _make_rows_contiguous(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` with a contiguous last axis. Broadcast axes stay broadcast."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:-1])
    return tensor[distinct].contiguous().expand(tensor.shape)

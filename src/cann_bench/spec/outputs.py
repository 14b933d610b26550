"""The shapes, strides and dtypes of a back end's outputs."""

from typing import NamedTuple

import torch

from cann_bench.spec.problem import Problem
from cann_bench.spec.tensors import OUTPUT_AXES, QKV_INPUTS, Tensors

TRAINING_OUTPUTS = tuple(OUTPUT_AXES)
"""The forward outputs that a backward pass needs."""


class OutputSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def make_dense_spec(shape: tuple[int, ...], dtype: torch.dtype = torch.float32, transposed: bool = False) -> OutputSpec:
    strides, stride = [0] * len(shape), 1
    for axis in (3, 1, 2, 0) if transposed else reversed(range(len(shape))):
        strides[axis] = stride
        stride *= torch.sym_max(shape[axis], 1)  # type: ignore[assignment]
    return OutputSpec(tuple(shape), tuple(strides), dtype)


def get_forward_specs(problem: Problem, names: tuple[str, ...] = ()) -> dict[str, OutputSpec]:
    """Return the specs of `names`, by default those that the call returns. A float32 output has no residual."""
    out = make_dense_spec(problem.out_shape, problem.out_dtype, problem.settings.transposed)
    lse = make_dense_spec(problem.lse_shape)
    specs = {"out": out, "lse": lse, "lse_residual": lse}
    if problem.out_dtype != torch.float32:
        specs["out_residual"] = out._replace(dtype=torch.bfloat16)  # in float16 it would underflow
    names = names or (("out", "lse") if problem.settings.return_lse else ("out",))
    return {name: specs[name] for name in names if name in specs}


def get_backward_specs(problem: Problem, tensors: Tensors, with_mask: bool) -> dict[str, OutputSpec]:
    """Return the specs of `delta` and the gradients. A mask that is constant along rows needs no buffer."""
    specs = {
        f"grad_{name}": make_dense_spec(tensors[name].shape, tensors[name].dtype, problem.settings.transposed)
        for name in QKV_INPUTS
        if name in tensors
    }
    specs["delta"] = make_dense_spec(problem.lse_shape)
    if with_mask:
        batch_size, num_heads, seqlen_q, seqlen_k = (1, 1, 1, 1, *tensors["mask"].shape)[-4:]
        if seqlen_k == problem.seqlen_k:
            # Per-head partial sums let heads run in parallel. They are small only if the mask broadcasts over queries.
            leading_shape = (problem.batch_size, problem.num_q_heads) if seqlen_q == 1 else (batch_size, num_heads)
            specs["grad_mask"] = make_dense_spec((*leading_shape, seqlen_q, seqlen_k))
    return specs

"""Forward-mode, second and higher derivatives. No kernel computes them, so autograd differentiates `composite`.

They need memory for the `[B,N,S,T]` scores. A first reverse-mode derivative runs on the kernels instead.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from cann_bench.runtime import composite
from cann_bench.runtime.internals import get_active_transforms, has_tangents, is_transforming
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import INPUT_AXES, Tensors
from cann_bench.spec.validation import build_seeded_problem

_OUTPUT_GRADS = "grad_out", "grad_lse"
GRADIENT_INPUTS = (*_OUTPUT_GRADS, *INPUT_AXES)
"""The tensors that determine a call's gradients. Its saved outputs are recomputed, so they get no gradient."""


def requires_composite(tensors: Tensors) -> bool:
    """Return whether a call on `tensors` cannot use the kernels' ops.

    They have no forward-mode derivative, and `functionalize` rejects the `autograd.Function` that other transforms use.
    """
    return has_tangents(tensors) or get_active_transforms() > {"Functionalize"}


def compute_attention(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of `problem`, computed by ops that have every derivative."""
    if not composite.is_dense(problem, tensors):
        raise NotImplementedError(
            "varlen_attention, paged_attention and calls with indices have no forward-mode or second derivative, and "
            "cannot run under torch.func.functionalize together with another transform: "
            "pad the sequences and call attention() with a mask"
        )
    with _disable_autocast(tensors["q"].device):
        return composite.compute_attention(problem, tensors)


def compute_gradients(tensors: Tensors, settings: Settings, input_names: Sequence[str]) -> Tensors:
    """Return the gradients of `input_names`, keyed by those names. `tensors` holds the call's `GRADIENT_INPUTS`."""

    def run_forward(inputs: Tensors) -> Tensors:
        results = compute_attention(build_seeded_problem(inputs, settings), inputs)
        return dict(zip(_OUTPUT_GRADS, results, strict=True))

    inputs = {name: tensor for name, tensor in tensors.items() if name in INPUT_AXES}
    cotangents = {name: tensors[name] for name in _OUTPUT_GRADS if name in tensors}
    return _compute_vjp(run_forward, inputs, input_names, cotangents)


def differentiate_gradients(
    tensors: Tensors, settings: Settings, cotangents: Tensors, input_names: Sequence[str]
) -> Tensors:
    """Return the vector-Jacobian product of `compute_gradients` with `cotangents`, for each of `input_names`."""
    run_backward = partial(compute_gradients, settings=settings, input_names=list(cotangents))
    return _compute_vjp(run_backward, tensors, input_names, cotangents)


def _compute_vjp(
    function: Callable[[Tensors], Tensors], tensors: Tensors, input_names: Sequence[str], cotangents: Tensors
) -> Tensors:
    """Return the gradients of `input_names`, given the `cotangents` of some outputs of `function(tensors)`."""

    def compute_outputs(primals: Tensors) -> Tensors:
        outputs = function(tensors | primals)
        return {name: outputs[name].to(cotangent.dtype) for name, cotangent in cotangents.items()}

    with _disable_autocast(tensors["q"].device):
        # `torch.func` forbids `requires_grad_` inside a transform, and its `vjp` forbids saved-tensor hooks.
        if is_transforming():
            return torch.func.vjp(compute_outputs, {name: tensors[name] for name in input_names})[1](cotangents)[0]
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the gradients apart when one tensor is the query, the key and the value.
            primals = {name: tensors[name].view_as(tensors[name]).requires_grad_() for name in input_names}
            outputs = {name: output for name, output in compute_outputs(primals).items() if output.requires_grad}
        output_grads = [cotangents[name] for name in outputs]
        grads = torch.autograd.grad(
            [*outputs.values()], [*primals.values()], output_grads, create_graph=create_graph, materialize_grads=True
        )
    return dict(zip(input_names, grads, strict=True))


def _disable_autocast(device: torch.device) -> torch.autocast | nullcontext[None]:
    """Return a context in which matmuls on `device` stay in float32, as the kernels' do."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)

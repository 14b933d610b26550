"""Runs attention with the `Recording` of a `score_mod` and a `mask_mod`."""

from typing import Any

import torch
from torch import Tensor

from cann_bench.runtime.calls import run_attention
from cann_bench.runtime.plans import Results
from cann_bench.spec.problem import Problem
from cann_bench.spec.scores.packing import pack_captured
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.tensors import CAPTURED, Tensors
from cann_bench.spec.validation import ProblemBuilder, build_problem

_KERNEL_DTYPES = dict.fromkeys((torch.uint8, torch.int8, torch.int16), torch.int32)  # kernels load no narrower integer


def run_recorded_attention(recording: Recording, builder: ProblemBuilder, tensors: Tensors, *arguments: Any) -> Results:
    """Return `run_attention(builder, tensors, *arguments)` with the functions of `recording` applied."""
    recording.captured = [x if x.ndim else _move_scalar(x, recording.device) for x in recording.captured]
    recording = pack_captured(recording)
    for name, tensor in zip(CAPTURED, recording.captured, strict=False):
        tensors[name] = tensor.to(_KERNEL_DTYPES.get(tensor.dtype, tensor.dtype))
    functions = recording.text, tuple(recording.integers), tuple(recording.floats)
    return run_attention(_build_recorded_problem, tensors, *functions, builder, *arguments)


def _move_scalar(scalar: Tensor, device: torch.device) -> Tensor:
    """Return the 0-d tensor `scalar` on `device`. As in PyTorch's own ops, it may come from any other device."""
    if scalar.is_cpu and device.type != "cpu":
        # The product takes `scalar` as a kernel argument. A copy would synchronize, and no CUDA graph can capture it.
        return torch.ones((), dtype=scalar.dtype, device=device) * scalar
    return scalar.to(device)


def _build_recorded_problem(
    tensors: Tensors, text: str, integers: tuple, floats: tuple, builder: ProblemBuilder, *arguments: Any
) -> Problem:
    settings = builder(tensors, *arguments).settings
    return build_problem(tensors, settings._replace(functions=text, integers=integers, floats=floats))

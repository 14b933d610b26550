"""The interface of a back end, and the selection of one for a device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Literal, Protocol, cast

import torch

from cann_bench.spec.problem import AppendProblem, Problem
from cann_bench.spec.tensors import Tensors

Launch = Callable[[Tensors], None]
"""Runs a planned call. It is cached and reused, from any thread, for tensors with the same names, shapes, strides,
dtypes and device as those it was planned for. So it must not hold a tensor, an address or a tensor's value."""


class Backend(Protocol):
    def plan_forward(self, problem: Problem, tensors: Tensors) -> Launch:
        """Return a launch that fills `out`, and any other output that `tensors` has."""

    def plan_append(self, append: AppendProblem, tensors: Tensors) -> Launch: ...

    def plan_backward(self, problem: Problem, tensors: Tensors) -> Launch:
        """Return a launch that reads the inputs, the outputs, `grad_out` and any `grad_lse`, and fills these tensors.

        `grad_q`, `grad_k`, `grad_v`, `grad_q_rope` and `grad_k_rope`, in the inputs' shapes and dtypes.
        `delta`: each row's `sum(grad_out * (out + out_residual)) - grad_lse`, in float32.
        `grad_mask`, if present: the scores' gradients, summed to float32 [B, N, 1, T] or [B or 1, N or 1, S, T]. It
        is zeroed beforehand.
        """


_MODULES = {"cpu": "cann_bench.backends.cpu.backend", "triton": "cann_bench.backends.triton.backend"}
_DEFAULT_BACKENDS = {"cpu": "cpu", "cuda": "triton", "npu": "triton"}

backend_override: ContextVar[str | None] = ContextVar("cann_bench_backend", default=None)


@contextmanager
def use_backend(name: Literal["cpu", "triton"]) -> Iterator[None]:
    """Run this thread's calls on the back end `name`, instead of their device's default."""
    if name not in tuple(_MODULES):
        raise ValueError(f"the back end's name must be 'cpu' or 'triton', got {name!r}")
    token = backend_override.set(name)
    try:
        yield
    finally:
        backend_override.reset(token)


def get_backend_name(device: torch.device) -> str:
    if device.type not in _DEFAULT_BACKENDS:
        raise ValueError(
            f"no back end supports device {device}: tensors must be on one of {', '.join(_DEFAULT_BACKENDS)}"
        )
    name = backend_override.get() or _DEFAULT_BACKENDS[device.type]
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"use_backend('cpu') needs tensors on the CPU, got device {device}")
    return name


def get_backend(device: torch.device) -> Backend:
    """Return the back end for `device`. It is imported on first use, so importing the package needs only torch."""
    return cast(Backend, import_module(_MODULES[get_backend_name(device)]))

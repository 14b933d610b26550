"""Defines ops in a way that survives this package being imported twice, as it is in CANN's evaluation.

PyTorch keeps an op for the life of the process and rejects a second definition. So the first import defines each op,
with wrappers that look up its functions by name in the latest import.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

Function = Callable[..., Any]


def define_op(
    schema: str,
    fake: Function | None = None,
    derivative: tuple[Function, Function] | None = None,
    tags: Sequence[torch.Tag] = (),
    trace: Function | None = None,
    **kernels: Function,
) -> None:
    """Define the op `schema` with `kernels`, keyed by dispatch key. `derivative` is `(setup_context, backward)`.

    `trace` replaces the `__torch_dispatch__` of the mode that traces graphs. Each function may be a `partial`.
    """
    name, signature = schema.split("(", 1)
    if hasattr(torch.ops.cann_bench, name):
        return
    qualified_name = f"cann_bench::{name}"
    torch.library.define(qualified_name, f"({signature}", tags=tags)
    for key, kernel in kernels.items():
        torch.library.impl(qualified_name, key, _bind_to_latest_import(kernel))
    if fake:
        torch.library.register_fake(qualified_name, _bind_to_latest_import(fake))
    if trace:
        torch.library.register_torch_dispatch(qualified_name, ProxyTorchDispatchMode, _bind_to_latest_import(trace))
    if derivative:
        setup_context, backward = map(_bind_to_latest_import, derivative)
        torch.library.register_autograd(qualified_name, backward, setup_context=setup_context)


def _bind_to_latest_import(function: Function) -> Function:
    function, bound = (function.func, function.args) if isinstance(function, partial) else (function, ())
    module, name = function.__module__, function.__name__
    return lambda *arguments, **keywords: getattr(import_module(module), name)(*bound, *arguments, **keywords)

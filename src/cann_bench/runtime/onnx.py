"""What `torch.onnx.export` records for a call: the standard ops of `composite`, or an error if it has none."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cann_bench.runtime import composite
from cann_bench.runtime.internals import is_exporting
from cann_bench.spec.problem import Problem
from cann_bench.spec.tensors import Tensors

_WORKAROUNDS = {
    "paged_attention": "pass the cache's keys and values to attention(), with a mask for their lengths",
    "append_kv": "concatenate the new keys and values to the earlier ones with torch.cat",
    "varlen_attention": "pad the sequences and call attention() with a mask",
}


def _make_full(size: Any, fill_value: Any, **options: Any) -> Tensor:
    """Return `torch.full(size, fill_value)`. The default exporter would round a float64 `fill_value` to float32."""
    if options.get("dtype") == torch.float64:
        return torch.tensor(fill_value, **options).expand(size)
    return torch.full(size, fill_value, **options)


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    # The TorchScript exporter rounds these toward zero.
    **dict.fromkeys(("__floordiv__", "floor_divide"), partial(torch.div, rounding_mode="floor")),
    # The default exporter has no translation of these.
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
    # The TorchScript exporter translates these only for bools.
    **dict.fromkeys(("__invert__", "bitwise_not"), lambda x: ~x if x.dtype == torch.bool else -1 - x),
    "full": _make_full,
}


def is_exporting_to_onnx() -> bool:
    """Return whether an ONNX export is running. The tracer is checked first, since `torch.onnx` is slow to import."""
    return (is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def raise_unsupported(feature: str) -> NoReturn:
    raise NotImplementedError(f"cann_bench's {feature} cannot be exported to ONNX: {_WORKAROUNDS[feature]}")


def compute_attention(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of `problem`. An exporter drops an LSE that nothing reads."""
    if "cache_seqlens" in tensors:
        raise_unsupported("paged_attention")
    if problem.is_varlen:
        raise_unsupported("varlen_attention")
    # A graph is for inference, where the `Dropout` that PyTorch's own attention exports is the identity.
    problem = problem._replace(settings=problem.settings._replace(dropout_p=0.0))
    with _ExportableOperators() if problem.settings.functions else nullcontext():
        return composite.compute_attention(problem, tensors)


class _ExportableOperators(TorchFunctionMode):
    """Replaces the operators of a score or mask function that an exporter mistranslates or lacks."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _REPLACEMENTS.get(function.__name__, function)(*arguments, **(keywords or {}))

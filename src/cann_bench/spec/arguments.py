"""Validates single arguments. Each error names the argument, its actual value and the expected one."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from cann_bench.spec.formats import get_unpacked_width
from cann_bench.spec.tensors import CAPTURED, Tensors

INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT32_MAX = torch.finfo(torch.float32).max
_REAL_TYPES: Any = (float, int, torch.SymFloat, Real)
INTEGER_TYPES: Any = (int, torch.SymInt, Integral)


def _format_value(value: object) -> str:
    return "a tensor" if isinstance(value, Tensor) else f"{value!r:.60} ({type(value).__name__})"


def check_bool(name: str, value: Any) -> bool:
    if not (isinstance(value, _REAL_TYPES) or type(value).__module__ == "numpy") or value not in (False, True):
        raise TypeError(f"{name} must be a bool, got {_format_value(value)}")
    return bool(value)


def check_float(name: str, value: Any, minimum: float = -FLOAT32_MAX, maximum: float = FLOAT32_MAX) -> float:
    if not isinstance(value, _REAL_TYPES):
        raise TypeError(f"{name} must be a number, got {_format_value(value)}")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be a finite number from {minimum:.3g} to {maximum:.3g}, got {value}")
    return torch.sym_float(value)


def check_int(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if not isinstance(value, INTEGER_TYPES):
        raise TypeError(f"{name} must be an int, got {_format_value(value)}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum != math.inf and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return torch.sym_int(value)


class TensorValidator:
    """Validates a call's tensors, and checks that each named axis has the same size in all of them."""

    def __init__(self, tensors: Tensors, labels: Mapping[str, str]) -> None:
        """Check the types and devices of `tensors`. `labels` maps our names to the caller's, for error messages."""
        self.tensors = tensors
        self.labels = labels
        self.sizes: dict[str, int] = {}
        self._axis_sources: dict[str, str] = {}
        first = next(iter(tensors))
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self.get_label(name)} must be a tensor, got {_format_value(tensor)}")
            if tensor.layout != torch.strided or tensor.is_nested:
                kind = "nested" if tensor.is_nested else tensor.layout
                raise TypeError(f"{self.get_label(name)} must be a dense tensor, got a {kind} one")
            if tensor.device != tensors[first].device:
                raise ValueError(
                    f"{self.get_label(name)} is on device {tensor.device}, "
                    f"but must match {self.get_label(first)} on {tensors[first].device}"
                )

    def get_label(self, name: str) -> str:
        return self.labels.get(name, "a tensor that score_mod or mask_mod reads" if name in CAPTURED else name)

    def check_dtype(self, name: str, allowed: Sequence[torch.dtype]) -> None:
        if (dtype := self.tensors[name].dtype) not in allowed:
            expected = " or ".join(dict.fromkeys(map(str, allowed)))
            raise TypeError(f"{self.get_label(name)} must have dtype {expected}, got {dtype}")

    def check_tensor(self, name: str, axes: Sequence[str], dtypes: Sequence[torch.dtype]) -> None:
        """Check the rank, dtype and axis sizes of the tensor `name`, if it is present."""
        if name not in self.tensors:
            return
        shape = self.tensors[name].shape
        if len(shape) != len(axes):
            raise ValueError(
                f"{self.get_label(name)} must have {len(axes)} dimensions [{', '.join(axes)}], "
                f"got {len(shape)}: shape {list(shape)}"
            )
        self.check_dtype(name, dtypes)
        for axis, size in zip(axes, (*shape[:-1], get_unpacked_width(self.tensors[name])) if axes else (), strict=True):
            self.bind_axis(name, axis, size)

    def check_scalar_or_vector(self, name: str, axis: str, dtypes: Sequence[torch.dtype]) -> None:
        """Check that the tensor `name`, if it is present, is a vector along `axis` or a 0-d tensor that broadcasts."""
        if name in self.tensors:
            self.check_tensor(name, [axis] if self.tensors[name].ndim else [], dtypes)

    def bind_axis(self, name: str, axis: str, size: int) -> None:
        if axis not in self.sizes:
            self.sizes[axis], self._axis_sources[axis] = size, name
        elif size != self.sizes[axis]:
            raise ValueError(
                f"{self.get_label(name)} has {axis} {size} (shape {list(self.tensors[name].shape)}), "
                f"but must match {self.get_label(self._axis_sources[axis])}, which has {axis} {self.sizes[axis]}"
            )

    def check_paired(self, first: str, second: str) -> None:
        if (first in self.tensors) != (second in self.tensors):
            present, missing = map(self.get_label, (first, second) if first in self.tensors else (second, first))
            raise ValueError(f"{present} was given, so {missing} must be a tensor too, got None")

    def check_cu_seqlens(self, name: str) -> None:
        """Check that the tensor `name`, if it is present, is a vector of `batch size + 1` integers."""
        if name in self.tensors:
            self.check_tensor(name, [f"batch size + 1 of {name}"], INDEX_DTYPES)
            if self.tensors[name].shape[0] == 0:
                raise ValueError(f"{self.get_label(name)} must start with a 0, got an empty tensor")
            self.bind_axis(name, "batch size", self.tensors[name].shape[0] - 1)

    def check_writable(self, name: str) -> None:
        """Reject the tensor `name` if its elements overlap in memory, as they do after `expand` or `unfold`."""
        if name not in self.tensors:
            return
        tensor = self.tensors[name]
        axes = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
        is_tracing = torch.compiler.is_compiling()  # ordering symbolic strides would add guards
        extent = 1
        for stride, size in axes if is_tracing else sorted(axes):
            if stride < extent and tensor.numel() > 0:
                raise ValueError(
                    f"{self.get_label(name)} is written to, so its elements must not overlap; "
                    f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
                )
            extent += 0 if is_tracing else stride * (size - 1)

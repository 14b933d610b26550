"""The proxies that replace tensors in `score_mod` and `mask_mod`, and forward each operation to a `Recording`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

_BINARY_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
OPERATORS = *_BINARY_OPERATORS, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"
_DATA_DEPENDENT_METHODS = "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"


def _raise_data_dependent(*_: Any) -> NoReturn:
    raise TypeError(
        "score_mod and mask_mod cannot convert their arguments to Python values, as if, and, or, not, min, max, "
        "item() and list indexing do: use torch.where, &, |, ~, torch.minimum, torch.maximum and tensors"
    )


class Proxy:
    """A symbolic tensor, like `torch.fx.Proxy`."""

    recording: Any
    shape: torch.Size
    ndim: int
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        values = [*arguments, *(keywords or {}).values()]
        leaves = (x for value in values for x in (value if isinstance(value, (tuple, list)) else [value]))
        recording = next(x for x in leaves if isinstance(x, Proxy)).recording
        return recording.add_torch_function(function, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"score_mod and mask_mod cannot use Tensor.{name}")
        return lambda *arguments, **keywords: self.recording.add_call("Tensor", name, [self, *arguments], keywords)

    def __getitem__(self, index: Any) -> Any:
        return self.recording.add_indexing(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise NotImplementedError("score_mod and mask_mod cannot assign to elements: use torch.where or torch.stack")

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("score_mod and mask_mod cannot iterate over a 0-d tensor")
        return iter([self[i] for i in range(self.shape[0])])

    def __matmul__(self, other: Any) -> Any:
        return self.matmul(other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.recording.add_call("Tensor", "matmul", [other, self], {})

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    @property
    def T(self) -> Any:
        return self.permute(*reversed(range(self.ndim)))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    @property
    def device(self) -> torch.device:
        return self.recording.device


def _make_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def record_operator(self: Proxy, *other: Any) -> Any:
        return self.recording.add_call("Tensor", f"__{name}__", [*other, self] if reflected else [self, *other], {})

    return record_operator


for _name in OPERATORS:
    setattr(Proxy, f"__{_name}__", _make_operator(_name))
for _name in _BINARY_OPERATORS:
    setattr(Proxy, f"__r{_name}__", _make_operator(_name, reflected=True))
    setattr(Proxy, f"__i{_name}__", _make_operator(f"i{_name}"))
for _name in _DATA_DEPENDENT_METHODS:
    setattr(Proxy, _name, _raise_data_dependent)


class ScalarProxy(Proxy):
    """A 0-d tensor, which is the value `name` of the recording."""

    shape, ndim = torch.Size(), 0

    def __init__(self, recording: Any, name: str, dtype: torch.dtype | None = None) -> None:
        self.recording, self.name, self._dtypes_by_name = recording, name, {name: dtype}  # `+=` changes `name`

    def __copy__(self) -> ScalarProxy:
        return ScalarProxy(self.recording, self.name, self._dtypes_by_name.get(self.name))

    @property
    def dtype(self) -> torch.dtype:
        return self._dtypes_by_name.get(self.name) or self.recording.infer_dtype(self.name)


class ArrayProxy(Proxy):
    """A small tensor of any shape, unrolled into a NumPy array of `ScalarProxy`s. Its views share those objects."""

    def __init__(self, recording: Any, elements: np.ndarray) -> None:
        self.recording, self.elements = recording, elements
        self.shape, self.ndim = torch.Size(elements.shape), elements.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.elements.flat[0].dtype


class CapturedProxy(Proxy):
    """A partially indexed captured tensor, whose loads are deferred. `indices` has None for each unindexed axis."""

    def __init__(self, recording: Any, tensor: Tensor, indices: list[Any] | None = None) -> None:
        self.recording, self.tensor = recording, tensor
        self.indices = [None] * tensor.ndim if indices is None else indices
        self.unindexed_axes = [axis for axis, index in enumerate(self.indices) if index is None]
        self.ndim = len(self.unindexed_axes)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size([self.tensor.shape[axis] for axis in self.unindexed_axes])

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

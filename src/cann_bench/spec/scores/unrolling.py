"""Unrolls the small tensors in `score_mod` and `mask_mod` into scalar instructions, so back ends see only scalars."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cann_bench.spec.scores.dtypes import CAST_METHODS
from cann_bench.spec.scores.proxies import OPERATORS, ArrayProxy, CapturedProxy, Proxy, ScalarProxy

MAX_ELEMENTS = 32  # each element is separate code in the kernels, so this bounds their compile time

# Pointwise ops that lack `torch.Tag.pointwise` in some supported version of PyTorch
_POINTWISE_OPS = frozenset(
    (
        *(f"__{name}__" for name in OPERATORS),
        *CAST_METHODS,
        *("detach", "clone", "contiguous", "zeros_like", "ones_like", "full_like", "where", "masked_fill"),
        *("absolute", "negative", "subtract", "multiply", "divide", "true_divide", "floor_divide", "fix", "isfinite"),
        *("less", "less_equal", "greater", "greater_equal", "not_equal", "clip", "square"),
        *("logsigmoid", "softplus", "softsign", "gelu", "elu", "selu", "celu", "silu", "mish", "expit"),
        *("leaky_relu", "relu6", "hardtanh", "hardsigmoid", "hardswish", "tanhshrink"),
    )
)


def build_array(elements: Iterable[ScalarProxy], shape: Sequence[int]) -> np.ndarray:
    """Return `elements` as an array of `shape`, which is checked before the first element is taken."""
    _check_element_count(shape)
    return np.fromiter(elements, object).reshape(shape)


def _check_element_count(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise NotImplementedError(
            f"score_mod and mask_mod compute with tensors of 1 to {MAX_ELEMENTS} elements, got shape {list(shape)}: "
            "index more axes. To add a long dot product to the scores, pass its operands as q_rope and k_rope"
        )


def make_proxy(recording: Any, elements: np.ndarray) -> Any:
    return ArrayProxy(recording, elements) if elements.ndim else elements.item()


def unroll_tensor(recording: Any, x: Any) -> np.ndarray:
    """Return the elements of `x`, a tensor or a proxy, as an array of scalar proxies."""
    if isinstance(x, ArrayProxy):
        return x.elements
    if isinstance(x, ScalarProxy):
        return build_array([x], ())
    if isinstance(x, Tensor):
        x = CapturedProxy(recording, x)
    if not isinstance(x, CapturedProxy):
        raise TypeError(f"score_mod or mask_mod expected a tensor, got {type(x).__name__}")
    _check_element_count(x.shape)
    shape = [int(size) for size in x.shape]
    return build_array((_load_element(x, position) for position in np.ndindex(*shape)), shape)


def _load_element(source: CapturedProxy, position: Sequence[int]) -> ScalarProxy:
    constants = map(source.recording.add_constant, position)
    return source.recording.add_load(source.tensor, [next(constants) if x is None else x for x in source.indices])


def to_scalar(recording: Any, x: Tensor | Proxy) -> ScalarProxy:
    if isinstance(x, Tensor) and not x.ndim:
        return recording.add_load(x, [])
    if x.numel() != 1:
        raise NotImplementedError(
            f"score_mod or mask_mod needs one element, got shape {list(x.shape)}: index every axis, or reduce it"
        )
    return unroll_tensor(recording, x).item()


def map_elements(recording: Any, namespace: str, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Return the result of the pointwise op `name`, recorded for each element of its broadcast operands."""
    operands: dict[Any, Any] = dict(enumerate(arguments)) | keywords
    arrays = {key: unroll_tensor(recording, x) for key, x in operands.items() if isinstance(x, (Tensor, Proxy))}
    if not any(array.ndim for array in arrays.values()):
        raise TypeError("score_mod and mask_mod cannot compute with a NumPy array: convert it to a tensor")
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    if math.prod(shape) > 1:
        if not _is_pointwise(name):
            raise NotImplementedError(f"score_mod and mask_mod cannot use {name} on a tensor of shape {list(shape)}")
        arrays = _cast_scalar_operands(arrays)
    arrays = {key: np.broadcast_to(array, shape) for key, array in arrays.items()}

    def record_element(position: tuple[int, ...]) -> ScalarProxy:
        values = operands | {key: array[position] for key, array in arrays.items()}
        return recording.add_call(namespace, name, [values.pop(index) for index in range(len(arguments))], values)

    return ArrayProxy(recording, build_array(map(record_element, np.ndindex(*shape)), shape))


@cache
def _is_pointwise(name: str) -> bool:
    if name in _POINTWISE_OPS:
        return True
    op = getattr(torch.ops.aten, name, None)
    return op is not None and any(torch.Tag.pointwise in getattr(op, overload).tags for overload in op.overloads())


def _cast_scalar_operands(arrays: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
    """Apply PyTorch's rule that a 0-d operand takes the dtype of the operands with axes, within a dtype category."""
    scalars = {key: array.item() for key, array in arrays.items() if not array.ndim}
    if not scalars:
        return arrays
    dtype = reduce(torch.promote_types, (array.flat[0].dtype for array in arrays.values() if array.ndim))
    return arrays | {
        key: build_array([x.to(dtype)], ())
        for key, x in scalars.items()
        if x.dtype not in (dtype, torch.bool) and torch.can_cast(x.dtype, dtype)
    }

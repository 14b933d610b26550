"""Decompositions of reductions, matrix products and shape ops on small tensors into pointwise ops.

A function with an op's name has that op's parameters, result dtype and derivative, at ties and zeros too.
"""

import math
import operator
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from torch import Tensor

from cann_bench.spec.scores.proxies import ArrayProxy, Proxy
from cann_bench.spec.scores.unrolling import build_array, make_proxy, unroll_tensor

_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim", "ord": "p"}


def call_decomposition(recording: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Return the result of `TABLE[name]`, whose tensor arguments are unrolled first."""

    def unroll_argument(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return tuple(map(unroll_argument, x))
        return make_proxy(recording, unroll_tensor(recording, x)) if isinstance(x, (Tensor, Proxy)) else x

    keywords = {_KEYWORD_ALIASES.get(key, key): unroll_argument(x) for key, x in keywords.items() if x is not None}
    return TABLE[name](*map(unroll_argument, arguments), **keywords)


def _to_dtype(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else x.to(dtype)


def _to_accumulator_dtype(x: Any) -> Any:
    return _to_dtype(x, torch.promote_types(x.dtype, torch.float32) if x.dtype.is_floating_point else torch.int64)


def _reduce_axes(reducer: Callable[[list[Any]], Any], x: Any, dim: Any, keepdim: bool) -> Any:
    """Apply `reducer` to each group of elements of `x` along the axes `dim`, or along all if `dim` is None."""
    elements = np.atleast_1d(unroll_tensor(x.recording, x))
    axes = normalize_axis_tuple(range(elements.ndim) if dim in (None, ()) else dim, elements.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    groups = np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return make_proxy(x.recording, build_array((copy(reducer(list(group))) for group in groups), shape))


def _accumulate_axes(reducer: Callable, input: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = _to_dtype(input, dtype or (input.dtype if input.dtype.is_floating_point else torch.int64))
    return _to_dtype(_reduce_axes(reducer, _to_accumulator_dtype(x), dim, keepdim), x.dtype)


_add_all = partial(reduce, operator.add)
_sum = partial(_accumulate_axes, _add_all)


def _mean(input: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    _check_floating_point("mean", dtype or input.dtype)
    return _accumulate_axes(lambda group: _add_all(group) / len(group), input, dim, keepdim, dtype)


def _check_floating_point(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise TypeError(f"{name} in score_mod or mask_mod needs a floating-point tensor, got {dtype}")


def _reduce_logical(operation: Callable, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    result = _reduce_axes(partial(reduce, operation), input.bool(), dim, keepdim)
    return result.byte() if input.dtype == torch.uint8 else result


def _reduce_extremum(operation: Callable, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Return `amax` or `amin`, for an `operation` of `torch.maximum` or `torch.minimum`."""
    if not input.dtype.is_floating_point:
        return _reduce_axes(partial(reduce, operation), input, dim, keepdim)

    def reduce_group(group: list[Any]) -> Any:
        # The added term is 0, but divides the gradient equally among ties, which a chain of `operation` would not.
        extremum = reduce(operation, group).detach()
        differences = [x - extremum for x in group]
        ties = [x == 0 for x in differences]
        tie_count = _add_all([tie.long() for tie in ties]).clamp(min=1)
        return extremum + _add_all([x.where(tie, 0) for x, tie in zip(differences, ties, strict=True)]) / tie_count

    return _reduce_axes(reduce_group, input, dim, keepdim)


_amax, _amin = partial(_reduce_extremum, torch.maximum), partial(_reduce_extremum, torch.minimum)


def _scan_extremum(comparison: Callable, group: list[Any]) -> tuple[Any, Any]:
    """Return the first extremum or NaN in `group`, and its index."""
    best, best_index = group[0], group[0].recording.add_constant(0)
    for index, x in enumerate(group[1:], 1):
        is_better = comparison(x, best) | (x.isnan() & ~best.isnan())
        best, best_index = x.where(is_better, best), x.recording.add_constant(index).where(is_better, best_index)
    return best, best_index


def _find_extremum_index(comparison: Callable, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _reduce_axes(lambda group: _scan_extremum(comparison, group)[1], input, dim, keepdim)


def _reduce_max_or_min(name: str, input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    operation, comparison = (torch.maximum, operator.gt) if name == "max" else (torch.minimum, operator.lt)
    if other is not None or isinstance(dim, Proxy):
        return operation(input, dim if other is None else other)
    values = _reduce_axes(lambda group: _scan_extremum(comparison, group)[0], input, dim, keepdim)
    if dim is None:  # under `vmap`, as in eager `flex_attention`, the first of tied elements gets all of the gradient
        return values
    return getattr(torch.return_types, name)((values, _find_extremum_index(comparison, input, dim, keepdim)))


def _compute_safe_power(x: Any, exponent: float) -> Any:
    """Return `x ** exponent` for `x >= 0`, with a derivative of 0 at 0, as for a token's distance to itself."""
    is_zero = x == 0
    return (x.masked_fill(is_zero, 1) ** exponent).masked_fill(is_zero, 0 if exponent > 0 else math.inf)


def _vector_norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    dtype, p = dtype or input.dtype, 2 if p == "fro" else p
    _check_floating_point("norm", dtype)
    if isinstance(p, (str, Proxy)):
        raise NotImplementedError(f"the order of a norm in score_mod or mask_mod must be a Python number, got {p!r}")
    x = _to_accumulator_dtype(_to_dtype(input, dtype))
    if math.isinf(p):
        return _to_dtype((_amax if p > 0 else _amin)(x.abs(), dim, keepdim), dtype)
    if p in (0, 1):
        return _to_dtype(_sum(x.abs() if p else x != 0, dim, keepdim), dtype)
    powers = x.square() if p == 2 else _compute_safe_power(x.abs(), p)
    return _to_dtype(_compute_safe_power(_sum(powers, dim, keepdim), 1 / p), dtype)


def _linalg_norm(input: Any, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if p not in (None, "fro") and (input.ndim if dim is None else np.size(dim)) > 1:
        raise NotImplementedError(f"score_mod and mask_mod cannot use the matrix norm of order {p!r}")
    return _vector_norm(input, 2 if p is None else p, dim, keepdim, dtype)


def _normalize(input: Any, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Any:
    return input / _vector_norm(input, p, dim, True).clamp(min=eps)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = (_expand(x, np.broadcast_shapes(x1.shape, x2.shape)) for x in (x1, x2))
    return _sum(_normalize(x1, 2, dim, eps) * _normalize(x2, 2, dim, eps), dim)


def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    def reduce_group(group: list[Any]) -> Any:
        shift = reduce(torch.maximum, group).detach()
        shift = shift.masked_fill(shift.isinf(), 0)
        return _add_all([(x - shift).exp() for x in group]).log() + shift

    return _accumulate_axes(reduce_group, input if input.dtype.is_floating_point else input.float(), dim, keepdim)


def _softmax(input: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    dtype = dtype or input.dtype
    _check_floating_point("softmax", dtype)
    x = _to_accumulator_dtype(_to_dtype(input, dtype))
    exponentials = (x - _reduce_axes(partial(reduce, torch.maximum), x, dim, True).detach()).exp()
    return _to_dtype(exponentials / _sum(exponentials, dim, True), dtype)


def _vecdot(x: Any, y: Any, dim: int = -1) -> Any:
    if x.dtype != y.dtype:
        raise TypeError(f"a product in score_mod or mask_mod needs one dtype, got {x.dtype} and {y.dtype}")
    return _to_dtype(_sum(_to_accumulator_dtype(x) * _to_accumulator_dtype(y), dim), x.dtype)


def _matmul(input: Any, other: Any) -> Any:
    if not (input.ndim and other.ndim) or input.shape[-1] != other.shape[-min(other.ndim, 2)]:
        raise ValueError(f"score_mod and mask_mod cannot multiply shapes {list(input.shape)} and {list(other.shape)}")
    if other.ndim == 1:
        return _vecdot(input, other)
    return _vecdot(input[..., None], other[..., None, :, :] if input.ndim > 1 else other, -2)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = _matmul(input, weight.T)
    return product if bias is None else product + bias


def _apply_view(x: Any, function: Callable[..., np.ndarray], *arguments: Any) -> Any:
    """Return the view of `x` that NumPy's `function(elements, *arguments)` gives."""
    return make_proxy(x.recording, function(unroll_tensor(x.recording, x), *arguments))


def _collect_integers(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[int, ...]:
    """Return a shape or a list of axes that was passed as separate arguments, as one sequence or by keyword."""
    return tuple(int(n) for x in (*arguments, *keywords.values()) for n in (x if isinstance(x, tuple) else [x]))


def _reshape(input: Any, *shape: Any, **keywords: Any) -> Any:
    if shape and isinstance(shape[0], torch.dtype):
        raise NotImplementedError(f"score_mod and mask_mod cannot view a tensor as {shape[0]}")
    return _apply_view(input, np.reshape, _collect_integers(shape, keywords))


def _expand(input: Any, *shape: Any, **keywords: Any) -> Any:
    sizes = _collect_integers(shape, keywords)
    sizes = tuple(input.shape[axis - len(sizes)] if size == -1 else size for axis, size in enumerate(sizes))
    return _apply_view(input, lambda elements: build_array(np.broadcast_to(elements, sizes).flat, sizes))


def _squeeze(input: Any, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None or not input.ndim else normalize_axis_tuple(dim, input.ndim)
    return _apply_view(input, np.squeeze, tuple(axis for axis in axes if input.shape[axis] == 1))


def _flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = (normalize_axis_index(axis, max(input.ndim, 1)) for axis in (start_dim, end_dim))
    return _reshape(input, *input.shape[:start], -1, *input.shape[end + 1 :])


def _flip(input: Any, *dims: Any, **keywords: Any) -> Any:
    return _apply_view(input, np.flip, _collect_integers(dims, keywords)).clone()


def _join_tensors(function: Callable[..., np.ndarray], tensors: Sequence[Any], dim: int = 0) -> ArrayProxy:
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    elements = function([unroll_tensor(x.recording, _to_dtype(x, dtype)) for x in tensors], dim)
    return ArrayProxy(tensors[0].recording, build_array(map(copy, elements.flat), elements.shape))


TABLE: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": partial(_accumulate_axes, partial(reduce, operator.mul)),
    "count_nonzero": lambda input, dim=None: _sum(input != 0, dim),
    "any": partial(_reduce_logical, operator.or_),
    "all": partial(_reduce_logical, operator.and_),
    "amax": _amax,
    "amin": _amin,
    "max": partial(_reduce_max_or_min, "max"),
    "min": partial(_reduce_max_or_min, "min"),
    "argmax": partial(_find_extremum_index, operator.gt),
    "argmin": partial(_find_extremum_index, operator.lt),
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    **dict.fromkeys(("norm", "linalg_vector_norm"), _vector_norm),
    "linalg_norm": _linalg_norm,
    "dist": lambda input, other, p=2: _vector_norm(input - other, p),
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    **dict.fromkeys(("dot", "mv", "mm", "matmul"), _matmul),
    "linalg_vecdot": _vecdot,
    "linear": _linear,
    "outer": lambda input, vec2: input[:, None] * vec2,
    **dict.fromkeys(("view", "reshape"), _reshape),
    "expand": _expand,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda input, dim: _apply_view(input, np.expand_dims, dim),
    "transpose": lambda input, dim0, dim1: _apply_view(input, np.swapaxes, dim0, dim1),
    "permute": lambda input, *dims, **keywords: _apply_view(input, np.transpose, _collect_integers(dims, keywords)),
    "flip": _flip,
    "unbind": lambda input, dim=0: tuple(_apply_view(input, np.moveaxis, dim, 0)),
    "stack": partial(_join_tensors, np.stack),
    "cat": partial(_join_tensors, np.concatenate),
}

"""Type promotion in `score_mod` and `mask_mod`, and the compute dtypes: bool, int64, float32 and float64.

A narrower result is wrapped or rounded after its operation. So back ends and ONNX need no 8-bit or 16-bit arithmetic,
and a composite operation such as `silu` rounds once, as it does in PyTorch.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench.spec.scores.expressions import BOOL, DOUBLE, FLOAT, INT, LONG

HALF_DTYPES = torch.float16, torch.bfloat16
INTEGER_DTYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
SUPPORTED_DTYPES = torch.bool, *INTEGER_DTYPES, *HALF_DTYPES, torch.float32, torch.float64
CAST_METHODS = "to", "type", "bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"


class ValueType(NamedTuple):
    """The type that eager PyTorch gives one value of a recording."""

    dtype: torch.dtype
    is_weak: bool = False  # a Python scalar, which takes the dtype of the other operands
    depends_on_score: bool = False
    operand_dtype: torch.dtype | None = None  # the dtype to which the value's instruction promotes its operands


def check_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in SUPPORTED_DTYPES:
        names = ", ".join(str(supported).removeprefix("torch.") for supported in SUPPORTED_DTYPES)
        raise NotImplementedError(f"score_mod and mask_mod cannot use {dtype}: the supported dtypes are {names}")
    return dtype


def get_element_bits(dtype: torch.dtype) -> int:
    """Return the expression type of a load from a tensor of `dtype`."""
    default = FLOAT if dtype.is_floating_point else INT
    return {torch.bool: BOOL, torch.int64: LONG, torch.float64: DOUBLE}.get(dtype, default)


def promote_operands(operands: Sequence[ValueType]) -> torch.dtype:
    """Return the common dtype of `operands`, by PyTorch's rules for 0-d tensors and Python scalars."""
    dtype = reduce(torch.promote_types, (x.dtype for x in operands if not x.is_weak), torch.bool)
    weak_dtypes = {x.dtype for x in operands if x.is_weak}
    if torch.float64 in weak_dtypes and not dtype.is_floating_point:
        return torch.float32
    return torch.int64 if dtype == torch.bool and torch.int64 in weak_dtypes else dtype


def get_compute_dtype(dtype: torch.dtype, score_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that holds values of `dtype`. `score_dtype` is float32 or float64."""
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else score_dtype
    return dtype if dtype == torch.bool else torch.int64


def cast_tensor(x: Tensor, dtype: torch.dtype, score_dtype: torch.dtype) -> Tensor:
    """Return the values of `x.to(dtype)` in their compute dtype."""
    compute_dtype = get_compute_dtype(dtype, score_dtype)
    if dtype == compute_dtype:
        return x.to(dtype)
    if not dtype.is_floating_point:
        return x.to(compute_dtype).to(dtype).to(compute_dtype)
    return _StraightThroughRound.apply(x, dtype, compute_dtype) if x.requires_grad else x.to(dtype).to(compute_dtype)


class _StraightThroughRound(torch.autograd.Function):
    """Rounds a value but not its gradient, which would lose accuracy and overflow in float16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, compute_dtype: torch.dtype) -> Tensor:
        return x.to(dtype).to(compute_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None

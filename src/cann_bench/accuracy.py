"""The accuracy criteria that a result must meet against the float64 reference. docs/accuracy.md explains them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

RELATIVE_ERROR_LIMIT = {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7, torch.float32: 2.0**-13}
SMALL_VALUE_LIMIT = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 0.0}
MIN_SAMPLE_SIZE = 2000  # below this many elements, means and ratios of errors are mostly noise


class Accuracy(NamedTuple):
    """The field names are also keys of `bench --json`."""

    mere: float  # mean relative error against the correctly rounded reference
    mare: float  # its maximum over the elements that are not small
    mare_all: float  # its maximum over all elements
    excess: float  # L2 error over that of the correctly rounded reference
    l2: float  # relative L2 error
    passed: bool


def _compute_norm_ratio(error: Tensor, baseline: Tensor) -> float:
    """Return the L2 norm of `error` over that of `baseline`, taking 0 / 0 as 0."""
    error_norm, baseline_norm = float(error.norm()), float(baseline.norm())
    return error_norm / baseline_norm if baseline_norm else math.inf if error_norm else 0.0


def _check_shapes(result: Tensor, exact: Tensor) -> None:
    if result.shape != exact.shape:
        raise ValueError(f"result has shape {list(result.shape)}, but exact has {list(exact.shape)}")


def measure_accuracy(result: Tensor, exact: Tensor, is_p_rounded: bool = False) -> Accuracy:
    """Compare `result` with `exact`. `is_p_rounded` allows for 16-bit attention probabilities. NaN never passes."""
    _check_shapes(result, exact)
    if result.numel() == 0:
        return Accuracy(0.0, 0.0, 0.0, 0.0, 0.0, True)
    dtype, exact = result.dtype, exact.detach()
    actual, rounded = result.detach().to(exact.device).double(), exact.to(dtype).double()
    relative = (actual - rounded).abs() / (rounded.abs() + 1e-7)
    mere = float(relative.mean())
    mare = float(relative.masked_fill(rounded.abs() < SMALL_VALUE_LIMIT[dtype], 0.0).max())
    excess, l2 = _compute_norm_ratio(actual - exact, rounded - exact), _compute_norm_ratio(actual - exact, exact)

    threshold, is_small_sample = RELATIVE_ERROR_LIMIT[dtype], int(exact.count_nonzero()) < MIN_SAMPLE_SIZE
    if dtype == torch.float32:
        passed = l2 <= 2e-5 and (is_small_sample or mere < threshold)
    elif is_small_sample:
        passed = l2 <= torch.finfo(dtype).eps * (1.0 if is_p_rounded else 0.5)
    elif is_p_rounded:
        passed = excess <= 1.6
    else:
        passed = mere < threshold and mare < 10 * threshold and excess <= 1.05
    return Accuracy(mere, mare, float(relative.max()), excess, l2, passed)


def compute_gradient_error(grad: Tensor, exact: Tensor) -> float:
    """Return the relative L2 error of `grad`, to compare with `get_gradient_tolerance`."""
    _check_shapes(grad, exact)
    return _compute_norm_ratio(grad.to(exact.device).double() - exact, exact)


def get_gradient_tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps

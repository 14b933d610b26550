"""The integer functions that all back ends share, compiled by Triton."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from cann_bench.spec import dropout, exact_sums, window
from cann_bench.spec.scores import expressions


@triton.jit
def _take_minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def _take_maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


def _compile_function(function: Callable[..., Any]) -> Any:
    """Return `function` as a Triton function, in which `min` and `max` are elementwise."""
    scope = {"__name__": function.__module__, "tl": tl, "min": _take_minimum, "max": _take_maximum, "Any": tl.tensor}
    return triton.jit(FunctionType(function.__code__, scope))


get_key_begin = _compile_function(window.get_key_begin)
get_key_end = _compile_function(window.get_key_end)
mix_counter = _compile_function(dropout.mix_counter)
find_limb = _compile_function(exact_sums.find_limb)
MAX_INDEX = tl.constexpr(expressions.MAX_INDEX)
MAX_OFFSET = tl.constexpr(window.MAX_OFFSET)

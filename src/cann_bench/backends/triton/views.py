"""The first argument of every kernel: a pointer and strides for each of the call's tensors."""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, NamedTuple

from cann_bench.spec.tensors import ACCUMULATORS, AXES, CAPTURED

NUM_STATISTICS = 4  # columns of `out_partial` for `row_max` and the row sums; four keep the next row aligned


class TensorView(NamedTuple):
    """A tensor's pointer, its strides in elements, and the `Encoding` of its elements."""

    ptr: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any
    encoding: Any


if TYPE_CHECKING:  # mypy cannot read fields from a table
    Views = Any
else:
    _STRIDED = [name for name in AXES if name not in {*CAPTURED, *ACCUMULATORS}]
    Views = namedtuple("Views", [*_STRIDED, "out_partial", "captured", "sentinel"])
"""A `TensorView`, or None, for each tensor that a call can have. `out_partial` is the split-KV workspace.

`captured` is a tuple of the pointers that `score_mod` and `mask_mod` use (see `ScoreModIR`), or None.

`sentinel` is always None. Triton 3.6 records the type of a nested tuple only when it sets a later field of the outer
one, so no tuple of arguments may end with a nested one.
"""

"""Runs a kernel under Triton's interpreter, with corrections where the interpreter's results differ from a device's.

The interpreter has no public hooks, so this module holds every private name of it that the package uses. The
corrections are installed only for the duration of a launch: a user's own kernels see the unmodified interpreter.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_LOCK = threading.Lock()  # the interpreter keeps its state in globals
_BFLOAT16_NAN = 0x7FC0


def interpret_kernel(function: Any, program_count: int, *arguments: Any) -> None:
    """Run `program_count` programs of the `triton.jit` kernel `function` with `arguments`."""
    # Kernels compute with infinities and NaNs on purpose.
    with _LOCK, _install_corrections(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        function[program_count,](*arguments)


@contextmanager
def _install_corrections() -> Iterator[None]:
    patch_tensor_class = interpreter._patch_lang_tensor

    def patch_tensor_class_and_index(tensor_class: type, scope: Any) -> None:
        patch_tensor_class(tensor_class, scope)
        # Triton 3.6 converts a loop bound with int() of a one-element array, which NumPy 2.4 rejects.
        scope.set_attr(tensor_class, "__index__", lambda self: self.handle.data.item())

    patches = interpreter._LangPatchScope()
    try:
        # Triton holds several references to its one builder, so the object must change in place.
        patches.set_attr(interpreter.interpreter_builder, "__class__", _CorrectedBuilder)
        patches.set_attr(interpreter, "_patch_lang_tensor", patch_tensor_class_and_index)
        yield
    finally:
        patches.restore()


class _CorrectedBuilder(InterpreterBuilder):
    """NumPy has no bfloat16, so the interpreter stores its bit patterns as uint16, and would compute on those."""

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        """Return `source` converted to `dtype`. The base class truncates to bfloat16, where a device rounds."""
        if dtype.scalar == tl.bfloat16:
            return _round_to_bfloat16(_convert_to_float32(source))
        return super().cast_impl(_convert_to_float32(source) if source.dtype.scalar == tl.bfloat16 else source, dtype)

    def create_dot(self, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
        """Return the matrix product of `left` and `right`, computed in float32."""
        return super().create_dot(_convert_to_float32(left), _convert_to_float32(right), *rest)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        """Return `x * y + z` without rounding the product, as a device does."""
        if z.dtype.scalar == tl.float64:  # NumPy has no wider type; Triton's own is exact in 3.9, though not in 3.6
            return super().create_fma(x, y, z)
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
        """Return `operation(left, right)`, typed as int1 if `operation` is a comparison."""
        if left.dtype.scalar == tl.bfloat16:
            raise NotImplementedError("Triton's interpreter has no bfloat16 arithmetic: convert to float32 first")
        result = super().binary_op(left, right, operation)
        # Triton 3.9 gives a comparison its operands' dtype, and then rejects a broadcast of it as a mask.
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result


def _convert_to_float32(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar == tl.bfloat16:
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(x.data.astype(np.float32, copy=False), tl.float32)


def _round_to_bfloat16(x: TensorHandle) -> TensorHandle:
    """Return the bfloat16 nearest to each float32 in `x`, ties to even."""
    bits = x.data.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(x.data), _BFLOAT16_NAN, rounded).astype(np.uint16), tl.bfloat16)

"""The operations of score expressions, on vectors."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import F32, F64, I1, I32, I64, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.micro import vector_math
from cann_bench.spec.scores.expressions import ARITHMETIC, BOOL, DOUBLE, FLOAT, INT, LONG, Expression

TYPES = {DOUBLE: F64, FLOAT: F32, BOOL: I1, INT: I32, LONG: I64}


def _make_constant(node: Expression) -> Value:
    if node.type == DOUBLE:
        return st.splat(Value(F64(node.argument)))
    return st.splat(node.argument if node.type == FLOAT else int(node.argument)).to(TYPES[node.type])


def _branch_to_slow_path(needs_slow_path: Value, fast_result: Value, slow_path: Callable[[], Value]) -> Value:
    """Return `fast_result`, or `slow_path()` if any lane needs it. Most processors have no vector code for int64."""
    result = Variable(fast_result)
    with st.if_then(st.any_lane(needs_slow_path)):
        result.value = slow_path()
    return result.value


def _exceeds_int32(x: Value) -> Value:
    return (x + (1 << 30)) >> 31 != 0


def _convert_to_int64(x: Value) -> Value:
    """Return the float `x` truncated to int64, with saturation."""
    result_type = st.splat(0).node.type
    return st.call_intrinsic("llvm.fptosi.sat", result_type, x, overloaded=[result_type, x.node.type])


def _truncate_to_int32(x: Value) -> Value:
    """Return the float `x`, which must be in range, truncated to int32."""
    return Value(st.get_builder().fptosi(x.node, st.splat(0).to(I32).node.type))


def _convert_type(node: Expression, x: Value) -> Value:
    if x.is_float and not node.is_float:
        fits_int32 = abs(x) < 2.0**31
        fast_result = _truncate_to_int32(st.where(fits_int32, x, 0.0)).to(I64, signed=True)
        return _branch_to_slow_path(~fits_int32, fast_result, lambda: _convert_to_int64(x))
    if x.element == I64 and node.type == FLOAT:
        return _branch_to_slow_path(_exceeds_int32(x), x.to(I32).to(F32), lambda: x.to(F32))
    return (x.to(I32) if x.element == I1 else x).to(TYPES[node.type], signed=True)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.element == I32:
        # The reciprocal is hoisted out of loops. Adding half of it outweighs its rounding error in float64.
        reciprocal = st.splat(1.0).to(F64) / b.to(F64)
        return _truncate_to_int32(st.apply_intrinsic("floor", st.fma(a.to(F64), reciprocal, abs(reciprocal) * 0.5)))

    def divide_int64() -> Value:
        safe_b = st.where(b == -1, 1, b)  # -1 can trap
        quotient = st.where(b == -1, -a, Value(st.get_builder().sdiv(a.node, safe_b.node)))
        return quotient - ((quotient * b != a) & ((a ^ b) < 0)).to(I64)

    needs_int64 = _exceeds_int32(a) | _exceeds_int32(b)
    quotient_int32 = _floor_divide(st.where(needs_int64, 0, a).to(I32), st.where(needs_int64, 1, b).to(I32))
    return _branch_to_slow_path(needs_int64, quotient_int32.to(I64, signed=True), divide_int64)


def _call_libm(name: str, x: Value) -> Value:
    """Return the C library's function `name` of x, computed a lane at a time."""
    symbol = name if x.element == F64 else f"{name}f"
    for lane in range(LANES):
        x = x.insert_lane(lane, st.call_intrinsic(symbol, x.element, x.extract_lane(lane)))
    return x


def _apply_transcendental(name: str, x: Value) -> Value:
    """Return the function `name` of x. Only float32 has vector code, since float64 is rare."""
    return _call_libm(name, x) if x.element == F64 else _FLOAT32_FUNCTIONS[name](x)


def _round_to_dtype(dtype: torch.dtype, x: Value) -> Value:
    return CODECS[dtype].decode(CODECS[dtype].encode(x))


_FLOAT32_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": partial(vector_math.exp2_full_range, factor=vector_math.LOG2_E),
    "exp2": vector_math.exp2_full_range,
    "log": partial(vector_math.log2, factor=math.log(2)),
    "log2": vector_math.log2,
    "tanh": vector_math.tanh,
    "erf": partial(_call_libm, "erf"),
}

OPERATIONS: dict[str, Callable[..., Value]] = {
    **ARITHMETIC,
    **{name: partial(st.apply_intrinsic, name) for name in ("sqrt", "sin", "cos", "floor")},
    "constant": _make_constant,
    "convert": _convert_type,
    "require": lambda node, x, condition: x,  # `Evaluator.report_violation` checks the condition
    "where": st.where,
    "minimum": st.minimum,
    "maximum": st.maximum,
    "abs": lambda x: abs(x) if x.is_float else st.maximum(x, -x),
    "subtract_product": lambda a, b, c: st.fma(-b, c, a),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - _floor_divide(a, b) * b,
    "shift_left": operator.lshift,
    "shift_right": lambda x, count: Value(st.get_builder().ashr(x.node, count.node)),
    "round": partial(st.apply_intrinsic, "nearbyint"),
    "round_float16": partial(_round_to_dtype, torch.float16),
    "round_bfloat16": partial(_round_to_dtype, torch.bfloat16),
    "wrap_int32": lambda x: x.to(I32),
    "float64_from_bits": lambda x: x.view(F64),
    **{name: partial(_apply_transcendental, name) for name in _FLOAT32_FUNCTIONS},
}
"""The operations that read no kernel argument."""

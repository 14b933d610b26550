"""Lowerings of core ATen pointwise ops to expressions. A function with an op's name takes that op's parameters."""

import ctypes
import math
from collections.abc import Callable
from functools import partial, reduce

import torch

from cann_bench.spec.scores import expressions as ir
from cann_bench.spec.scores.dtypes import HALF_DTYPES
from cann_bench.spec.scores.expressions import BOOL, LONG, Expression, Operand, apply_op, is_equal, to_type, where

_exp, _log, _floor = (partial(apply_op, name) for name in ("exp", "log", "floor"))


def cast_expression(x: Expression, dtype: torch.dtype) -> Expression:
    """Return `x.to(dtype)`, in the narrowest expression type that holds it."""
    if dtype in (torch.bool, torch.float64):
        return to_type(x, BOOL if dtype == torch.bool else ir.DOUBLE)
    if dtype.is_floating_point:
        x = to_type(x, ir.FLOAT)
        if dtype in HALF_DTYPES:
            return apply_op("round_float16" if dtype == torch.float16 else "round_bfloat16", x)
        # Like a Python float, a constant keeps its float64 value until it is cast.
        return ir.make_constant(ctypes.c_float(x.argument).value) if x.operation == "constant" else x
    x = x if x.bits > BOOL else to_type(x, 2)
    return x if dtype == torch.int64 else ir.wrap_integer(x, 8 * dtype.itemsize, dtype.is_signed)


def _has_float(*operands: Operand) -> bool:
    return any(x.is_float if isinstance(x, Expression) else isinstance(x, float) for x in operands)


def _to_integer(x: Operand) -> Expression:
    return to_type(x, max(getattr(x, "bits", 2), 2))


def _trunc(x: Expression) -> Expression:
    return where(x < 0, -_floor(-x), _floor(x)) if x.is_float else x


def _check_divisor(divisor: Operand) -> Expression:
    """Return the integer `divisor` with an assertion that it is not 0. A 0 becomes 1, so no division traps."""
    is_nonzero = to_type(_to_integer(divisor), BOOL)
    return ir.attach_assertion(where(is_nonzero, _to_integer(divisor), 1), is_nonzero, "divisor")


def _div(a: Expression, b: Operand, rounding_mode: str | None = None) -> Expression:
    if rounding_mode is None:
        return a / b
    if _has_float(a, b) and rounding_mode == "floor":  # `a / b` may round up to the next integer
        remainder = _fmod(a, b)
        quotient = apply_op("round", (a - remainder) / b - where(_has_opposite_sign(remainder, b), 1.0, 0.0))
        return where(is_equal(b, 0), a / b, quotient)
    if _has_float(a, b):
        return _trunc(a / b)
    quotient = apply_op("floor_divide", a, _check_divisor(b))
    if rounding_mode == "floor":
        return quotient
    return where((quotient < 0) & to_type(_remainder(a, b), BOOL), quotient + 1, quotient)


def _remainder(a: Expression, b: Operand) -> Expression:
    if _has_float(a, b):
        result = _fmod(a, b)
        return where(_has_opposite_sign(result, b), result + b, result)
    result = apply_op("remainder", a, _check_divisor(b))
    return ir.narrow_integer(result, b.bits) if isinstance(b, Expression) and BOOL < b.bits < result.bits else result


def _fmod(a: Expression, b: Operand) -> Expression:
    if not _has_float(a, b):
        return a - _div(a, b, "trunc") * b
    result = a
    for _ in range(2):  # each iteration removes one significand's worth of quotient bits, exactly
        quotient = _trunc(result / b)
        result = where(is_equal(quotient, 0), result, apply_op("subtract_product", result, quotient, b))
    modulus = abs(to_type(b, ir.get_float_type(a, b)))
    return where(_has_opposite_sign(result, a), result + where(a < 0, -modulus, modulus), result)


def _has_opposite_sign(x: Expression, other: Operand) -> Expression:
    return where(to_type(other, x.type) < 0, x > 0, x < 0)


def _shift_left(a: Expression, count: Operand) -> Expression:
    count = to_type(count, LONG)
    return where((count >= 0) & (count < LONG), apply_op("shift_left", a, count & LONG - 1), 0)


def _shift_right(a: Expression, count: Operand) -> Expression:
    count, max_count = _to_integer(count), max(a.bits, 2) - 1
    return apply_op("shift_right", a, where((count >= 0) & (count < max_count), count, max_count))


def _select_extremum(operation: str, a: Expression, b: Operand) -> Expression:
    """Return the "minimum" or "maximum" of `a` and `b`, propagating NaN."""
    result = apply_op(operation, a, b)
    return where(is_equal(a, a), result, a) if _has_float(a) else result


def _clamp(x: Expression, min: Operand | None = None, max: Operand | None = None) -> Expression:
    x = x if min is None else _select_extremum("maximum", x, min)
    return x if max is None else _select_extremum("minimum", x, max)


def _pow(base: Operand, exponent: Operand) -> Expression:
    if isinstance(base, Expression) and not isinstance(exponent, Expression) and abs(exponent) <= 16:
        integer_part, fraction = divmod(abs(exponent), 1)
        if fraction in (0, 0.5):
            factors = [to_type(base, ir.get_float_type(base)) if _has_float(exponent) else base] * int(integer_part)
            factors += [apply_op("sqrt", base)] if fraction else []
            product = reduce(Expression.__mul__, factors or [ir.make_constant(1)])
            return 1 / product if exponent < 0 else product
    if _has_float(base, exponent):
        return _compute_float_power(*(to_type(x, ir.get_float_type(base, exponent)) for x in (base, exponent)))
    base, exponent = to_type(base, LONG), ir.to_expression(exponent)
    is_integral = (exponent >= 0) | is_equal(abs(base), 1)  # any other power truncates to 0
    return where(is_integral, _exponentiate_by_squaring(base, exponent, max(exponent.bits - 1, 1)), 0)


def _compute_float_power(base: Expression, exponent: Expression) -> Expression:
    magnitude = where(is_equal(abs(base), 1), 1.0, apply_op("exp2", exponent * apply_op("log2", abs(base))))
    is_integer, is_even = (is_equal(_floor(x), x) for x in (exponent, exponent * 0.5))
    signed = where(is_integer & ~is_even & (base + 1 / base < 0), -magnitude, magnitude)  # `1 / base` detects -0.0
    # Representable integer powers must be exact. Past 3**15, or 3**33 in float64, only those of 2 are representable.
    bits = 6 if base.type == ir.DOUBLE else 4
    count = to_type(apply_op("minimum", abs(exponent), 1 << bits), LONG)
    product = _exponentiate_by_squaring(base, ir.narrow_integer(count, bits + 2), bits)
    exact = where(exponent < 0, 1 / product, product)
    return where(is_integer & (abs(exponent) < 1 << bits), exact, where((base < 0) & ~is_integer, math.nan, signed))


def _exponentiate_by_squaring(base: Expression, exponent: Expression, exponent_bits: int) -> Expression:
    result, square = ir.make_constant(1), base
    for bit in range(exponent_bits):
        result, square = where(exponent & 1 << bit, result * square, result), square * square
    return result


def _log10(x: Expression) -> Expression:
    estimate = apply_op("log2", x) * math.log10(2)
    nearest = apply_op("round", estimate)  # exact at powers of 10, where a bucket index would take the floor
    return where(is_equal(_pow(10.0, nearest), x), nearest, estimate) if x.type == ir.DOUBLE else estimate


def _log1p(x: Expression) -> Expression:
    rounded, log = (x + 1.0) - 1.0, _log(x + 1.0)  # `x / rounded` compensates for the rounding of `x + 1`
    return where(abs(x) < 1, where(is_equal(rounded, 0), x, log * (x / rounded)), log)


def _expm1(x: Expression) -> Expression:
    return where(abs(x) < 1, ir.tanh(x * 0.5) * (_exp(x) + 1), _exp(x) - 1)


def _gelu(x: Expression, approximate: str = "none") -> Expression:
    if approximate == "tanh":
        return 0.5 * x * (1 + ir.tanh((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)))
    return 0.5 * x * (1 + apply_op("erf", x * math.sqrt(0.5)))


def _apply_logical_op(operation: str, a: Operand, b: Operand) -> Expression:
    return apply_op(operation, to_type(a, BOOL), to_type(b, BOOL))


_IDENTITY_OPS = "alias", "clone", "detach", "_to_copy", "lift_fresh_copy", "view", "expand", "squeeze"
_NATIVE_OPS = "abs", "exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "erf"

LOWERINGS: dict[str, Callable[..., Expression]] = {
    **dict.fromkeys(_IDENTITY_OPS, lambda x, *_, **__: x),
    **{name: partial(apply_op, name) for name in _NATIVE_OPS},
    **{f"bitwise_{name}": partial(apply_op, name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": partial(_apply_logical_op, name) for name in ("and", "or", "xor")},
    **{name: partial(_select_extremum, name) for name in ("minimum", "maximum")},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _shift_left),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shift_right),
    **dict.fromkeys(("full", "full_like"), lambda _, value, **__: ir.make_constant(value)),
    **dict.fromkeys(("copy", "copy_"), lambda _, source, *__: source),  # older backward formulas fill tensors in place
    "scalar_tensor": lambda value, **_: ir.make_constant(value),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "mul": lambda a, b: a * b,
    "div": _div,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _pow,
    "rsqrt": lambda x: 1 / apply_op("sqrt", x),
    "floor": lambda x: _floor(x) if x.is_float else x,
    "ceil": lambda x: -_floor(-x) if x.is_float else x,
    "round": lambda x: apply_op("round", x) if x.is_float else x,
    "trunc": _trunc,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": is_equal,
    "ne": lambda a, b: ~is_equal(a, b),
    "isnan": lambda x: ~is_equal(x, x),
    "isinf": lambda x: is_equal(abs(x), math.inf),
    "bitwise_not": lambda x: ~x,
    "logical_not": lambda x: ~to_type(x, BOOL),
    "where": where,
    "clamp": _clamp,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": lambda x: _clamp(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: scale * where(x > 0, x, alpha * _expm1(x * input_scale)),
    "gelu": _gelu,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "log10": _log10,
    "log1p": _log1p,
    "expm1": _expm1,
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "cosh": lambda x: (_exp(x) + _exp(-x)) * 0.5,
    "tan": lambda x: apply_op("sin", x) / apply_op("cos", x),
}
"""The keys are op names without an overload. The caller applies `cast_expression` with the op's result dtype."""

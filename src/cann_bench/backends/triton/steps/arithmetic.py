"""The operations of `spec.scores.expressions`, built from instructions that every target and the interpreter have."""

import triton
import triton.language as tl

from cann_bench.spec.scores import expressions

LOG2_E = tl.constexpr(1.4426950408889634)
_DOUBLE, _FLOAT = tl.constexpr(expressions.DOUBLE), tl.constexpr(expressions.FLOAT)
_BOOL, _INT = tl.constexpr(expressions.BOOL), tl.constexpr(expressions.INT)
_INT64_LIMIT = tl.constexpr(2.0**63)


@triton.jit
def cast_to_type(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    if bits == _FLOAT:
        result = tl.cast(x, tl.float32)
    elif bits == _DOUBLE:
        result = tl.cast(x, tl.float64)
    elif bits == _BOOL:
        result = tl.cast(x, tl.int1)
    else:
        result = tl.cast(x, tl.int32 if bits == _INT else tl.int64)
    return result


@triton.jit
def make_constant(value: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Return `value` as a scalar of the type `bits`. `tl.cast` would round a Python float to float32 first."""
    return tl.full([], value, tl.float64) if bits == _DOUBLE else cast_to_type(value, bits)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """Return the integer nearest to `x`, ties to even."""
    integer_threshold: tl.constexpr = 2.0**52 if x.dtype == tl.float64 else 2.0**23  # from here on there is no fraction
    magnitude = (tl.abs(x) + integer_threshold) - integer_threshold
    return tl.where((tl.abs(x) < integer_threshold) & (x != 0), tl.where(x < 0, magnitude * -1.0, magnitude), x)


@triton.jit
def _convert_saturating(x: tl.tensor) -> tl.tensor:
    """Return `x` as an int64. A plain conversion is undefined out of range, and its result may become an address."""
    in_range = tl.where(tl.abs(x) < _INT64_LIMIT, x, 0.0).to(tl.int64)
    return tl.where(x >= _INT64_LIMIT, 2**63 - 1, tl.where(x <= -_INT64_LIMIT, -(2**63), in_range))


@triton.jit
def _divmod(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Return Python's `divmod(a, b)`. Triton's own operators round towards zero."""
    quotient = a // b
    remainder = a - quotient * b
    needs_correction = (remainder != 0) & ((remainder ^ b) < 0)
    return tl.where(needs_correction, quotient - 1, quotient), tl.where(needs_correction, remainder + b, remainder)


@triton.jit
def _compute_tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x). Near zero it uses the series: the exponential form cancels, which a large soft cap magnifies."""
    square = x * x
    series = tl.fma(square, 62 / 2835, -17 / 315)
    series = tl.fma(square, tl.fma(square, tl.fma(square, series, 2 / 15), -1 / 3), 1.0)
    return tl.where(square < 0.0625, x * series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def _compute_tanh_float64(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) as `_compute_tanh` does. `tl.fma` would round the coefficients to float32."""
    square = x * x
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square + 1.0
    return tl.where(square < 2.0**-10, x * series, 1.0 - 2.0 / (tl.exp(x + x) + 1.0))


@triton.jit
def _evaluate_unary(operation: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if operation == "round":
        result = round_to_even(x)
    elif operation == "round_float16":
        result = x.to(tl.float16).to(tl.float32)
    elif operation == "round_bfloat16":
        result = x.to(tl.bfloat16).to(tl.float32)
    elif operation == "wrap_int32":
        result = x.to(tl.int32)
    elif operation == "float64_from_bits":
        result = x.to(tl.float64, bitcast=True)
    elif operation == "sqrt":  # in float64, like division, it is always correctly rounded
        result = tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)
    elif operation == "tanh":
        result = _compute_tanh_float64(x) if x.dtype == tl.float64 else _compute_tanh(x)
    else:  # abs, floor, exp, exp2, log, log2, sin, cos and erf have the same names in Triton
        result = getattr(tl, operation)(x)
    return result


@triton.jit
def _evaluate_binary(operation: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if operation == "add":
        result = a + b
    elif operation == "subtract":
        result = a - b
    elif operation == "multiply":
        result = a * b
    elif operation == "divide":
        result = a / b if a.dtype == tl.float64 else tl.div_rn(a, b)
    elif operation == "divide_approx":
        result = a / b
    elif operation == "floor_divide":
        result = _divmod(a, b)[0]
    elif operation == "remainder":
        result = _divmod(a, b)[1]
    elif operation == "minimum":
        result = tl.where(a < b, a, b)
    elif operation == "maximum":
        result = tl.where(a > b, a, b)
    elif operation == "less":
        result = a < b
    elif operation == "less_equal":
        result = a <= b
    elif operation == "equal":
        result = a == b
    elif operation == "and":
        result = a & b
    elif operation == "or":
        result = a | b
    elif operation == "xor":
        result = a ^ b
    elif operation == "shift_left":
        result = a << b
    else:
        tl.static_assert(operation == "shift_right", "the Triton back end lacks an operation of this function")
        result = a >> b
    return result


@triton.jit
def evaluate_operation(instruction: tl.constexpr, x: tl.tuple) -> tl.tensor:
    operation: tl.constexpr = instruction.operation
    if operation == "convert":
        saturates: tl.constexpr = instruction.bits > _BOOL and (x[0].dtype == tl.float32 or x[0].dtype == tl.float64)
        result = cast_to_type(_convert_saturating(x[0]) if saturates else x[0], instruction.bits)
    elif operation == "where":
        result = tl.where(x[0], x[1], x[2])
    elif operation == "subtract_product":
        result = tl.fma(-x[1], x[2], x[0])
    elif len(x) == 1:
        result = _evaluate_unary(operation, x[0])
    else:
        result = _evaluate_binary(operation, x[0], x[1])
    return result

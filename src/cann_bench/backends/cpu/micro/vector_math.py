"""Vector functions that no instruction set provides."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import F32, F64, I32, I64, Number, Value
from cann_bench.backends.cpu.compiler.target import LANES

LOG2_E = math.log2(math.e)
_ROUNDING_BIAS = 1.5 * 2**23 + 127  # added to x, it leaves the biased exponent of 2**round(x) in the low bits
_MIN_EXPONENT = -100.0  # smaller probabilities are zero, which keeps slow subnormals out of the products
_SQRT2_BITS = int(np.sqrt(2.0).view(np.int64))
_BLOCK_SIZES = [1 << bit for bit in range(LANES.bit_length() - 1)]


def _decompose_exp2(x: Value, factor: Number, degree: int) -> tuple[Value, Value, Value, Value]:
    """Return `(integer, power, fraction, polynomial)`: 2**(x * factor) = power * (1 + fraction * polynomial)."""
    rounded = st.fma(x, factor, _ROUNDING_BIAS)
    integer = rounded - _ROUNDING_BIAS
    fraction = st.fma(x, factor, -integer)
    fit = Chebyshev.interpolate(lambda f: np.expm1(f / LOG2_E) / f, degree - 1, domain=(-0.5001, 0.5))
    leading, *others = map(float, fit.convert(kind=Polynomial).coef[::-1])
    polynomial = st.constant(leading)
    for coefficient in others:
        polynomial = st.fma(polynomial, fraction, coefficient)
    return integer, (rounded.view(I32) << 23).view(F32), fraction, polynomial


def exp2(x: Value, factor: Number = 1.0) -> Value:
    """Return 2**(x * factor) for exponents <= 0, within 3e-7. It is exact at 0 and -inf, and propagates NaN."""
    integer, power, fraction, polynomial = _decompose_exp2(x, factor, degree=5)
    return st.where(integer < _MIN_EXPONENT, 0.0, power * st.fma(fraction, polynomial, 1.0))


def exp2_full_range(x: Value, factor: float = 1.0) -> Value:
    """Return 2**(x * factor), including overflow and subnormals. The power is applied in two halves, which fit."""
    clamped = st.minimum(200 / factor, st.maximum(-200 / factor, x))
    integer, _, fraction, polynomial = _decompose_exp2(clamped, factor, degree=6)
    half = st.apply_intrinsic("floor", integer * 0.5)
    first, second = (((exponent + _ROUNDING_BIAS).view(I32) << 23).view(F32) for exponent in (half, integer - half))
    return st.fma(fraction, polynomial, 1.0) * first * second


def log2(x: Value, factor: float = 1.0) -> Value:
    """Return log2(x) * factor, computed in float64 because distance buckets floor it at exact powers."""
    bits = x.to(F64).view(I64) + (1 << 52) - _SQRT2_BITS % (1 << 52)
    mantissa = (bits % (1 << 52) + _SQRT2_BITS - (1 << 52)).view(F64)  # from the root of 1/2 to that of 2
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * 0.0
    for power in range(13, 0, -2):  # of artanh
        series = st.fma(series, ratio * ratio, 2 * LOG2_E / power)
    result = (st.fma(series, ratio, ((bits >> 52).to(I32) - 1023).to(F64)) * factor).to(F32)
    return st.where((x > 0.0) & (x < math.inf), result, st.where(x == 0.0, -math.inf, st.where(x < 0.0, math.nan, x)))


def tanh(x: Value) -> Value:
    """Return tanh(x) through expm1(-2|x|), which stays accurate near 0, where a large soft cap magnifies errors."""
    _, power, fraction, polynomial = _decompose_exp2(st.maximum(_MIN_EXPONENT, abs(x) * (-2 * LOG2_E)), 1.0, degree=6)
    expm1 = st.fma(power * fraction, polynomial, power - 1.0)
    negative = expm1 / (expm1 + 2.0)
    return st.where(x > 0.0, abs(negative), negative)


def _swap_blocks(x: Value, y: Value, size: int) -> tuple[Value, Value]:
    """Exchange x's odd blocks of `size` lanes with y's even ones."""
    low = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
    high = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
    return st.shuffle(x, y, low), st.shuffle(x, y, high)


def _interleave_lanes(x: Value, y: Value) -> tuple[Value, Value]:
    """Interleave `x` and `y` within each four lanes, as `unpcklps` and `unpckhps` do."""
    low = [lane - lane % 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    return st.shuffle(x, y, low), st.shuffle(x, y, [index + 2 for index in low])


def transpose_vectors(rows: list[Value]) -> list[Value]:
    """Return the transpose of `rows` [LANES, LANES]."""
    rows = list(rows)
    for size in _BLOCK_SIZES:
        for i in range(LANES):
            if not i & size:
                rows[i], rows[i + size] = _swap_blocks(rows[i], rows[i + size], size)
    return rows


def sum_lanes(vectors: list[Value]) -> list[Value]:
    """Return the horizontal sum of each of `vectors`, in order, packed `LANES` to a vector.

    Each round reduces two vectors to one, so many sums cost little more than one. The order of additions does not
    depend on the number of vectors.
    """
    for size in _BLOCK_SIZES:
        # Most rounds shuffle within 128 bits, which is cheapest.
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        halves = (_interleave_lanes(x, y) if size == 1 else _swap_blocks(x, y, size) for x, y in pairs)
        vectors = [low + high for low, high in halves]
    return vectors

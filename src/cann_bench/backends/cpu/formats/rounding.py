"""Rounds float32 to narrower formats for which the processor has no conversion instruction."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import I32, Value


def shift_right_rounded(bits: Value, shift: int) -> Value:
    """Return `bits >> shift`, rounded to the nearest integer, ties to even."""
    return (bits + ((1 << shift - 1) - 1) + (bits >> shift & 1)) >> shift


def encode_small_float(x: Value, exponent_bits: int, mantissa_bits: int, limit: float) -> Value:
    """Return `x` encoded in a narrow float format, in 32-bit lanes. Magnitudes saturate at `limit`."""
    bias, sign_bit = 2 ** (exponent_bits - 1) - 1, exponent_bits + mantissa_bits
    magnitude = st.minimum(abs(x), limit)
    normal = shift_right_rounded(magnitude.view(I32), 23 - mantissa_bits) - (127 - bias << mantissa_bits)
    # Adding a number whose ULP is the smallest subnormal makes the hardware do the rounding.
    subnormal = (magnitude + 2.0 ** (24 - bias - mantissa_bits)).view(I32) & 0xFFFF
    bits = st.where(x != x, (1 << sign_bit) - 1, st.where(magnitude < 2.0 ** (1 - bias), subnormal, normal))
    return bits | x.view(I32) >> 31 << sign_bit

"""Chooses the scales of new tokens and quantizes them, so that no finite input dequantizes to an infinity.

`threshold` is the largest float32 that rounds to a finite value of the input's dtype.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.views import TensorView


@triton.jit
def saturate_tile(tile: tl.tuple, cache: TensorView, scale: tl.tensor, threshold: tl.constexpr) -> tl.tuple:
    """Return `tile / scale`, clamped to the cache format's values whose product with `scale` is within `threshold`."""
    tile = [tl.div_rn(chunk.to(tl.float32), scale) for chunk in tile]
    quotient = tl.div_rn(tl.full([1, 1], threshold, tl.float32), scale)
    nearest = cache.encoding.encode(quotient, cache.ptr.dtype.element_ty)
    overflows = cache.encoding.decode(nearest, tl.float32) * scale > threshold
    limit = cache.encoding.decode(tl.where(overflows, nearest - 1, nearest), tl.float32)
    return [tl.where(chunk > limit, limit, tl.where(chunk < -limit, -limit, chunk)) for chunk in tile]  # keeps NaN


@triton.jit
def choose_scales(tile: tl.tuple, encoding: tl.constexpr, dtype: tl.constexpr, threshold: tl.constexpr) -> tl.tensor:
    """Return, for each row of `tile`, the least finite scale of `dtype` that fits it in the format's range, or NaN."""
    bits = tl.full([tile[0].shape[0]], 0, tl.int32)  # as integers, magnitudes keep their order and NaN is the largest
    for i in tl.static_range(len(tile)):
        ratio = tl.div_rn(tile[i], tl.where(tile[i] < 0, encoding.lowest, encoding.highest))
        bits = tl.maximum(bits, tl.max(ratio.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    dtype_max: tl.constexpr = (2.0 - 1.0 / (1 << dtype.fp_mantissa_width)) * (1 << dtype.exponent_bias)
    min_scale = bits.to(tl.float32, bitcast=True)
    scales = _round_up(tl.where(min_scale > dtype_max, dtype_max, min_scale), dtype)
    return _round_down_on_overflow(scales, encoding, threshold)


@triton.jit
def _round_up(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return `x` rounded up to `dtype`. It is not negative, so the next value has the next bit pattern."""
    nearest = x.to(dtype)
    if dtype != tl.float32:
        bits = nearest.to(tl.int16, bitcast=True) + (nearest.to(tl.float32) < x).to(tl.int16)
        nearest = bits.to(dtype, bitcast=True)
    return nearest


@triton.jit
def _crosses_threshold(lower: tl.tensor, upper: tl.tensor, threshold: tl.constexpr) -> tl.tensor:
    return (lower <= threshold) & (upper > threshold)


@triton.jit
def _round_down_on_overflow(scales: tl.tensor, encoding: tl.constexpr, threshold: tl.constexpr) -> tl.tensor:
    """Return `scales`, less one ULP where that brings an end of the dequantized range within `threshold`."""
    bits = scales.to(tl.int32 if scales.dtype == tl.float32 else tl.int16, bitcast=True)
    below, above = (bits - 1).to(scales.dtype, bitcast=True).to(tl.float32), scales.to(tl.float32)
    overflows = _crosses_threshold(below * encoding.highest, above * encoding.highest, threshold)
    overflows |= _crosses_threshold(below * -encoding.lowest, above * -encoding.lowest, threshold)
    return tl.where(overflows, bits - 1, bits).to(scales.dtype, bitcast=True)


@triton.jit
def quantize_tile(tile: tl.tuple, scales: tl.tensor, encoding: tl.constexpr, threshold: tl.constexpr) -> tl.tuple:
    """Return the rows of `tile` over `scales`, within the format's range. A scale of 0 or NaN gives zeros."""
    scale = scales.to(tl.float32)[:, None]
    codes = [tl.where(scale > 0, tl.div_rn(chunk, scale), 0.0) for chunk in tile]
    # In an asymmetric range the lowest code can exceed `threshold`, under a scale that a positive element set.
    lowest_overflows = _crosses_threshold(scale * encoding.highest, scale * -encoding.lowest, threshold)
    lowest = tl.where(lowest_overflows, -encoding.highest, encoding.lowest)
    return [tl.minimum(tl.maximum(chunk, lowest), encoding.highest) for chunk in codes]

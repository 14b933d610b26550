"""Loads and applies the stored scales of a key block, and quantizes new tokens."""

import torch

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, specialized
from cann_bench.backends.cpu.compiler.staging import F32, I32, I64, Floats, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.matrices import BlockScales, Matrix, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import BLOCK_N, KEY_UNROLL
from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.micro.packing import store_to_cache
from cann_bench.spec.formats import FORMATS


@specialized
def load_scales(codec: Codec, /, rows: RowAddresses, scales: Operand, num_heads: int, target: Floats) -> None:
    """Load `scales` into `target` [rows, num_heads, num_groups] as float32, by whole vectors where contiguous."""
    num_groups = scales.width
    is_contiguous = (num_groups == 1) | (scales.column_stride == scales.itemsize)
    is_contiguous &= scales.head_stride == num_groups * scales.itemsize
    vector_end = st.where(is_contiguous, num_heads * num_groups // LANES * LANES, 0)
    for i in st.for_range(0, rows.num_rows, unroll=4):  # for the next block, unless it is on other pages
        st.prefetch(rows.get_address(i) + BLOCK_N * scales.token_stride)
    for i in st.for_range(0, st.where(vector_end > 0, rows.num_rows, 0)):
        for index in st.for_range(0, vector_end, LANES):
            (target + i * num_heads * num_groups + index).store(codec.load_vector(rows.get_address(i), index))
    for index in st.for_range(vector_end, num_heads * num_groups):  # the remainder is short, so gather it across rows
        offset = index // num_groups * scales.head_stride + index % num_groups * scales.column_stride
        for begin in st.for_range(0, rows.num_rows, KEY_UNROLL):
            a, b, c, d = (codec.get_ptr(rows.get_address(begin + i) + offset).load(lanes=1) for i in range(KEY_UNROLL))
            decoded = codec.decode(st.shuffle(st.shuffle(a, b, (0, 1)), st.shuffle(c, d, (0, 1)), range(KEY_UNROLL)))
            for lane in range(KEY_UNROLL):
                target[(begin + lane) * num_heads * num_groups + index] = decoded.extract_lane(lane)


@microkernel
def apply_scales(matrix: Matrix, num_rows: int, width: int, scales: BlockScales) -> bool:
    """Multiply the packed rows of `matrix` by `scales`, and return whether any product is infinite or NaN."""
    nonfinite_bits, group_size = Variable(st.splat(0).to(I32)), width // scales.num_groups
    for i in st.for_range(0, num_rows):
        for group in st.for_range(0, scales.num_groups):
            start, end, scale = group * group_size, (group + 1) * group_size, st.splat(scales.get_ptr(i, 0)[group])
            for is_unaligned in st.switch(st.constant(group_size % LANES != 0).to(I64), (False, True)):
                for column in st.for_range(start - start % LANES, end, LANES):
                    columns, x = st.arange(I64) + column, matrix.get_ptr(i, column).load()
                    scaled = st.where((columns >= start) & (columns < end), x * scale, x) if is_unaligned else x * scale
                    matrix.get_ptr(i, column).store(scaled)
                    nonfinite_bits.value |= (scaled - scaled).view(I32)
    return st.reduce("or", nonfinite_bits.value) << 1 != 0


@specialized
def quantize_group(dtypes: tuple, /, source: int, width: int, cache: Operand, target: int, scale_address: int) -> None:
    """Quantize one scale group of `width` columns from `source` to `target`, and write its scale to `scale_address`."""
    source_dtype, dtype, scale_dtype = dtypes
    source_codec, codec, scale_codec, format = CODECS[source_dtype], CODECS[dtype], CODECS[scale_dtype], FORMATS[dtype]
    highest, lowest = st.splat(float(format.max_value)), st.splat(float(format.min_value))
    max_ratio = Variable(st.splat(0).to(I32))  # as integers, magnitudes keep their order, with NaN largest
    for column, tail in st.iter_vectors(width):
        x = source_codec.load_vector(source, column, tail)
        max_ratio.value = st.maximum(abs(x / st.where(x < 0.0, lowest, highest)).view(I32), max_ratio.value)
    min_scale = st.minimum(torch.finfo(scale_dtype).max, st.splat(st.reduce("smax", max_ratio.value).view(F32)))
    stored, threshold = _encode_rounding_up(scale_codec, min_scale), FORMATS[source_dtype].overflow_threshold

    def crosses_threshold(lower: Value, upper: Value) -> Value:
        return (lower <= threshold) & (upper > threshold)

    # Round down where rounding up makes an end of the range overflow. The element at that end then saturates.
    below, above = scale_codec.decode(stored - 1), scale_codec.decode(stored)
    for bound in float(format.max_value), -float(format.min_value):
        stored = st.where(crosses_threshold(below * bound, above * bound), scale_codec.encode(below), stored)
    scale_codec.get_ptr(scale_address)[0], scale = stored.extract_lane(0), scale_codec.decode(stored)
    # In an asymmetric range the lowest code can still overflow, under a scale that a positive element set.
    lowest = st.where(crosses_threshold(scale * highest, scale * abs(lowest)), -float(format.max_value), lowest)
    for column, tail in st.iter_vectors(width):
        quantized = st.where(scale > 0.0, source_codec.load_vector(source, column, tail) / scale, 0.0)
        store_to_cache(codec, codec.encode(st.maximum(lowest, quantized)), cache, target, column, tail)


@specialized
def store_row(
    source_dtype: torch.dtype, dtype: torch.dtype, /, source: int, cache: Operand, target: int, scale: float
) -> None:
    """Copy a new token's row into a cache: unchanged, or divided by `scale` and rounded to the cache's `dtype`."""
    source_codec, codec = CODECS[source_dtype], CODECS[dtype]
    if codec is source_codec:
        for column, tail in st.iter_vectors(cache.width):
            store_to_cache(codec, (codec.get_ptr(source) + column).load(tail), cache, target, column, tail)
        return
    limit = _find_saturation_limit(codec, st.splat(scale), FORMATS[source_dtype].overflow_threshold)
    for column, tail in st.iter_vectors(cache.width):
        quantized = source_codec.load_vector(source, column, tail) / scale
        clamped = st.maximum(limit * -1.0, st.minimum(limit, quantized))
        store_to_cache(codec, codec.encode(clamped), cache, target, column, tail)


def _find_saturation_limit(codec: Codec, scale: Value, threshold: float) -> Value:
    """Return the largest value of `codec` whose product with `scale` is at most `threshold`."""
    nearest = codec.encode(st.splat(threshold) / scale)
    overflows = codec.decode(nearest) * codec.decode_scale * scale > threshold
    return codec.decode(st.where(overflows, nearest - 1, nearest)) * codec.decode_scale


def _encode_rounding_up(codec: Codec, x: Value) -> Value:
    """Return the encoding of the smallest value of `codec` that is at least `x`, for `x >= 0`."""
    nearest = codec.encode(x)
    return st.where(codec.decode(nearest) < x, nearest + 1, nearest)

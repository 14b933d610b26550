"""Copies rows between the caller's tensors and scratch memory."""

from collections.abc import Callable

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, specialized
from cann_bench.backends.cpu.compiler.staging import I32, I64, Floats, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.matrices import Matrix, Panel, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import PREFETCH_ROWS
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import BFLOAT16
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction
from cann_bench.backends.cpu.micro.vector_math import transpose_vectors

_CHUNK_SIZES = 4, 1  # vectors per iteration


@specialized
def pack_rows(instruction: MatmulInstruction, codec: Codec, /, rows: RowAddresses, factor: float, out: Matrix) -> bool:
    """Copy `rows` times `factor` to `out` as the words of `instruction`, with the last vector padded with zeros.

    Return whether any word is infinite or NaN as a float32. Callers use that only for float32 words.
    """
    nonfinite_bits, lanes = Variable(st.splat(0).to(I32)), instruction.elements_per_vector
    for i in st.for_range(0, rows.num_rows):
        row, prefetch_row = rows.get_address(i), rows.get_address(i + PREFETCH_ROWS)
        for column, num_vectors, tail in st.iter_chunks(rows.width, _CHUNK_SIZES, lanes, out.column_offset):
            codec.prefetch_elements(prefetch_row, column, num_vectors * lanes)
            ptr = out.get_ptr(i, column // instruction.elements_per_word)
            for n, words in enumerate(instruction.load_words(codec, row, column, num_vectors, tail)):
                words = instruction.scale_words(words, factor)
                (ptr + n * LANES).store(words)
                nonfinite_bits.value |= (words - words).view(I32)  # x - x is 0 unless x is infinite or NaN
    return st.reduce("or", nonfinite_bits.value) << 1 != 0  # the shift discards the sign bit


@specialized
def write_rows(codec: Codec, /, source: Matrix, factors: Floats, rows: RowAddresses) -> None:
    """Write each row of `source` times its entry of `factors` to `rows`, rounded to the format of `codec`."""
    _write_transformed(codec, source, factors, rows, lambda x: x)


@specialized
def write_residuals(codec: Codec, /, source: Matrix, factors: Floats, rows: RowAddresses) -> None:
    """Write the rounding error of `write_rows` to `rows`, as bfloat16."""

    def compute_residual(x: Value) -> Value:
        rounding_error = x - codec.decode(codec.encode(x))
        return st.where(rounding_error - rounding_error == 0.0, rounding_error, 0.0)  # 0 after an overflow

    _write_transformed(BFLOAT16, source, factors, rows, compute_residual)


def _write_transformed(codec: Codec, source: Matrix, factors: Floats, rows: RowAddresses, transform: Callable) -> None:
    for i in st.for_range(0, rows.num_rows):
        row, prefetch_row, factor = rows.get_address(i), rows.get_address(i + PREFETCH_ROWS), st.splat(factors[i])
        for column, num_vectors, tail in st.iter_chunks(rows.width, _CHUNK_SIZES, LANES, source.column_offset):
            codec.prefetch_elements(prefetch_row, column, num_vectors * LANES, for_write=True)
            ptr = source.get_ptr(i, column)
            for n in range(0, num_vectors * LANES, LANES):
                x = transform((ptr + n).load() * factor)
                (codec.get_ptr(row) + (column + n)).store(codec.encode(x), tail)


@specialized
def load_element(codec: Codec, /, address: int) -> float:
    return codec.decode(codec.get_ptr(address).load(lanes=1)).extract_lane(0)


def store_to_cache(codec: Codec, stored: Value, cache: Operand, row: int, column: Value, tail: Value | None) -> None:
    """Store the encoded vector `stored` at `column` of `row` of `cache`, whose last axis may have any stride."""
    begin, count = column // codec.values_per_element, None if tail is None else tail // codec.values_per_element
    for is_contiguous in st.switch(st.constant(cache.column_stride == cache.itemsize).to(I64), (False, True)):
        if is_contiguous:
            (codec.get_ptr(row) + begin).store(stored, count)
        else:
            for lane in st.for_range(0, stored.lanes if count is None else count):
                codec.get_ptr(row + (begin + lane) * cache.column_stride)[0] = stored.extract_lane(lane)


@microkernel
def transpose_rows(source: Matrix, width: int, target: Panel) -> None:
    """Transpose `source` [LANES, width] into `target` [width, LANES]."""
    for column in st.for_range(0, width, LANES):
        block, transposed = source.get_panel(0, column), target.slice_from(column, 0)
        for i, x in enumerate(transpose_vectors([block.get_ptr(i, 0).load() for i in range(LANES)])):
            transposed.get_ptr(i, 0).store(x)

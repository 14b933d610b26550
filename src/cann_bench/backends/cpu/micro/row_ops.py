"""Element-wise operations on the leading rows of a matrix in scratch memory."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel
from cann_bench.backends.cpu.compiler.staging import I1, I8, I64, VOID, Floats, Pointer, Variable
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH
from cann_bench.backends.cpu.data.matrices import Matrix
from cann_bench.backends.cpu.micro.vector_math import sum_lanes


@microkernel
def clear_bytes(address: int, num_bytes: int) -> None:
    start = Pointer.from_address(I8, address).node
    st.call_intrinsic("llvm.memset", VOID, start, I8(0), num_bytes, I1(0), overloaded=[start.type, I64])


@microkernel
def clear_rows(matrix: Matrix, num_rows: int, width: int) -> None:
    """Zero `num_rows` rows of `matrix`, over `width` rounded up to whole panels."""
    for column in st.for_range(0, width, PANEL_WIDTH):
        panel = matrix.get_panel(0, column)
        for i in st.for_range(0, num_rows):
            for lane in range(0, PANEL_WIDTH, LANES):
                panel.get_ptr(i, lane).store(st.splat(0.0))


@microkernel
def scale_rows(matrix: Matrix, num_rows: int, width: int, factors: Floats) -> None:
    for i in st.for_range(0, num_rows):
        factor = factors[i]
        with st.if_then(factor != 1.0):
            for column in st.for_range(0, width, LANES):
                matrix.get_ptr(i, column).store(matrix.get_ptr(i, column).load() * factor)


@microkernel
def zero_nonfinite(matrix: Matrix, num_rows: int, width: int) -> None:
    for i in st.for_range(0, num_rows):
        for column in st.for_range(0, width, LANES):
            x = matrix.get_ptr(i, column).load()
            matrix.get_ptr(i, column).store(st.where(x - x == 0.0, x, 0.0))


@microkernel
def add_scaled_row(factor: float, row: Matrix, width: int, acc: Matrix) -> None:
    """Add `factor` times the first row of `row` to the first row of `acc`."""
    for column in st.for_range(0, width, LANES):
        acc.get_ptr(0, column).store(st.fma(factor, row.get_ptr(0, column).load(), acc.get_ptr(0, column).load()))


@microkernel
def accumulate_row_dots(a: Matrix, b: Matrix, width: int, dots: Floats) -> None:
    """Add the dot product of `a[i]` and `b[i]` to `dots[i]`, for `LANES` rows."""
    accumulators = [Variable(st.splat(0.0)) for _ in range(LANES)]
    for column in st.for_range(0, width, LANES):
        a_panel, b_panel = a.get_panel(0, column), b.get_panel(0, column)
        for i, acc in enumerate(accumulators):
            acc.value = st.fma(a_panel.get_ptr(i, 0).load(), b_panel.get_ptr(i, 0).load(), acc.value)
    dots.store(dots.load() + sum_lanes([acc.value for acc in accumulators])[0])

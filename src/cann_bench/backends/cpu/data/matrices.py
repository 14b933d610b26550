"""The layout of matrices in a thread's scratch memory.

Every matrix has 32-bit elements and is stored as *panels* of `PANEL_WIDTH` columns, whose rows are `ROW_STRIDE` apart.
That stride is a constant, so one micro-kernel serves every product, forward and backward. A tile's scores are one
panel, transposed to `[BLOCK_N, BLOCK_M]`: each lane is a query row, so the softmax needs no shuffles.
"""

from cann_bench.backends.cpu.compiler.functions import microkernel
from cann_bench.backends.cpu.compiler.records import View
from cann_bench.backends.cpu.compiler.staging import Floats, Ints
from cann_bench.backends.cpu.compiler.target import PANEL_WIDTH
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N

ROW_STRIDE = PANEL_WIDTH + 16  # an odd number of cache lines, so that a column spreads over all of the cache's sets
# Strides between panels. The extra row keeps the chunks of one matrix row in different cache sets.
Q_PANEL_STRIDE = (BLOCK_M + 1) * ROW_STRIDE
KV_PANEL_STRIDE = (BLOCK_N + 1) * ROW_STRIDE


class Panel(View):
    """Views a matrix of at most `PANEL_WIDTH` columns."""

    data: Floats

    @microkernel
    def get_ptr(self, row: int, column: int) -> Floats:
        return self.data + (row * ROW_STRIDE + column)

    @microkernel
    def slice_from(self, row: int, column: int) -> "Panel":
        return Panel(self.get_ptr(row, column))


class Matrix(View):
    """Views a matrix of any width, stored as consecutive panels."""

    data: Floats
    panel_stride: int  # in floats
    column_offset: int  # within the panel at `data`

    @microkernel
    def get_ptr(self, row: int, column: int) -> Floats:
        column += self.column_offset
        return self.data + (column // PANEL_WIDTH * self.panel_stride + row * ROW_STRIDE + column % PANEL_WIDTH)

    @microkernel
    def slice_from(self, row: int, column: int) -> "Matrix":
        return Matrix(self.data + row * ROW_STRIDE, self.panel_stride, self.column_offset + column)

    @microkernel
    def get_panel(self, row: int, column: int) -> Panel:
        """Return the view from (`row`, `column`) to the end of that column's panel."""
        return Panel(self.get_ptr(row, column))


class BlockedMatrix(View):
    """Views a task's query rows as one matrix for each block of `BLOCK_M` rows."""

    data: Floats
    block_stride: int  # in floats

    @microkernel
    def get_rows(self, row: int) -> Matrix:
        """Return the rows from `row` to the end of its row block."""
        return Matrix(self.data + (row // BLOCK_M * self.block_stride + row % BLOCK_M * ROW_STRIDE), Q_PANEL_STRIDE, 0)

    @microkernel
    def get_columns(self, row: int) -> Panel:
        """Return the same rows as columns, for a buffer whose row blocks are transposed."""
        return Panel(self.data + (row // BLOCK_M * self.block_stride + row % BLOCK_M))


class OnlineSoftmax(View):
    """Views a task's partial result. Each row block has `row_max` and `row_sum`, then `acc_o` [BLOCK_M, head_dim_v]."""

    data: Floats
    block_stride: int  # in floats
    state_stride: int  # in floats, within an array of states

    @microkernel
    def get_row_max(self, row: int) -> Floats:
        return self.data + (row // BLOCK_M * self.block_stride + row % BLOCK_M)

    @microkernel
    def get_row_sum(self, row: int) -> Floats:
        return self.get_row_max(row) + ROW_STRIDE

    @microkernel
    def get_acc_o(self, row: int) -> Matrix:
        return BlockedMatrix(self.data + 2 * ROW_STRIDE, self.block_stride).get_rows(row)

    @microkernel
    def get_state(self, index: int) -> "OnlineSoftmax":
        return OnlineSoftmax(self.data + index * self.state_stride, self.block_stride, self.state_stride)


class RowAddresses(View):
    """Addresses rows of a caller's tensor, which need not be evenly spaced."""

    addresses: Ints
    offset: int  # in bytes, added to each address to select a head
    num_rows: int
    width: int  # in elements

    @microkernel
    def get_address(self, row: int) -> int:
        return self.addresses[row] + self.offset


class BlockScales(View):
    """Views the stored scales of a key block as float32 [BLOCK_N, num_heads, num_groups]."""

    data: Floats
    num_groups: int  # scale groups per head
    num_heads: int

    @microkernel
    def get_ptr(self, key: int, head: int) -> Floats:
        return self.data + (key * self.num_heads + head) * self.num_groups

    @microkernel
    def slice_from(self, key: int, head: int) -> "BlockScales":
        return BlockScales(self.get_ptr(key, head), self.num_groups, self.num_heads)


class KeyRange(View):
    begin: int
    end: int  # exclusive

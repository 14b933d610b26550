"""The micro-kernels that multiply packed matrices, for any `MatmulInstruction`."""

from collections.abc import Iterable, Iterator
from functools import cache

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import specialized
from cann_bench.backends.cpu.compiler.staging import Floats, Number, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import ACCUMULATE, OVERWRITE, RESCALE, MatmulShape
from cann_bench.backends.cpu.data.matrices import Matrix, Panel
from cann_bench.backends.cpu.data.worker import BlockPrefetcher, Worker
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction
from cann_bench.backends.cpu.micro.prefetch import prefetch_next_keys
from cann_bench.backends.cpu.micro.row_ops import scale_rows


class AccumulatorTile:
    """Holds a register tile [mr, nr_vectors * LANES] of C, which starts as zeros."""

    def __init__(self, instruction: MatmulInstruction, mr: int, nr_vectors: int) -> None:
        self.instruction, self.mr, self.nr_vectors = instruction, mr, nr_vectors
        self.rows = [[Variable(st.splat(0.0)) for _ in range(nr_vectors)] for _ in range(mr)]
        # Short iterations gain from unrolling, but LLVM spills an unrolled tile that is one vector wide.
        self.unroll = 2 if LANES < 16 and nr_vectors > 1 else 1

    def add_outer_product(self, a_column: Iterable[Number], b_row: Iterable[Value]) -> None:
        """Emit a rank-1 update. The shorter operand stays in registers while the longer one is loaded."""
        a_words, b_words = map(st.splat, a_column), iter(b_row)
        if self.mr >= self.nr_vectors:
            resident = list(b_words)
            pairs = ((i, j, a, b) for i, a in enumerate(a_words) for j, b in enumerate(resident))
        else:
            resident = list(a_words)
            pairs = ((i, j, a, b) for j, b in enumerate(b_words) for i, a in enumerate(resident))
        for i, j, a, b in pairs:
            for a_term, b_term in self.instruction.split_terms(a, b):
                self.rows[i][j].value = self.instruction.multiply_add(a_term, b_term, self.rows[i][j].value)

    def add_product(self, a: Matrix, b: Panel, k: int) -> None:
        """Add `a [mr, k] @ b [k, nr]`. If `a` spans several panels, it must start at a panel boundary."""
        for k_begin in st.for_range(0, k, PANEL_WIDTH):
            a_panel, b_panel = a.get_panel(0, k_begin), b.slice_from(k_begin, 0)
            for t in st.for_range(0, st.minimum(k - k_begin, PANEL_WIDTH), unroll=self.unroll):
                a_ptrs = [a_panel.get_ptr(i, t) for i in range(self.mr)]
                self.add_outer_product((ptr[0] for ptr in a_ptrs), self.load_row(b_panel, t))

    def load_row(self, b: Panel, row: Value) -> list[Value]:
        return [b.get_ptr(row, j * LANES).load() for j in range(self.nr_vectors)]

    def load_column(self, a_transposed: Floats) -> Iterator[float]:
        return (a_transposed[i] for i in range(self.mr))

    def load_tile(self, c: Panel, row_scale: Floats | None = None) -> None:
        for i, row in enumerate(self.rows):
            for j, acc in enumerate(row):
                x = c.get_ptr(i, j * LANES).load()
                acc.value = x if row_scale is None else x * row_scale[i]

    def store_tile(self, c: Panel) -> None:
        for i, row in enumerate(self.rows):
            for j, acc in enumerate(row):
                c.get_ptr(i, j * LANES).store(acc.value)


@cache
def _partition_rows(m: int, mr_choices: tuple[int, ...]) -> tuple[int, ...]:
    """Return the fewest, and then most even, tile heights that sum to `m`. A short tile cannot hide FMA latency."""
    partitions = [(mr, *_partition_rows(m - mr, mr_choices)) for mr in mr_choices if mr <= m]
    return min(partitions, key=lambda heights: (len(heights), -min(heights))) if m else ()


def _iter_register_tiles(
    instruction: MatmulInstruction, m: int, n_vectors: int, prefetcher: BlockPrefetcher
) -> Iterator[tuple[Value, AccumulatorTile]]:
    """Yield the first row and the accumulators of each register tile that covers `m` rows, an even number."""
    for nr_vectors in st.switch(n_vectors, range(1, instruction.nr_vectors + 1)):
        mr_choices = tuple(mr for mr in instruction.mr_choices if mr * nr_vectors <= instruction.max_accumulators)
        row = Variable(0)
        for _ in st.while_loop(lambda row=row: row.value < m):  # type: ignore[misc]
            prefetch_next_keys(prefetcher)
            mr = st.constant(mr_choices[0])
            for remaining in range(2, 2 * mr_choices[0], 2):
                mr = st.where(m - row.value == remaining, _partition_rows(remaining, mr_choices)[0], mr)
            for const_mr in st.switch(mr, mr_choices):
                yield row.value, AccumulatorTile(instruction, const_mr, nr_vectors)
            row.value += mr


@specialized
def matmul(
    instruction: MatmulInstruction, /, worker: Worker, a: Matrix, b: Panel, c: Panel, shape: MatmulShape, update: int
) -> None:
    """Update `c [m, n]` with `a [m, k] @ b [k, n]`. `update` is OVERWRITE or ACCUMULATE."""
    if instruction.m > 1:
        instruction.multiply_panels(a, b, c, shape, st.constant(update) == ACCUMULATE, transpose_a=False)
        return
    for row, acc in _iter_register_tiles(instruction, shape.m, shape.n_vectors, worker.prefetcher):
        with st.if_then(update == ACCUMULATE):
            acc.load_tile(c.slice_from(row, 0))
        acc.add_product(a.slice_from(row, 0), b, shape.k)
        acc.store_tile(c.slice_from(row, 0))


@specialized
def matmul_transposed(
    instruction: MatmulInstruction, /, worker: Worker, p: Panel, b: Panel, c: Panel, n_vectors: int, update: int
) -> None:
    """Update `c [BLOCK_M, n]` with `p.T @ b [BLOCK_N, n]`. `p` [BLOCK_N, BLOCK_M] is 0 outside the rows' windows."""
    scratch, tile = worker.scratch, worker.tile
    key_begins, key_ends = scratch.key_begins + tile.row_begin, scratch.key_ends + tile.row_begin
    row_scale, block_start, begin, end = scratch.row_scale, tile.block_start, tile.key_begin, tile.key_end
    m = tile.num_rows + tile.num_rows % 2
    if instruction.m > 1:
        with st.if_then(update == RESCALE):
            scale_rows(Matrix(c.data, 0, 0), m, n_vectors * LANES, row_scale)
        a, shape = Matrix(p.get_ptr(begin, 0), 0, 0), MatmulShape(m, n_vectors, end - begin)
        add = st.constant(update) != OVERWRITE
        instruction.multiply_panels(a, b.slice_from(begin, 0), c, shape, add, transpose_a=True)
        return
    for row, acc in _iter_register_tiles(instruction, m, n_vectors, worker.prefetcher):
        for const_update in st.switch(update, (OVERWRITE, ACCUMULATE, RESCALE)):
            if const_update != OVERWRITE:
                acc.load_tile(c.slice_from(row, 0), row_scale + row if const_update == RESCALE else None)
        window_begin = st.maximum(key_begins[row] - block_start, begin)
        window_end = st.minimum(key_ends[row + acc.mr - 1] - block_start, end)
        for key in st.for_range(window_begin, window_end, unroll=acc.unroll):
            acc.add_outer_product(acc.load_column(p.get_ptr(key, row)), acc.load_row(b, key))
        acc.store_tile(c.slice_from(row, 0))


@specialized
def set_up_thread(instructions: tuple[MatmulInstruction, ...], /) -> None:
    for instruction in instructions:
        instruction.set_up_thread()


@specialized
def tear_down_thread(instructions: tuple[MatmulInstruction, ...], /) -> None:
    for instruction in reversed(instructions):
        instruction.tear_down_thread()

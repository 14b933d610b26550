"""The matrix products of a tile: the loops around the micro-kernels, which BLIS calls the macro-kernel."""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import ACCUMULATE, OVERWRITE, MatmulShape, PVProduct, QKProduct
from cann_bench.backends.cpu.data.matrices import Matrix, Panel
from cann_bench.backends.cpu.data.tiling import ceil_div
from cann_bench.backends.cpu.data.worker import Worker


@routine
def matmul_qk(product: QKProduct, worker: Worker, a: Matrix, b: Panel, c: Panel) -> None:
    """Compute `c [BLOCK_N, BLOCK_M] = a [BLOCK_N, k] @ b [k, BLOCK_M]`, skipping keys past a row vector's windows.

    On the causal diagonal, all vectors of a register tile process the keys up to the first vector's end, then all but
    the first process those up to the second's end, and so on.
    """
    kernels, tile, vector_key_ends, k = product.kernels, worker.tile, worker.scratch.vector_key_ends, product.a.width
    num_vectors = ceil_div(tile.num_rows, LANES)
    for k_begin in range(0, max(k, 1), kernels.kc):  # a width of 0 must still clear the scores
        kc, update = min(kernels.kc, k - k_begin), ACCUMULATE if k_begin else OVERWRITE
        for first_vector in range(0, num_vectors, kernels.nr_vectors):
            key, end_vector = tile.key_begin, min(first_vector + kernels.nr_vectors, num_vectors)
            for vector in range(first_vector, end_vector):
                lane, shape = vector * LANES, MatmulShape(vector_key_ends[vector] - key, end_vector - vector, kc)
                if shape.m:
                    a_tile, b_tile = a.slice_from(key, k_begin), b.slice_from(k_begin, lane)
                    kernels.matmul(worker, a_tile, b_tile, c.slice_from(key, lane), shape, update)
                    key += shape.m


@routine
def matmul_pv(product: PVProduct, worker: Worker, p: Panel, b: Matrix, c: Matrix, update: int) -> None:
    """Update `c [BLOCK_M, width]` with `p.T @ b [BLOCK_N, width]`, over the keys in each row's window."""
    kernels, width = product.kernels, product.b.width
    for column in range(0, width, kernels.nr_vectors * LANES):
        num_vectors = min(kernels.nr_vectors, ceil_div(width - column, LANES))
        kernels.matmul_transposed(worker, p, b.get_panel(0, column), c.get_panel(0, column), num_vectors, update)


@routine
def matmul_dkv(product: PVProduct, worker: Worker, p: Panel, b: Matrix, c: Matrix) -> None:
    """Add `p @ b [BLOCK_M, width]` to `c [BLOCK_N, width]`, skipping row vectors whose windows end before a key."""
    kernels, width = product.kernels, product.b.width
    tile, vector_key_ends = worker.tile, worker.scratch.vector_key_ends
    for column in range(0, width, kernels.nr_vectors * LANES):
        num_vectors, key = min(kernels.nr_vectors, ceil_div(width - column, LANES)), tile.key_begin
        for row in range(0, tile.num_rows, LANES):
            shape = MatmulShape(vector_key_ends[row // LANES] - key, num_vectors, tile.num_rows - row)
            if shape.m:
                a = Matrix(p.get_ptr(key, row), 0, 0)
                kernels.matmul(worker, a, b.get_panel(row, column), c.get_panel(key, column), shape, ACCUMULATE)
                key += shape.m

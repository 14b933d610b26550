"""Asynchronous matmuls over chunked tiles, and their accumulators."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from cann_bench.backends.triton.hopper.layouts import WGMMA_M, convert_rows, get_acc_layout, get_operand_layout
from cann_bench.backends.triton.hopper.pipeline import consumer_wait, get_buffer


@gluon.jit
def make_accumulator(operand: gl.tuple) -> gl.tuple:
    """Return zeros [64, width] for each chunk of `operand`."""
    return [
        gl.full([WGMMA_M, chunk.buffers.shape[2]], 0.0, gl.float32, get_acc_layout(chunk.buffers.shape[2]))
        for chunk in operand
    ]


@gluon.jit
def get_buffers(operand: gl.tuple, index: gl.tensor) -> gl.tuple:
    return [get_buffer(chunk, index) for chunk in operand]


@gluon.jit
def issue_matmul_nt(a: gl.tuple, b: gl.tuple, index: gl.tensor) -> gl.tensor:
    """Start `a @ b.T` with item `index` of `b`, each chunk as it arrives. Each chunk is one wgmma group."""
    num_columns: gl.constexpr = b[0].buffers.shape[1]
    acc = gl.full([WGMMA_M, num_columns], 0.0, gl.float32, get_acc_layout(num_columns))
    return continue_matmul_nt(acc, a, b, index, False)


@gluon.jit
def continue_matmul_nt(
    acc: gl.tensor, a: gl.tuple, b: gl.tuple, index: gl.tensor, use_acc: gl.constexpr = True
) -> gl.tensor:
    """Start `acc + a @ b.T`, as `issue_matmul_nt` does."""
    for i in gl.static_range(len(b)):
        consumer_wait(b[i], index)
        acc = warpgroup_mma(a[i], get_buffer(b[i], index).permute([1, 0]), acc, use_acc=use_acc or i > 0, is_async=True)
    return acc


@gluon.jit
def issue_accumulation(acc: gl.tuple, terms: gl.tuple, b: gl.tuple, in_registers: gl.constexpr = True) -> gl.tuple:
    """Start `acc + sum(terms) @ b`, where `b` has a buffer for each chunk. Each chunk and term is one wgmma group."""
    pending: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        chunk = acc[i]
        for j in gl.static_range(len(terms)):
            a = (
                gl.convert_layout(terms[j], get_operand_layout(acc[i].shape[1]), assert_trivial=True)
                if in_registers
                else terms[j]
            )
            chunk = warpgroup_mma(a, b[i], chunk, is_async=True)
        pending += (chunk,)
    return pending


@gluon.jit
def wait_accumulation(pending: gl.tuple, num_later_groups: gl.constexpr = 0) -> gl.tuple:
    """Return the accumulator `pending`, once at most `num_later_groups` wgmma groups are in flight."""
    acc = warpgroup_mma_wait(num_later_groups, deps=pending)
    return (acc,) if len(pending) == 1 else acc


@gluon.jit
def split_into_terms(x: gl.tensor, dtype: gl.constexpr, num_terms: gl.constexpr) -> gl.tuple:
    """Return terms of `dtype` whose sum is about `x`. Each is the rounding error of those before it."""
    terms: gl.tuple = (x.to(dtype),)
    for i in gl.static_range(num_terms - 1):
        x -= terms[i].to(gl.float32)
        terms += (x.to(dtype),)
    return terms


@gluon.jit
def scale_rows(acc: gl.tuple, row_scale: gl.tensor) -> gl.tuple:
    return [chunk * convert_rows(row_scale, get_acc_layout(chunk.shape[1]))[:, None] for chunk in acc]

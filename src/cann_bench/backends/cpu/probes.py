"""Probes of the processor's peak FLOP/s and memory bandwidth, for rooflines and tuning."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import get_entry_point, microkernel, routine
from cann_bench.backends.cpu.compiler.records import Record
from cann_bench.backends.cpu.compiler.staging import F32, I8, I32, I64, VOID, Pointer, Variable
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, FEATURES, LANES, REGISTERS
from cann_bench.backends.cpu.schedule.threads import torch_parallel_for

_NUM_ACCUMULATORS = REGISTERS * 3 // 4
_NUM_STREAMS = 4
CAN_EVICT = "clflushopt" in FEATURES


class _LoopArguments(Record):
    run_loop: Callable[[int, int, Any], None]
    address: int
    iterations: int  # per thread
    result: int  # so that the compiler keeps the work


@microkernel
def _run_fma_loop(thread: int, end: int, arguments: _LoopArguments) -> None:
    zero = st.splat(arguments.address).to(I32).view(F32)
    accumulators = [Variable(zero + i) for i in range(_NUM_ACCUMULATORS)]
    for _ in st.for_range(0, arguments.iterations, unroll=2):
        for acc in accumulators:
            acc.value = st.fma(zero, zero, acc.value)
    for acc in accumulators:
        zero += acc.value
    arguments.result = st.reduce("or", zero.view(I32)).to(I64)


@microkernel
def _run_read_loop(thread: int, end: int, arguments: _LoopArguments) -> None:
    length, bits = arguments.iterations * CACHE_LINE, Variable(st.splat(0).to(I32))
    for offset in st.for_range(0, length, CACHE_LINE):
        for stream in range(_NUM_STREAMS):
            line = arguments.address + (thread * _NUM_STREAMS + stream) * length + offset
            st.prefetch(line + 16 * CACHE_LINE)
            bits.value |= Pointer.from_address(I32, line).load()
    arguments.result = st.reduce("or", bits.value).to(I64)


@microkernel
def _flush_cache_lines(arguments: _LoopArguments) -> None:
    for offset in st.for_range(0, arguments.iterations * CACHE_LINE, CACHE_LINE):
        st.call_intrinsic("llvm.x86.clflushopt", VOID, Pointer.from_address(I8, arguments.address + offset).node)
    st.call_intrinsic("llvm.x86.sse2.mfence", VOID)


@routine
def _run_on_threads(arguments: _LoopArguments, num_threads: int) -> int:
    torch_parallel_for(0, num_threads, 1, arguments.run_loop, arguments)
    return 0


def _run_probe(run_loop: Callable[..., None], total_iterations: int, address: int = 0) -> None:
    num_threads = torch.get_num_threads()
    arguments = _LoopArguments(run_loop=run_loop, address=address, iterations=total_iterations // num_threads)
    get_entry_point(_run_on_threads)(ctypes.addressof(arguments), num_threads)


def multiply_in_registers(flops: int) -> None:
    """Execute about `flops` float32 operations without memory traffic, on PyTorch's threads."""
    _run_probe(_run_fma_loop, flops // (2 * LANES * _NUM_ACCUMULATORS))


def read_memory(tensor: Tensor) -> None:
    """Read every cache line of the contiguous `tensor`, on PyTorch's threads."""
    _run_probe(_run_read_loop, tensor.nbytes // (CACHE_LINE * _NUM_STREAMS), tensor.data_ptr())


def evict_from_caches(tensor: Tensor) -> None:
    """Flush the contiguous `tensor` from every cache level. This requires `CAN_EVICT`."""
    arguments = _LoopArguments(address=tensor.data_ptr(), iterations=tensor.nbytes // CACHE_LINE)
    get_entry_point(_flush_cache_lines)(ctypes.addressof(arguments))

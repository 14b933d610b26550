"""A mock of the GPU driver, so that Triton's own load checks run without a device."""

import functools
import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import triton

from cann_bench.backends.triton import internals, launch
from cann_bench.backends.triton import kernel as kernel_module

FUNCTION_HANDLE, STREAM_HANDLE = 5, 7
_MAX_THREADS = 1024
# On NVIDIA and AMD, a program's warps share four schedulers. Each has 512 registers a lane, allocated in eights.
_NUM_SCHEDULERS, _REGISTERS_PER_LANE, _ALLOCATION_UNIT = 4, 512, 8


@contextmanager
def install_mock_driver(target):
    """Load kernels on a mock driver that has the limits of `target`, and yield the driver."""
    driver = mock.Mock()
    driver.get_current_target.return_value = target.compiler
    driver.get_current_device.return_value = 0
    driver.get_current_stream.return_value = STREAM_HANDLE

    def load_kernel(kernel, device):
        num_registers = count_registers(kernel)
        max_threads = _compute_max_threads(num_registers, target)
        driver.utils.load_binary.return_value = None, FUNCTION_HANDLE, num_registers, 0, max_threads
        return internals.load_binary(kernel_module.compile_kernel(kernel))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.compiler.compiler, "max_shared_mem", return_value=target.max_shared_bytes),
        mock.patch.object(kernel_module, "load_kernel", load_kernel),
        mock.patch.object(launch, "load_kernel", load_kernel),
    ):
        yield driver


def _compute_max_threads(num_registers, target):
    """Return the most threads that a program can have if each uses `num_registers`."""
    allocated = triton.cdiv(max(num_registers, 1), _ALLOCATION_UNIT) * _ALLOCATION_UNIT
    return min(_NUM_SCHEDULERS * (_REGISTERS_PER_LANE // allocated) * target.compiler.warp_size, _MAX_THREADS)


@functools.cache
def count_registers(kernel):
    """Return the registers that one thread of `kernel` uses."""
    binary = kernel_module.compile_kernel(kernel)
    if kernel.target.vendor == "hip":
        return int(re.search(r"\.vgpr_count:\s*(\d+)", binary.asm["amdgcn"])[1])
    return int(re.search(r"REG:(\d+)", dump_cubin(binary, "-res-usage"))[1])


def dump_cubin(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(binary.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

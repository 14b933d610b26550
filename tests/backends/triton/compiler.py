"""Compiles a call's kernels for a GPU without having one. It needs a process without TRITON_INTERPRET.

`python -m backends.triton.compiler sm_90 mla-01 latent`, run in `tests`, prints each kernel's `KernelReport`.
"""

import functools
import re
import sys
from typing import NamedTuple
from unittest import mock

import torch
from backends.triton.calls import CALLS, ENTRIES, get_tile, record_launches
from backends.triton.mock_driver import FUNCTION_HANDLE, STREAM_HANDLE, count_registers, dump_cubin, install_mock_driver

import cann_bench
from cann_bench.backends.triton.kernel import compile_kernel, find_resource_error
from cann_bench.backends.triton.launch import bind_launch
from cann_bench.backends.triton.portable import family
from cann_bench.backends.triton.targets import KNOWN_TARGETS


class KernelReport(NamedTuple):
    kernel_name: str
    default_tile: tuple  # the planner's first choice
    tile: tuple
    shared_bytes: int
    tensor_memory_columns: int
    num_registers: int
    spill_size: int  # bytes of stack on NVIDIA, registers on AMD
    num_wgmma: int = 0
    has_serial_wgmma: bool = False  # each waits for the one before, which is a silent fallback of ptxas
    has_redundant_matmul: bool = False  # there are more warps than rows for them, so they compute the same tile
    async_copy_bytes: int = 0  # of the widest
    uses_tf32: bool = False


def report_kernels(call_name, target_name, max_shared_bytes=None, kernel_name=None):
    """Return a report on each kernel of the call, or only on the portable kernel `kernel_name`."""
    target, default_tiles = KNOWN_TARGETS[target_name], {}
    target = target._replace(max_shared_bytes=max_shared_bytes or target.max_shared_bytes)

    def is_selected(kernel):
        return kernel_name in (None, kernel.function.__name__)

    def check_selected_kernel(kernel, device):
        default_tiles.setdefault(kernel.function, get_tile(kernel))
        return find_resource_error(kernel, device) if is_selected(kernel) else None

    with install_mock_driver(target), mock.patch.object(family, "find_resource_error", check_selected_kernel):
        launches = record_launches((CALLS | ENTRIES)[call_name], target, portable_only=kernel_name is not None)
        kernels = [launch.kernel for launch in launches]
        for kernel in kernels:  # the combine kernel has no tile to choose, so the planner has not loaded it
            assert check_selected_kernel(kernel, torch.device("cpu")) is None
    return [_inspect_kernel(kernel, default_tiles[kernel.function]) for kernel in kernels if is_selected(kernel)]


def check_launch_arguments(call_name, target_name):
    """Launch on the mock driver, and compare the arguments that it gets with the signature that was compiled."""
    with install_mock_driver(KNOWN_TARGETS[target_name]) as driver:
        for launch in record_launches(CALLS[call_name], KNOWN_TARGETS[target_name]):
            tensors = {name: torch.empty(1) for name in launch.strides}
            bind_launch(launch, torch.device("cuda", 0))(tensors)
            arguments = driver.launcher_cls.return_value.call_args.args
            assert arguments[:5] == (launch.grid_size, 1, 1, STREAM_HANDLE, FUNCTION_HANDLE)
            signature = tuple(compile_kernel(launch.kernel).src.signature.values())
            _check_types(signature, arguments[9:], {tensor.data_ptr() for tensor in tensors.values()})


def _check_types(signature, value, addresses):
    if isinstance(signature, tuple):
        assert isinstance(value, tuple)
        for field_type, field in zip(signature, value, strict=True):
            _check_types(field_type, field, addresses)
    elif signature.startswith("*"):
        assert value in addresses
    elif signature == "fp32":
        assert type(value) is float
    elif signature != "constexpr":
        assert type(value) is int and -(2 ** int(signature[1:])) <= 2 * value < 2 ** int(signature[1:])


def run_with_cpu_tensors():
    with cann_bench.use_backend("triton"):
        CALLS["mha-01"]()


@functools.cache
def _inspect_kernel(kernel, default_tile):
    binary, tile = compile_kernel(kernel), get_tile(kernel)
    tensor_memory_columns = getattr(binary.metadata, "tmem_size", None) or 0
    common = binary.name, default_tile, tile, binary.metadata.shared, tensor_memory_columns, count_registers(kernel)
    if kernel.target.vendor == "hip":
        assembly = binary.asm["amdgcn"]
        return KernelReport(*common, _parse_count(r"\.vgpr_spill_count:", assembly), uses_tf32="xf32" in assembly)
    ptx = binary.asm["ptx"]
    wgmmas = re.findall(r"HGMMA.*", dump_cubin(binary, "-sass")) if "wgmma" in ptx else []
    warps_along_m = re.findall(r"nvidia_mma<.*warpsPerCTA = \[(\d+)", binary.asm["ttgir"])
    copy_sizes = re.findall(r"cp\.async\.c[ag].*\], (0x\w+)", ptx)
    return KernelReport(
        *common,
        spill_size=_parse_count("STACK:", dump_cubin(binary, "-res-usage")),
        num_wgmma=len(wgmmas),
        has_serial_wgmma=len(wgmmas) > 0 and all("gsb0" in wgmma for wgmma in wgmmas),
        has_redundant_matmul=any(16 * int(num_warps) > tile.block_m for num_warps in warps_along_m),
        async_copy_bytes=max((int(size, 16) for size in copy_sizes), default=0),
        uses_tf32=".tf32" in ptx,
    )


def _parse_count(label, text):
    return int(re.search(label + r"\s*(\d+)", text)[1])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(name, *report_kernels(name, sys.argv[1]), sep="\n  ", flush=True)

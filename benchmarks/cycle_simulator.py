"""Runs the Triton back end's launches, on CPU tensors, in FlashGPU-Sim's cycle-level model of a GPU.

`FLASHGPU_SIM_ROOT` names a built simulator, and `NVDISASM` the nvdisasm 13.3 that its SASS front end needs.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton

import cann_bench
from cann_bench.backends.triton import backend, kernel
from cann_bench.backends.triton.launch import KernelLaunch
from cann_bench.backends.triton.targets import Target
from cann_bench.runtime import plan_cache
from cann_bench.spec.tensors import Tensors

_CONFIGS = {90: "SM90_H100_SASS_FRONTEND", 120: "SM120_RTX5090_SASS_FRONTEND"}
_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}
_MEMORY_CHANNELS = 8
_TIMEOUT_SECONDS = 1800


class SimulatedLaunch(NamedTuple):
    launch: KernelLaunch
    cycles: int


@contextmanager
def simulate_launches(target: Target) -> Iterator[list[SimulatedLaunch]]:
    """Run cann_bench's calls on a model with `target.num_sms` SMs, and yield the list of their launches."""
    launches: list[SimulatedLaunch] = []

    def bind_launch(launch: KernelLaunch, device: object) -> Any:
        return lambda tensors: launches.append(SimulatedLaunch(launch, _run_launch(launch, tensors)))

    def load_kernel(candidate: kernel.Kernel, device: object) -> None:
        if (required := kernel.compile_kernel(candidate).metadata.shared) > target.max_shared_bytes:
            raise triton.OutOfResources(required, target.max_shared_bytes, "shared memory")

    with (
        mock.patch.multiple(backend, get_target=lambda device: target, bind_launch=bind_launch),
        mock.patch.object(backend, "passes_self_check", return_value=True),
        mock.patch.object(kernel, "load_kernel", load_kernel),
        mock.patch.dict(plan_cache.cached_plans, clear=True),
        cann_bench.use_backend("triton"),
    ):
        yield launches


def _flatten_arguments(types: Any, values: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(types, tuple):
        for pair in zip(types, values, strict=True):
            yield from _flatten_arguments(*pair)
    elif types != "constexpr":
        yield types, values


def _run_launch(launch: KernelLaunch, tensors: Tensors) -> int:
    """Run `launch`, copy its results into `tensors`, and return the cycles that it took."""
    root, target = Path(os.environ["FLASHGPU_SIM_ROOT"]), launch.kernel.target
    binary = kernel.compile_kernel(launch.kernel)
    views = dict.fromkeys(kernel.VIEW_INDICES)
    views |= {name: (tensors[name], *launch.strides[name], None) for name, _ in launch.kernel.strided_tensors}
    signature, storages, parameters = binary.src.signature, {}, []
    values = tuple(views.values()), kernel.to_named_tuple(launch.sizes)
    for type_name, value in _flatten_arguments((signature["views"], signature["sizes"]), values):
        if not type_name.startswith("*"):
            parameters.append((_STRUCT_CODES[type_name], value, None))
        elif value.numel() == 0:
            parameters.append(("Q", 0, None))
        else:
            name = f"{value.untyped_storage().data_ptr()}.bin"
            storages[name] = value.untyped_storage()
            parameters.append(("Q", value.storage_offset() * value.element_size(), name))
    description = {
        "name": binary.name,
        "shared_bytes": binary.metadata.shared,
        "num_threads": 32 * binary.metadata.num_warps,
        "grid_size": launch.grid_size,
        "buffers": list(storages),
        "parameters": [*parameters, ("Q", 0, None), ("Q", 0, None)],  # Triton appends two scratch pointers
    }
    # Only the size of the GPU and the statistics differ from the simulator's own model. The launch is not timed.
    options = f"-gpgpu_n_clusters {target.num_sms} -gpgpu_n_mem {_MEMORY_CHANNELS} -gpgpu_kernel_launch_latency 0"
    options += " -enable_ptx_file_line_stats 0 -gpgpu_runtime_stat 50000"
    model = (root / "configs" / _CONFIGS[target.compiler.arch] / "gpgpusim.config").read_text()

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "launch.json").write_text(json.dumps(description))
        (directory / "gpgpusim.config").write_text(f"{model}\n{options}\n")
        (directory / "kernel.cubin").write_bytes(binary.asm["cubin"])
        for name, storage in storages.items():
            (directory / name).write_bytes(ctypes.string_at(storage.data_ptr(), storage.nbytes()))
        command = [sys.executable, root / "src/gpgpu-sim/flash/sass/tools/nvdisasm_to_sassir.py", "kernel.cubin"]
        command += [binary.name, "--arch", f"sm{target.compiler.arch}", "--nvdisasm", os.environ["NVDISASM"]]
        command += ["--cuobjdump", triton.knobs.nvidia.cuobjdump.path]
        (directory / "kernel.sassir").write_bytes(subprocess.check_output(command, cwd=directory))

        library = next(root.glob("lib/*/*/release/libcudart.so"))
        process = subprocess.run(
            [sys.executable, "-S", Path(__file__).resolve().with_name("run_cubin.py"), library],
            cwd=directory,
            env=os.environ | {"FLASHGPU_SASS_IR": "kernel.sassir", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if process.returncode or "SASS timing simulation" not in process.stdout:
            raise RuntimeError(f"the simulator failed on {binary.name}: {(process.stdout + process.stderr)[-600:]}")
        for name, storage in storages.items():
            ctypes.memmove(storage.data_ptr(), (directory / name).read_bytes(), storage.nbytes())
    return int(re.findall(r"gpu_tot_sim_cycle = (\d+)", process.stdout)[-1])

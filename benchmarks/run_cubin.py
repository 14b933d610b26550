"""Runs one kernel on FlashGPU-Sim, for `cycle_simulator.py`: `python run_cubin.py LIBCUDART`.

The working directory has `launch.json`, `kernel.cubin`, `gpgpusim.config` and a file for each buffer, which is
overwritten with the buffer's final contents. This is a process of its own because the simulator replaces the CUDA
runtime, and aborts on an instruction that it lacks.
"""

import ctypes
import json
import os
import resource
import struct
import sys
from pathlib import Path

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_MAX_ADDRESS_SPACE = 2 * 2**30  # a misconfigured simulator allocates without bound


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_ADDRESS_SPACE, _MAX_ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    runtime, launch = ctypes.CDLL(sys.argv[1], os.RTLD_LAZY), json.loads(Path("launch.json").read_text())

    def call(name: str, *arguments: object) -> None:
        if status := getattr(runtime, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoad", ctypes.byref(module), b"kernel.cubin")
    call("cuModuleGetFunction", ctypes.byref(function), module, launch["name"].encode())
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, launch["shared_bytes"])
    addresses = {name: ctypes.c_void_p() for name in launch["buffers"]}
    for name, address in addresses.items():
        data = Path(name).read_bytes()
        call("cudaMalloc", ctypes.byref(address), ctypes.c_size_t(len(data)))
        call("cudaMemcpy", address, data, ctypes.c_size_t(len(data)), _HOST_TO_DEVICE)

    parameters = [
        ctypes.create_string_buffer(struct.pack(code, value + addresses[name].value if name else value))
        for code, value, name in launch["parameters"]
    ]
    pointers = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
    grid, block = (launch["grid_size"], 1, 1), (launch["num_threads"], 1, 1)
    call("cuLaunchKernel", function, *grid, *block, launch["shared_bytes"], None, pointers, None)
    call("cudaDeviceSynchronize")
    for name, address in addresses.items():
        contents = ctypes.create_string_buffer(Path(name).stat().st_size)
        call("cudaMemcpy", contents, address, ctypes.c_size_t(len(contents)), _DEVICE_TO_HOST)
        Path(name).write_bytes(contents.raw)
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # the simulator's thread never ends


if __name__ == "__main__":
    main()

"""The devices that kernels are planned for."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

KIB = 1024


class Target(NamedTuple):
    name: str  # of the known target whose tile sizes it uses
    compiler: Any  # a GPUTarget, or None for the interpreter
    num_sms: int
    max_shared_bytes: int  # for one program

    @property
    def vendor(self) -> str:
        return self.compiler.backend if self.compiler else "interpreter"

    @property
    def prefers_persistent_grid(self) -> bool:
        """Whether starting a program is too slow, or the grid too limited, to have one for each work tile."""
        return self.vendor in ("npu", "interpreter")


INTERPRETER = Target("interpreter", None, num_sms=6, max_shared_bytes=0)  # few SMs, so that small tests use split-KV

# One device of each kind, to compile for without having it. Ascend's compiler does not report its buffers here.
KNOWN_TARGETS = {
    "sm_80": Target("sm_80", GPUTarget("cuda", 80, 32), 108, 163 * KIB),
    "sm_86": Target("sm_86", GPUTarget("cuda", 86, 32), 84, 99 * KIB),
    "sm_89": Target("sm_86", GPUTarget("cuda", 89, 32), 128, 99 * KIB),
    "sm_90": Target("sm_90", GPUTarget("cuda", 90, 32), 132, 227 * KIB),
    "sm_100": Target("sm_100", GPUTarget("cuda", 100, 32), 148, 227 * KIB),
    "gfx942": Target("gfx942", GPUTarget("hip", "gfx942", 64), 304, 64 * KIB),
    "910B": Target("910B", GPUTarget("npu", "Ascend910B4", 0), 20, 1),
}


@cache
def get_target(device: torch.device) -> Target:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type == "cpu":
        raise ValueError(
            "use_backend('triton') can run tensors on the CPU only under Triton's interpreter: "
            "set TRITON_INTERPRET=1 before Triton is imported"
        )
    driver = triton.runtime.driver.active
    with torch.get_device_module(device).device(device.index):
        compiler = driver.get_current_target()
    properties = driver.utils.get_device_properties(device.index)
    num_sms = properties["num_aicore" if compiler.backend == "npu" else "multiprocessor_count"]
    return make_target(compiler, num_sms, properties["max_shared_mem"])


def make_target(compiler: Any, num_sms: int, max_shared_bytes: int) -> Target:
    """Return a device's target. An unknown one is named after its vendor's largest known device that is no larger."""
    same_vendor = [known for known in KNOWN_TARGETS.values() if known.vendor == compiler.backend]
    same_arch = [known for known in same_vendor if known.compiler.arch == compiler.arch]
    same_vendor.sort(key=lambda known: known.max_shared_bytes)
    smaller = [known for known in same_vendor if known.max_shared_bytes <= max_shared_bytes]
    return Target((same_arch or smaller or same_vendor[:1])[-1].name, compiler, num_sms, max_shared_bytes)

"""Selects the kernels that are compiled for each GPU.

The default is every option and a sample of the workloads on sm_90, every tile of every table, and the options that
matter to each other compiler.
With CANN_BENCH_COMPILE_ALL=1 it is every call on every GPU.
"""

import os
from typing import NamedTuple

from backends.triton.calls import CALLS, COMMON, ENTRIES, VARIANTS, WORKLOADS

from cann_bench.backends.triton.portable.tiles import get_default_tile
from cann_bench.backends.triton.targets import KNOWN_TARGETS

GPUS = ["sm_80", "sm_86", "sm_90", "sm_100", "gfx942"]
# All GPUs share one float32 table. These have each vendor's smallest shared memory.
_FLOAT32_GPUS = ["sm_86", "gfx942"]
_OPTION_CALLS = {
    "sm_80": ["paged-fp8", "packed-training"],
    "sm_86": ["odd-strides", "append-latent"],
    "sm_89": ["paged-fp8", "top-k-fp8"],  # it has sm_86's tiles, and differs only in having a float8 type
    "sm_100": ["every-option", "paged-fp8"],
    "gfx942": ["every-option", "top-k-fp8", "append-paged-fp8", "stored-scales", "every-user-operation"],
}


class CompileCheck(NamedTuple):
    target_name: str
    call_name: str
    kernel_name: str | None = None  # if given, only this portable kernel is compiled


def get_checked_kernel_name(kind):
    """Return the kernel that is compiled for a tile of `kind`. Of the backward kernels, dK/dV keeps most on chip."""
    return "attention_backward_dkv" if kind == "backward" else "attention_forward"


def _list_tile_checks(target_name):
    """Return a check for each distinct tile, with the largest head dimension that it serves."""
    checks = {}
    for call_name, entry in ENTRIES.items():
        if not entry.is_float32 or target_name in _FLOAT32_GPUS:
            kernel_name = get_checked_kernel_name(entry.kind)
            tile = get_default_tile(KNOWN_TARGETS[target_name].name, *entry)
            checks.setdefault((kernel_name, tile, entry.is_float32), CompileCheck(target_name, call_name, kernel_name))
    return list(checks.values())


def _sample_workloads():
    """Return a workload for each head dimension, in decode and in prefill. The others differ in dtype and strides."""
    names = {}
    for name, call in WORKLOADS.items():
        case, *v_is_k = call.args
        names.setdefault((case.head_dim, case.q_len * case.q_heads // case.kv_heads > 64, *v_is_k), name)
    return list(names.values())


def list_default_checks():
    checks = [CompileCheck("sm_90", name) for name in [*_sample_workloads(), *COMMON, *VARIANTS]]
    checks += [CompileCheck(target, name) for target, names in _OPTION_CALLS.items() for name in names]
    return checks + [check for target in GPUS for check in _list_tile_checks(target)]


def list_checks():
    if os.environ.get("CANN_BENCH_COMPILE_ALL") == "1":
        return [CompileCheck(target, name) for target in [*GPUS, "sm_89"] for name in CALLS | ENTRIES]
    return list_default_checks()

"""This module describes the hardware and software that a benchmark runs on."""

import platform
import re
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch

from cann_bench.backends import get_backend, get_backend_name

_SYSFS_CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_DEFAULT_CACHE_BYTES = 32 << 20  # used where sysfs does not list the caches


def get_processor_name(device: torch.device) -> str:
    """Return the name of `device`. A CPU's includes its family and model, which a virtual machine's name may omit."""
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE)) if cpuinfo.exists() else {}
    keys = ("cpu family", "model", "CPU implementer", "CPU part")  # x86's, then Arm's
    details = ", ".join(f"{key.split()[-1]} {fields[key]}" for key in keys if key in fields)
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({details})" if details else name


def get_machine_info(device: torch.device) -> dict[str, str]:
    info = {"processor": get_processor_name(device), "device": str(device), "back end": get_backend_name(device)}
    if device.type == "cpu":
        info |= cast(Any, get_backend(device)).get_info() | {"threads": str(torch.get_num_threads())}
    else:
        info["triton"] = import_module("triton").__version__
    return info | {"torch": torch.__version__, "python": platform.python_version()}


def get_last_level_cache_bytes(num_threads: int) -> int:
    """Return the combined size of the last-level caches that `num_threads` threads can use, at most one per thread."""
    sizes: dict[int, dict[str, int]] = {}  # in bytes, indexed by cache level, then by the cores that share the cache
    for size_file in _SYSFS_CPU_DIRECTORY.glob("cpu[0-9]*/cache/index*/size"):
        level, cores = (size_file.with_name(name).read_text() for name in ("level", "shared_cpu_list"))
        sizes.setdefault(int(level), {})[cores] = 1024 * int(size_file.read_text().strip().removesuffix("K"))
    return sum(sorted(sizes[max(sizes)].values())[-num_threads:]) if sizes else _DEFAULT_CACHE_BYTES

"""Describes the target processor. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES restrict it, as they do for Numba."""

import os

from llvmlite import binding

TRIPLE = binding.get_process_triple()
CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()

_HOST = binding.get_host_cpu_features()
_REQUESTED = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU_NAME.lower() == "generic" else _HOST.flatten()).split(",")
FEATURES = frozenset(flag[1:] for flag in _REQUESTED if flag.startswith("+") and _HOST.get(flag[1:]))
# Features that the host lacks are disabled last, so that no setting can enable an illegal instruction.
FLAGS = ",".join([*filter(None, _REQUESTED), *(f"-{name}" for name, present in sorted(_HOST.items()) if not present)])

if {"avx512f", "avx512bw", "avx512vl"} <= FEATURES:
    INSTRUCTION_SET, LANES, REGISTERS = "AVX-512", 16, 32
elif "avx2" in FEATURES:
    INSTRUCTION_SET, LANES, REGISTERS = "AVX2", 8, 16
elif TRIPLE.startswith(("aarch64", "arm64")):
    INSTRUCTION_SET, LANES, REGISTERS = "NEON", 4, 32
else:
    INSTRUCTION_SET, LANES, REGISTERS = "baseline", 4, 16

CACHE_LINE, PAGE_BYTES = 64, 4096  # bytes
PANEL_WIDTH = 64  # in floats; a multiple of the vector width and of the register tile width on every target

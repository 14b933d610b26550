"""`python on_target.py LANES REGISTERS PYTEST_ARGUMENTS...` runs tests with another instruction set's vector shape."""

import sys

import pytest

from cann_bench.backends.cpu.compiler import target

target.LANES, target.REGISTERS = map(int, sys.argv[1:3])
target.FEATURES -= {"avx512bf16"}  # its instruction has one width
sys.exit(pytest.main(sys.argv[3:]))

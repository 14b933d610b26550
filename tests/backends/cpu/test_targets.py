"""Runs the conformance suite at every vector width. LLVM splits wide vectors, so any machine can run them all."""

from pathlib import Path

import pytest
from backends.cpu.processes import start_python, wait_for_output

from cann_bench.backends.cpu.compiler import target

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FILES = ("operators", "properties", "append", "numerics")
SUITE = [
    "-q",
    "-x",
    "-p",
    "no:cacheprovider",
    "-k",
    "cpu",
    *(HERE.parents[1] / f"conformance/test_{n}.py" for n in FILES),
]
SHAPES = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_vector_shape(shape):
    if shape == (target.LANES, target.REGISTERS) and "avx512bf16" not in target.FEATURES:
        pytest.skip("the whole suite runs in this shape")
    assert " passed" in wait_for_output(start_python(HERE / "on_target.py", *shape, *SUITE))


@pytest.mark.skipif(not target.TRIPLE.startswith("x86_64"), reason="needs an x86 processor")
def test_without_avx2_or_f16c():
    baseline_target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    script = "from cann_bench.backends.cpu.compiler.target import *; print(INSTRUCTION_SET, 'f16c' in FEATURES)"
    assert wait_for_output(start_python("-c", script, **baseline_target)) == "baseline False"
    assert " passed" in wait_for_output(start_python("-m", "pytest", *SUITE, **baseline_target))

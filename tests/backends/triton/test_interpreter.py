"""The interpreter as a user has it: in a new process, without the test suite's optimizations."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import warnings

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import cann_bench
from cann_bench import accuracy, reference


@triton.jit
def multiply_add(pointer):
    x = tl.load(pointer)
    tl.store(pointer, tl.fma(x, x, -1.0))


def run_user_kernel():
    x = torch.tensor([1 + 2.0**-12])  # the result shows whether the product is rounded
    multiply_add[1,](x)
    return x.item(), type(interpreter.interpreter_builder), interpreter._patch_lang_tensor


before = run_user_kernel()
warnings.simplefilter("error", RuntimeWarning)
torch.manual_seed(0)
q, k, v, grad_out = torch.randn(4, 1, 40, 1, 64).bfloat16()
options = {"score_mod": lambda score, b, h, i, j: score.tanh(), "mask_mod": lambda b, h, i, j: j <= i}
inputs, expected_inputs = ([x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)] for dtype in (q.dtype, float))
with cann_bench.use_backend("triton"):
    results = cann_bench.mha(q, k, v), cann_bench.attention(*inputs, precise=True, **options)
    results[1].backward(grad_out)
expected_results = reference.attention(q, k, v)[0], reference.attention(*expected_inputs, **options)[0]
expected_results[1].backward(grad_out.double())

for result, expected in zip(results, expected_results):
    assert accuracy.measure_accuracy(result, expected).passed, accuracy.measure_accuracy(result, expected)
for x, expected in zip(inputs, expected_inputs):
    assert accuracy.compute_gradient_error(x.grad, expected.grad) <= accuracy.get_gradient_tolerance(x.dtype)
assert run_user_kernel() == before
"""


def test_bfloat16_is_accurate_and_user_kernels_are_unaffected(tmp_path):
    script = tmp_path / "program.py"  # Triton reads a kernel's source from its file
    script.write_text(PROGRAM)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr

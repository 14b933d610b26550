"""Back end selection, and the side effects of importing the package."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cann_bench
from cann_bench.backends import get_backend, get_backend_name

CPU = torch.device("cpu")


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, "-c", code], env=environment | variables, capture_output=True, text=True)


def test_the_device_selects_the_backend():
    assert [get_backend_name(torch.device(device_type)) for device_type in ("cpu", "cuda:1")] == ["cpu", "triton"]


@pytest.mark.parametrize("device_type", ["mps", "xla"])
def test_a_device_without_a_backend_is_rejected(device_type):
    with pytest.raises(ValueError, match=f"no back end supports device {device_type}.*cpu, cuda, npu"):
        get_backend(torch.device(device_type))


def test_meta_tensors_give_the_shape():
    x = torch.empty(1, 2, 3, 4, device="meta")
    y = cann_bench.mha(x, x, x)
    assert y.is_meta and y.shape == x.shape


def test_use_backend_nests_and_is_undone_by_an_error():
    with pytest.raises(KeyError), cann_bench.use_backend("triton"):
        with cann_bench.use_backend("cpu"):
            assert get_backend_name(CPU) == "cpu"
        assert get_backend_name(CPU) == "triton"
        raise KeyError
    assert get_backend_name(CPU) == "cpu"


def test_use_backend_is_thread_local():
    with ThreadPoolExecutor(1) as pool, cann_bench.use_backend("triton"):
        assert pool.submit(get_backend_name, CPU).result() == "cpu"


@pytest.mark.parametrize("name", ["cuda", None, ["cpu"]], ids=["device", "none", "list"])
def test_use_backend_rejects_other_names(name):
    with pytest.raises(ValueError, match="must be 'cpu' or 'triton', got"), cann_bench.use_backend(name):
        pass


def test_the_cpu_backend_rejects_device_tensors():
    with pytest.raises(ValueError, match=r"needs tensors on the CPU, got device cuda"), cann_bench.use_backend("cpu"):
        get_backend(torch.device("cuda"))


@pytest.mark.triton
def test_the_triton_backend_rejects_cpu_tensors_without_the_interpreter():
    """The first call caches a plan for the same shapes, which the second must not reuse."""
    result = run_python("""
import torch, cann_bench
x = torch.zeros(1, 1, 1, 16)
cann_bench.mha(x, x, x)
with cann_bench.use_backend("triton"):
    cann_bench.mha(x, x, x)
""")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ValueError") and "TRITON_INTERPRET" in last_line


@pytest.mark.triton
def test_the_package_can_be_reimported():
    result = run_python("""
import gc, sys, torch
x = torch.randn(1, 4, 2, 8, requires_grad=True)
results = []
for _ in range(3):
    import cann_bench
    with cann_bench.use_backend("triton"):
        try:
            torch.ops.cann_bench.mha(x, x, x)
        except ValueError as error:  # only the latest import's functions know of this choice
            assert "TRITON_INTERPRET" in str(error)
            for y in cann_bench.mha, torch.ops.cann_bench.mha:
                with cann_bench.use_backend("cpu"), torch.profiler.profile():
                    results.append(torch.autograd.grad(y(x, x, x).square().sum(), x)[0])
    earlier = cann_bench.attention(x, x, x, softcap=5.0 + len(results))
    for name in [name for name in sys.modules if name.startswith("cann_bench")]:
        del sys.modules[name]
    del cann_bench
    gc.collect()
    earlier.sum().backward()
assert len(results) == 6 and all(torch.equal(result, results[0]) for result in results)
""")
    assert result.returncode == 0, result.stderr


def test_importing_needs_only_torch_and_changes_nothing():
    """Without Numba and Triton loaded, nothing can have been compiled either."""
    result = run_python("""
import os, sys, threading, warnings, torch

def get_global_state():
    return (
        dict(os.environ), list(warnings.filters), threading.active_count(), torch.get_num_threads(),
        torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_grad_enabled(),
        torch.get_rng_state().tolist(), torch.nn.functional.scaled_dot_product_attention, torch.cuda.is_initialized(),
    )

before, modules = get_global_state(), set(sys.modules)
import cann_bench
assert get_global_state() == before
added = {name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names
assert added <= {"cann_bench", "torch"}, added
assert "cann_bench.reference" not in sys.modules
""")
    assert result.returncode == 0, result.stderr

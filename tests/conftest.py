"""Defines the `backend` fixture, which runs a test on each back end, and the options for running on an accelerator.

On an accelerator, compiling about 900 kernel variants dominates the run time, so shard the tests across the cores:

    seq 0 15 | OMP_NUM_THREADS=1 PYTHONPATH=src xargs -P16 -I{} \\
        python -m pytest -q tests/conformance --device cuda --shard {}/16
"""

import importlib.util
import os
import sys
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from sampling import sample_items

import cann_bench

pytest.register_assert_rewrite("conformance.cases")

HAS_TRITON = importlib.util.find_spec("triton") is not None  # Triton has wheels only for Linux
collect_ignore = [] if HAS_TRITON else ["backends/triton"]
if sys.platform == "win32":
    collect_ignore.append("runtime/sharded")  # its ranks are forked

if importlib.util.find_spec("hypothesis"):  # optional: only the property tests need it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("repeatable")


class Backend(NamedTuple):
    name: str
    device: torch.device

    def select_value(self, cpu, triton):
        """Return this back end's value. Triton uses smaller cases because interpreting and compiling are slow."""
        return cpu if self.name == "cpu" else triton


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda", "npu"], help="where the Triton back end runs")
    parser.addoption("--exhaustive", action="store_true", help="run every combination of parameters on the interpreter")
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run every Nth test, starting at the Ith")


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(name): runs only on the named back end")
    config.addinivalue_line("markers", "large: reserves 4 GiB, which an accelerator allocates physically")
    config.addinivalue_line("markers", "slow: excluded from the quick run")
    config.addinivalue_line("markers", "download: needs a pretrained model from the Hugging Face hub")
    config.addinivalue_line("markers", "triton: skipped where Triton is not installed")
    config.addinivalue_line("markers", "forks: cannot run on Windows or under QEMU")
    device = config.getoption("device")
    if device != "cpu" and not HAS_TRITON:  # otherwise every test would be skipped and the run would pass
        raise pytest.UsageError(f"--device {device} needs Triton, which is not installed")
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    elif device == "npu":
        importlib.import_module("torch_npu")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["cpu", "triton"] if metafunc.config.getoption("device") == "cpu" else ["triton"]
        if backend_marker := metafunc.definition.get_closest_marker("backend"):
            names = [name for name in names if name in backend_marker.args]
        marks = {"cpu": [], "triton": [pytest.mark.slow, pytest.mark.triton]}
        metafunc.parametrize("backend", [pytest.param(name, marks=marks[name]) for name in names], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("needs Triton")
    if item.get_closest_marker("forks") and sys.platform == "win32":
        pytest.skip("Windows cannot fork")


def _find_unsampled_triton_items(items):
    """Return the Triton `items` that `sample_items` omits from each test function's parameter combinations."""
    items_by_function = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            items_by_function[item.function].append(item)
    return {item for group in items_by_function.values() for item in set(group) - set(sample_items(group))}


@pytest.hookimpl(trylast=True)  # runs after the -k and -m filters
def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cpu" and not config.getoption("exhaustive"):
        deselected = _find_unsampled_triton_items(items)
        config.hook.pytest_deselected(items=list(deselected))
        items[:] = [item for item in items if item not in deselected]
    shard_index, shard_count = map(int, config.getoption("shard").split("/"))
    large_shard_count = min(shard_count, 4)  # limits concurrent large tests: all shards share one device
    items[:] = [
        item
        for i, item in enumerate(items)
        if i % (large_shard_count if item.get_closest_marker("large") else shard_count) == shard_index
    ]


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def backend(request):
    device = torch.device(request.config.getoption("device"))
    if request.param == "triton" and device.type == "cpu":
        from backends.triton.interpreter import optimize_interpreter

        optimize_interpreter()
    with cann_bench.use_backend(request.param):
        yield Backend(request.param, device)

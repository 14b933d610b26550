import pytest
import torch


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def grow_small_caches(monkeypatch):
    """Remove the size threshold, which no test model's cache reaches."""
    # Patched by name, since importing Transformers here would import Triton before its interpreter is enabled.
    monkeypatch.setattr("cann_bench.integrations.transformers.growing_cache._MIN_ELEMENTS", 1)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Return a list that receives the tensors and settings of each `run_attention` call."""
    from cann_bench.integrations.transformers import attention

    recorded, run_attention = [], attention.run_attention

    def record_call(build_problem, tensors, *arguments):
        recorded.append((dict(tensors), build_problem(tensors, *arguments).settings))
        return run_attention(build_problem, tensors, *arguments)

    monkeypatch.setattr(attention, "run_attention", record_call)
    return recorded

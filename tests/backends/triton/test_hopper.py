"""The Hopper kernels against float64. These need an sm_90 GPU, real or simulated, and `--device cuda`."""

from unittest import mock

import pytest
import torch
from conformance import cases
from conformance.cases import BF16, F16, Case, parametrize_by_id

from cann_bench.backends.triton import backend as triton_backend
from cann_bench.backends.triton import self_check
from cann_bench.backends.triton.hopper import family
from cann_bench.backends.triton.targets import get_target
from cann_bench.runtime import plan_cache

pytestmark = pytest.mark.filterwarnings("error:cann_bench")  # a fallback would hide a faulty kernel

MHA = Case(150, 400, dtype=BF16, head_dim=128)
MLA = Case(2, (300, 70), dtype=BF16, num_heads=40, head_dim=576, head_dim_v=512, is_latent=True, page_size=64)
DENSE_CASES = {
    "causal": MHA._replace(options=["causal"]),
    "window-float16": MHA._replace(options=["window", "offset_per_batch"], dtype=F16, head_dim=64),
    "biases": MHA._replace(options=["softcap", "alibi", "sinks"], head_dim=72, head_dim_v=40, rope_dim=16),
    "rows-without-keys": MHA._replace(q_len=300, kv_len=90, options=["causal"]),
    "varlen": MHA._replace(q_len=(2, 0, 200, 65), kv_len=(270, 9, 200, 0), options=["causal"]),
}
FORWARD_CASES = DENSE_CASES | {
    "split-kv": MHA._replace(q_len=40, kv_len=3000, batch_size=1),
    "three-consumers": MHA._replace(q_len=400, head_dim=64, options=["causal"]),
    "precise-256": MHA._replace(options=["precise", "causal"], head_dim=256),
    "paged": MHA._replace(q_len=(100, 1, 60), kv_len=(270, 70, 60), page_size=5, options=["causal"]),
    "top-k": MHA._replace(q_len=2, kv_len=(300, 70), num_heads=72, page_size=16, top_k=150),
    "mla-latent": MLA._replace(options=["causal"]),
    "mla-top-k": MLA._replace(top_k=150, dtype=F16),
    "mla-operator": Case(3, 300, ["causal", "precise"], BF16, num_heads=40, head_dim=448, rope_dim=64),
}


@pytest.fixture(autouse=True, params=[2, 132], ids="{}-sms".format)
def num_sms(request, backend):
    """Plan for this many SMs. With few, each program takes several tiles, and so reuses its barriers."""
    if backend.device.type != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU and --device cuda")
    target = get_target(torch.empty(0, device=backend.device).device)._replace(num_sms=request.param)
    with (
        mock.patch.object(triton_backend, "get_target", return_value=target),
        mock.patch.dict(plan_cache.cached_plans, clear=True),
    ):
        yield


@pytest.fixture
def plan_spy():
    """Skip the self-check, and return a spy on the family's launches."""
    with (
        mock.patch.object(triton_backend, "passes_self_check", return_value=True),
        mock.patch.object(family, "_make_launch", wraps=family._make_launch) as spy,
    ):
        yield spy


@parametrize_by_id("case", FORWARD_CASES)
def test_forward(backend, plan_spy, case):
    case.make_call(backend).check_outputs()
    assert plan_spy.call_count == 1


@parametrize_by_id("case", DENSE_CASES)
def test_backward(backend, plan_spy, case, monkeypatch):
    monkeypatch.setattr(cases, "DIFFERENTIABLE", [name for name in cases.DIFFERENTIABLE if name != "alibi_slopes"])
    case.make_call(backend).check_gradients(through_lse=True)
    assert plan_spy.call_count == 3


def test_learned_alibi_slopes_take_the_portable_backward_pass(backend, plan_spy):
    DENSE_CASES["biases"].make_call(backend).check_gradients()
    assert plan_spy.call_count == 1


def test_one_token_with_an_unaligned_stride(backend, plan_spy):
    call = MLA._replace(q_len=1).make_call(backend)
    call.replace(q=call["q"][:, 0, :, :, None].permute(0, 3, 1, 2)).check_outputs()
    assert plan_spy.call_count == 1


def test_self_check_passes(backend):
    with mock.patch.dict(self_check._verdicts, clear=True):
        DENSE_CASES["causal"].make_call(backend).check_gradients()
        FORWARD_CASES["mla-latent"].make_call(backend).check_outputs()
        assert list(self_check._verdicts.values()) == [True] * 3

"""A family that fails its comparison with the portable kernels is not used. The families here wrap the portable one."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from conformance.cases import Case
from triton.runtime.interpreter import InterpretedFunction

from cann_bench.backends.triton import plan, self_check
from cann_bench.backends.triton.portable import family as portable
from cann_bench.runtime import plan_cache

pytestmark = pytest.mark.backend("triton")


def change_softmax_scale(launch):
    sizes = replace(launch.sizes, softmax_scale=1.2 * launch.sizes.softmax_scale)
    return launch._replace(sizes=sizes)


def raise_compile_error(launch):
    raise RuntimeError("a compiler pass failed")


@pytest.fixture
def install_family(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "_SEQLEN_Q", 20)
    monkeypatch.setattr(self_check, "_SEQLEN_K", 40)
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(InterpretedFunction, "cache_key", "interpreted", raising=False)
    monkeypatch.setattr(plan, "FAMILIES", ["tested_family", plan.FAMILIES[-1]])

    def install(change_forward=lambda launch: launch, change_backward=lambda launch: launch):
        family = mock.Mock(can_implement=lambda call: True)
        family.plan_forward.side_effect = lambda call: change_forward(portable.plan_forward(call))
        family.plan_backward.side_effect = lambda call: list(map(change_backward, portable.plan_backward(call)))
        monkeypatch.setitem(sys.modules, "tested_family", family)
        plan_cache.cached_plans.clear()
        return family

    with triton.knobs.cache.scope(), mock.patch.dict(plan_cache.cached_plans):
        triton.knobs.cache.dir = str(tmp_path)
        yield install


@pytest.mark.filterwarnings("error:cann_bench")
def test_correct_family_is_compared_once_and_used(backend, install_family):
    call = Case().make_call(backend)
    with mock.patch.object(self_check, "_compare_with_portable", wraps=self_check._compare_with_portable) as compare:
        for _ in range(2):  # a new family object has no verdict in this process, but finds the one on disk
            family, random_state = install_family(), torch.get_rng_state()
            call.run()
            assert torch.equal(torch.get_rng_state(), random_state)
    assert compare.call_count == 1
    assert family.plan_forward.call_count == 2  # for the verdict's key, and for the call


@pytest.mark.parametrize(
    "fault,message",
    [
        ({"change_forward": change_softmax_scale}, "out differs"),
        ({"change_backward": change_softmax_scale}, "grad_q differs"),
        ({"change_forward": raise_compile_error}, "a compiler pass failed"),
    ],
    ids=["forward", "backward", "compiler"],
)
def test_faulty_family_falls_back_with_one_warning(backend, install_family, fault, message):
    install_family(**fault)
    with pytest.warns(UserWarning, match=f"failed their self-check.*{message}") as caught:
        for q_len in 5, 19:
            Case(q_len).make_call(backend).check_gradients()
    assert sum("self-check" in str(warning.message) for warning in caught) == 1


def test_option_that_does_not_compile_falls_back(backend, install_family):
    install_family(raise_compile_error)
    with mock.patch.object(self_check, "_get_stored_failure", return_value=""), pytest.warns(match="compiler pass"):
        Case(page_size=16).make_call(backend).check_outputs()

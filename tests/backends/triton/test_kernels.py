"""Code paths of the kernels that the conformance suite does not reach with the interpreter's tile table."""

from functools import partial
from unittest import mock

import pytest
import torch
from backends.triton.calls import override_target
from conformance.cases import BF16, F16, FP8, INT4, INT8, Case

import cann_bench
from cann_bench import accuracy, reference
from cann_bench.backends.triton import partition
from cann_bench.backends.triton.targets import INTERPRETER
from cann_bench.runtime import plan_cache

pytestmark = pytest.mark.backend("triton")


@pytest.mark.slow
@pytest.mark.parametrize("target_name", ["sm_80", "sm_90", "910B"])
@pytest.mark.parametrize("head_dim,rope_dim,v_is_k", [(128, 0, False), (448, 64, False), (512, 64, True)])
def test_real_tables_under_the_interpreter(backend, target_name, head_dim, rope_dim, v_is_k):
    """These tiles enable other paths, such as `split_warpgroups_n`. The last L2 swizzle group is also partial."""
    if backend.device.type != "cpu":
        pytest.skip("a device runs its own table")
    q, k, v = (torch.randn(1, n, heads, head_dim).half().requires_grad_() for n, heads in ((21, 12), (70, 3), (70, 3)))
    v = k if v_is_k else v
    options = {"causal": True}
    if rope_dim:
        options |= {"q_rope": torch.randn(1, 21, 12, rope_dim).half(), "k_rope": torch.randn(1, 70, 3, rope_dim).half()}
    with (
        override_target(INTERPRETER._replace(name=target_name)),
        mock.patch.object(partition, "_L2_BUDGET_BYTES", 2 * 70 * (2 * head_dim + rope_dim) * 2),
    ):
        out = cann_bench.attention(q, k, v, precise=True, **options)
        grad_out = torch.randn_like(out)
        gradients = torch.autograd.grad(out, (q, k, v), grad_out)
    expected, _ = reference.attention(q, k, v, **options)
    assert accuracy.measure_accuracy(out, expected).passed
    for gradient, expected_gradient in zip(
        gradients, torch.autograd.grad(expected, (q, k, v), grad_out.double()), strict=True
    ):
        assert accuracy.compute_gradient_error(gradient, expected_gradient.double()) <= accuracy.get_gradient_tolerance(
            torch.float16
        )


def test_broadcast_bias_and_nan_padding_with_split_warpgroups(backend):
    if backend.device.type != "cpu":
        pytest.skip("a device runs its own table")
    q, k, v = (torch.randn(2, n, heads, 256).half() for n, heads in ((20, 2), (40, 1), (40, 1)))
    bias, grad_out = torch.randn(20, 40), torch.randn_like(q)
    bias[:, 30:] = bias[3] = -torch.inf
    options = {"causal": True, "q_offset": torch.tensor([20, 5], dtype=torch.int32)}

    def compute_results(attend):
        leaves = [x.clone().requires_grad_() for x in (q, k, v, bias)]
        out, _ = attend(*leaves[:3], mask=leaves[3], **options)
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out.dtype))

    expected_results = compute_results(reference.attention)
    q[:, 3], k[:, 30:], v[:, 30:] = torch.nan, torch.inf, torch.nan
    with override_target(INTERPRETER._replace(name="sm_90")):
        actual = compute_results(partial(cann_bench.attention, return_lse=True))
    for result, expected in zip(actual, expected_results, strict=True):
        assert accuracy.compute_gradient_error(result, expected.double()) <= accuracy.get_gradient_tolerance(
            torch.float16
        )


def test_stored_scales_with_split_warpgroups(backend):
    if backend.device.type != "cpu":
        pytest.skip("a device runs its own table")
    case = Case(
        1,
        40,
        page_size=16,
        num_heads=20,
        num_kv_heads=1,
        head_dim=512,
        rope_dim=64,
        is_latent=True,
        cache_dtypes=(FP8, FP8),
        num_scale_groups=4,
    )
    with override_target(INTERPRETER._replace(name="sm_90")):
        case.make_call(backend).check_outputs()


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_stored_scales_beyond_the_range_of_float16(backend, factor):
    call = Case(2, 70, page_size=0, dtype=F16, head_dim=64, cache_dtypes=(INT8, INT4), num_scale_groups=2).make_call(
        backend
    )
    call = call.replace(precise=True, out_dtype=torch.float32)
    expected, _ = call.check_outputs()
    actual, _ = call.replace(v_scale=call["v_scale"] * factor).run()
    torch.testing.assert_close(actual / factor, expected, rtol=0, atol=1e-6)


def test_scale_of_dominant_key_is_not_rounded(backend):
    """In bfloat16 this scale would be off by half a ULP, and so would every element of the result."""
    call = Case(
        1, 1, page_size=0, dtype=BF16, num_heads=16, num_kv_heads=1, head_dim=256, cache_dtypes=(INT8, INT8)
    ).make_call(backend)
    call.replace(v_scale=torch.full_like(call["v_scale"], 1 + 2**-8), precise=False).check_outputs()


def test_v_ends_within_first_scale_group_of_k(backend):
    """K's later chunks then start where those of V end, and straddle scale groups."""
    call = Case(
        1, 40, page_size=0, head_dim=128, is_latent=True, cache_dtypes=(INT8, INT8), num_scale_groups=2
    ).make_call(backend)
    call.replace(v_cache=call["k_cache"][..., :24]).check_outputs()


def test_results_and_gradients_that_are_transposed_in_memory(backend):
    leaves = [torch.randn(2, n, 2, 24, device=backend.device).half().requires_grad_() for n in (5, 70, 70)]
    grad_out = torch.randn_like(leaves[0])
    expected = cann_bench.attention(*leaves)
    actual = cann_bench.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves)).transpose(1, 2)
    assert actual.is_contiguous() and torch.equal(actual, expected)
    assert all(map(torch.equal, *(torch.autograd.grad(out, leaves, grad_out) for out in (actual, expected))))


def test_more_splits_than_one_combine_iteration(backend):
    q, k, v = (torch.randn(1, n, 1, 24, device=backend.device) for n in (2, 1500, 1500))
    with (
        mock.patch.object(partition, "_choose_num_splits", return_value=37),
        mock.patch.dict(plan_cache.cached_plans, clear=True),
    ):
        out = cann_bench.attention(q, k, v)
    assert accuracy.measure_accuracy(out, reference.attention(q, k, v)[0]).passed


def test_more_sequences_than_one_cu_seqlens_search_iteration(backend):
    lengths = torch.zeros(300, dtype=torch.int32, device=backend.device)
    lengths[[0, 255, 256, 299]] = 3
    cu_seqlens = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
    q, k, v = (torch.randn(12, 1, 16, device=backend.device) for _ in range(3))
    out = cann_bench.varlen_attention(q, k, v, cu_seqlens, cu_seqlens)
    assert accuracy.measure_accuracy(out, reference.varlen_attention(q, k, v, cu_seqlens, cu_seqlens)[0]).passed

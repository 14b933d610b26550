"""Tests `merge_states` on a back end's partial results."""

from itertools import pairwise

import pytest
import torch
from conformance.cases import (
    F32,
    INF,
    NAN,
    Case,
    assert_accurate,
    assert_gradients,
    assert_same_bits,
    compute_gradients,
    make_cu_seqlens,
    parametrize_dtype,
)

import cann_bench

CASE = Case(37, 40, ["causal", "alibi", "sinks", "precise"])


def attend_and_merge_splits(call, split_offsets=(0, 0, 11, 30, 40)):
    """Merge KV splits. The first has no keys but has the sinks, and the last is fully masked for most rows."""
    partials = [
        call.replace(
            k=call["k"][:, start:end],
            v=call["v"][:, start:end],
            q_offset=call.get("q_offset", 3) - start,
            sinks=call.get("sinks") if end == 0 else None,
            out_dtype=F32,
        ).run()
        for start, end in pairwise(split_offsets)
    ]
    return cann_bench.merge_states(*zip(*partials, strict=True))


@parametrize_dtype
def test_merged_splits_match_the_reference_with_one_rounding(backend, dtype):
    call = CASE._replace(dtype=dtype).make_call(backend)
    (out, lse), (expected_out, expected_lse) = attend_and_merge_splits(call), call.run_reference()
    assert_accurate(out.to(dtype), expected_out)
    torch.testing.assert_close(lse.cpu(), expected_lse.float())


@parametrize_dtype
def test_gradients_flow_through_a_merge(backend, dtype):
    for options in CASE.options, ["causal"]:  # without sinks, the first rows are fully masked in every split
        call = CASE._replace(dtype=dtype, options=options).make_call(backend, q_offset=-2)
        (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
        results = attend_and_merge_splits(call)
        grad_outputs = [torch.randn(result.shape) for result in results]
        expected = compute_gradients(reference_call.run_reference(), grad_outputs, reference_leaves)
        assert_gradients(compute_gradients(results, grad_outputs, leaves), expected, dtype)


def test_varlen_partials(backend):
    call = Case((3, 4), (10, 10), dtype=F32).make_call(backend)
    halves = [
        call.map_tensors(lambda keys, start=start: keys[start::2], ["k", "v"])
        .replace(cu_seqlens_k=make_cu_seqlens([5, 5]))
        .run()
        for start in range(2)
    ]
    merged = cann_bench.merge_states(*zip(*halves, strict=True))
    torch.testing.assert_close(
        merged, call.run_reference(), check_dtype=False, check_device=False, rtol=1e-5, atol=1e-5
    )


@parametrize_dtype
def test_partials_with_zero_weight_are_ignored(backend, dtype):
    out, lse = Case(3, 9, dtype=dtype).make_call(backend).run()
    nan_out, masked_lse = torch.full_like(out, NAN), torch.full_like(lse, -INF)
    assert_same_bits(cann_bench.merge_states([out], [lse]), (out, lse))
    assert_same_bits(cann_bench.merge_states([nan_out, out], [masked_lse, lse]), (out, lse))
    assert_same_bits(cann_bench.merge_states([-out, out], [lse, lse + 1e30]), (out, lse + 1e30))
    assert_same_bits(
        cann_bench.merge_states([nan_out, nan_out], [masked_lse, masked_lse]), (torch.zeros_like(out), masked_lse)
    )


@pytest.mark.parametrize("lse", [0.0, 1e7, torch.finfo(F32).min])
def test_equal_lses_get_equal_fractions_of_the_lse_gradient(lse):
    lses = torch.full((4, 1, 1, 1), lse, requires_grad=True)
    _, merged_lse = cann_bench.merge_states(torch.ones(4, 1, 1, 1, 8), lses)
    torch.testing.assert_close(torch.autograd.grad(merged_lse, lses)[0], torch.full_like(lses, 0.25))

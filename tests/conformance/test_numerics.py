"""Tests inputs that commonly break attention kernels: fully masked rows, NaN and extreme magnitudes."""

import pytest
import torch
from conformance.cases import (
    BF16,
    F16,
    F32,
    INF,
    NAN,
    PATH_CASES,
    Case,
    assert_accurate,
    assert_same_bits,
    parametrize_by_id,
    parametrize_dense_path,
    parametrize_dtype,
)

import cann_bench
from cann_bench import reference

parametrize_wide_range_dtype = parametrize_by_id("dtype", {"bf16": BF16, "f32": F32})


def fill_tensors(call, **values):
    return call.replace(**{name: torch.full_like(call[name], value) for name, value in values.items()})


def test_causal_aligns_to_the_bottom_right(backend):
    q, k = (torch.zeros(1, length, 1, 1, device=backend.device) for length in (2, 5))
    v = torch.arange(5.0, device=backend.device).view_as(k)
    for y in cann_bench.mha(q, k, v, is_causal=True), cann_bench.attention(q, k, v, causal=True):
        assert y.flatten().tolist() == pytest.approx([1.5, 2.0])


@parametrize_dense_path
@parametrize_by_id(
    "make_mask", {"bool": lambda is_unmasked: is_unmasked, "additive": lambda is_unmasked: is_unmasked.float().log()}
)
def test_fully_masked_row_is_zero_and_other_rows_are_unchanged(backend, case, make_mask):
    is_unmasked = torch.ones(case.q_len, case.kv_len, dtype=torch.bool)
    call = case.make_call(backend, mask=make_mask(is_unmasked))
    out, lse = call.run()
    out[:, 1], lse[..., 1], is_unmasked[1] = 0, -INF, False
    assert_same_bits(call.replace(mask=make_mask(is_unmasked)).run(), (out, lse))


@parametrize_by_id("case", {"dense": Case(3, 0), "varlen": Case((3, 20), (0, 0)), "paged": Case(3, 0, page_size=16)})
def test_no_keys(backend, case):
    out, lse = case.make_call(backend).run()
    assert not out.any() and (lse == -INF).all()
    case._replace(options=["sinks"]).make_call(backend).check_outputs()


@parametrize_by_id(
    "make_options",
    {
        "bool": lambda band: {"mask": band},
        "additive": lambda band: {"mask": band.half().log()},
        "window": lambda band: {"window_size": (9, 0)},
    },
)
def test_fully_masked_leading_blocks(backend, make_options):
    for q_len in 1, backend.select_value(640, 140):
        band = torch.ones(640, 640, dtype=torch.bool).tril().triu(-9)[-q_len:]
        out, _ = fill_tensors(
            Case(q_len, 640, batch_size=1, num_heads=1).make_call(backend, **make_options(band)), v=1
        ).run()
        assert (out == 1).all()


@pytest.mark.parametrize("fill_value", [NAN, INF, 65504.0])
@pytest.mark.parametrize("q_len", [1, 20])
def test_unused_cache_slots_do_not_affect_the_result(backend, q_len, fill_value):
    call = Case(q_len, (13,), page_size=16, rope_dim=8).make_call(backend)
    names = ["k_cache", "v_cache", "k_rope"]
    assert_same_bits(
        *(
            call.map_tensors(lambda x, fill=fill: x.masked_fill(x.isnan(), fill), names).run()
            for fill in (fill_value, 0)
        )
    )


@parametrize_by_id("case", PATH_CASES)
@parametrize_by_id("options", {"default": [], "softcap": ["softcap"], "sinks": ["sinks"], "scale_zero": ["scale_zero"]})
def test_nan_in_a_query_makes_its_row_nan(backend, case, options):
    call = case._replace(options=options).make_call(backend)
    call["q"].view(-1, 32)[3, 31] = NAN
    out, lse = call.check_outputs()
    assert out.isnan().sum() == 32 and lse.isnan().sum() == 1


@parametrize_dense_path
@pytest.mark.parametrize("option", ["causal", "window", "softcap", "mask_bool", "mask_additive", "dropout"])
def test_nan_in_a_key_propagates_only_to_rows_that_attend_to_it(backend, case, option):
    call = case._replace(options=[option], num_heads=4, num_kv_heads=2, rope_dim=8).make_call(backend)
    call["k"][0, -2, 0, 5] = call["k_rope"][1, 0, 1, 0] = NAN
    assert call.check_outputs()[0].isnan().any()


@parametrize_dtype
def test_rounding_preserves_nan_with_any_payload(backend, dtype):
    call = Case(2, 9, dtype=dtype).make_call(backend)
    bits = call["q"].view(torch.int32 if dtype == F32 else torch.int16)
    bits[0, 0, 0, 0], bits[1, 0, 0, 0] = -1, torch.iinfo(bits.dtype).max
    call.check_outputs()


@parametrize_by_id(
    "case", {"dense": Case(20, 30), "varlen": Case((20, 20), (30, 30)), "varlen_decode": Case((1, 1), (30, 30))}
)
@pytest.mark.parametrize("nan_sequence", [0, 1])
def test_nan_does_not_propagate_to_other_sequences(backend, case, nan_sequence):
    call = case._replace(head_dim=24).make_call(backend)
    expected = call.run()[0].chunk(2)[1 - nan_sequence]
    for name in "qkv":
        call[name].chunk(2)[nan_sequence].fill_(NAN)
    assert_same_bits(call.run()[0].chunk(2)[1 - nan_sequence], expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (20, 70)], ids=str)
@parametrize_by_id(
    "dtype,q,k,v,scale",
    {
        "133120": (BF16, 133120, 133120, 133120, None),
        "negative": (BF16, 2.0**50, -(2.0**50), 3, None),
        "largest_f16": (F16, 65504, 65504, 65504, None),
        "scaled_query_overflows_f16": (F16, 2.0**15, 2.0**-10, 3, 8.0),
        "overflows_in_base_2": (BF16, 2.0**61, 1.75 * 2.0**61, 3, 1.0),
        "underflows_in_base_2": (F32, 2.0**61, -1.75 * 2.0**61, 3, 1.0),
        "large_values": (BF16, 1, 1, 2.0**119, None),
        "subnormal_f16_values": (F16, 1, 1, 2.0**-24, None),
    },
)
def test_equal_scores_of_any_magnitude_return_the_value(backend, shape, dtype, q, k, v, scale):
    call = fill_tensors(Case(*shape, dtype=dtype, batch_size=1).make_call(backend, softmax_scale=scale), q=q, k=k, v=v)
    for precise in False, True:
        out, _ = call.replace(precise=precise).check_outputs()
        torch.testing.assert_close(out, torch.full_like(out, v), rtol=1e-6, atol=0)


@parametrize_dense_path
@parametrize_wide_range_dtype
def test_one_dominant_key_at_any_position(backend, case, dtype):
    call = case._replace(dtype=dtype).make_call(backend)
    call.replace(q=call["q"] * 2.0**40).check_outputs()


@parametrize_dense_path
@parametrize_by_id("slope", {"increasing": 0.25, "decreasing": -0.25})
def test_row_max_changes_in_every_block(backend, case, slope):
    case.make_call(
        backend, mask=slope * (torch.arange(case.kv_len) - (case.kv_len if slope > 0 else 0))
    ).check_outputs()


@parametrize_dense_path
@parametrize_dtype
def test_additive_mask_of_finfo_min(backend, case, dtype):
    """The leading blocks contain only `finfo(dtype).min`."""
    mask = torch.zeros(case.kv_len, dtype=dtype).masked_fill(torch.arange(case.kv_len) < 140, torch.finfo(dtype).min)
    case._replace(dtype=dtype).make_call(backend, mask=mask).check_outputs()


@parametrize_dense_path
def test_masked_keys_are_excluded_at_the_minimum_score(backend, case):
    """A kernel that masks with a large finite value instead of -inf fails this test."""
    case._replace(options=["causal"]).make_call(backend, mask=torch.tensor([torch.finfo(F32).min])).check_outputs()


@parametrize_dense_path
def test_sinks_much_larger_than_the_scores(backend, case):
    case.make_call(backend, sinks=torch.tensor([1e4, 3e38])).check_outputs()


@parametrize_dense_path
def test_infinite_sink_gives_zero_output(backend, case):
    call = case.make_call(backend, sinks=torch.tensor([INF, 1.0]))
    out, lse = call.check_outputs()
    assert not out[:, :, 0].any() and (lse[:, 0] == INF).all()
    assert not call.check_gradients(through_lse=True)["q"][:, :, 0].any()
    merged = cann_bench.merge_states(*zip((out, lse), call.replace(sinks=None).run(), strict=True))
    assert not merged[0][:, :, 0].any() and (merged[1][:, 0] == INF).all()


@parametrize_dense_path
def test_softcap_saturates(backend, case):
    call = case._replace(dtype=BF16, options=["softcap"]).make_call(backend)
    call.replace(q=call["q"] * 2.0**40).check_outputs()


@parametrize_dense_path
def test_probabilities_that_underflow_float16_contribute(backend, case):
    """One key has nearly all the probability and the value 0, so the output comes only from the other keys."""
    call = case.make_call(backend, precise=True, mask=13.0 * (torch.arange(case.kv_len) == 0))
    call["v"] *= 1000
    call["v"][:, 0] = 0
    call.check_outputs()


def test_small_bfloat16_calls_are_accurate_for_every_seed(backend):
    """Rounding the operands to 16-bit integers exceeds the MERE threshold for seed 932, and for 1 seed in 140."""
    for seed in 932, *range(backend.select_value(1000, 3)):
        torch.manual_seed(seed)
        q, k, v = (torch.randn(1, length, 1, 32).to(BF16) for length in (64, 128, 128))
        out = cann_bench.mha(*(x.to(backend.device) for x in (q, k, v)))
        assert_accurate(out, reference.attention(q, k, v)[0])


def test_cancelling_columns_are_accurate_next_to_constant_columns(backend):
    """The constant columns dominate each row's norm, which conceals the cancellation in the zero-mean columns."""
    call = Case(128, 512, ["precise"], BF16, batch_size=1, num_heads=1, head_dim=64).make_call(backend)
    v = call["v"].float()
    v -= v.mean(1, keepdim=True)
    v[..., :16] = 1
    out, _ = (call := call.replace(q=call["q"] / 64, v=v.to(BF16))).check_outputs()
    assert_accurate(out[..., 16:], call.run_reference()[0][..., 16:])


@parametrize_by_id("precise", {"default": False, "precise": True})
def test_scaling_the_last_query_changes_no_bit_of_earlier_rows(backend, precise):
    call = Case(64, 512, ["causal"], BF16, batch_size=1, num_heads=1, head_dim=64).make_call(backend, precise=precise)
    expected_out, expected_lse = call.run()
    call["q"][:, -1] *= 8
    out, lse = call.run()
    assert_same_bits((out[:, :-1], lse[..., :-1]), (expected_out[:, :-1], expected_lse[..., :-1]))


@parametrize_by_id("page_size", {"dense": None, "paged": 64})
def test_long_decode(backend, page_size):
    """There are many more KV splits than threads, and the row sum exceeds the range of float16."""
    length = 5000 if backend.name == "triton" and backend.device.type == "cpu" else 70_000
    call = Case(1, length, batch_size=1, head_dim=16, page_size=page_size).make_call(backend)
    call.check_outputs()
    fill_tensors(call, q=0).check_outputs()


def test_batch_and_heads_over_the_grid_dimension_limit(backend):
    if backend.name == "triton" and backend.device.type == "cpu":
        pytest.skip("the interpreter has no such limit, and would take minutes")
    q, k, v = torch.randn(3, 66_000, 1, 1, 16, dtype=F16, device=backend.device)
    assert_same_bits(cann_bench.mha(q, k, v), v)
    assert_same_bits(cann_bench.mha(*(x.transpose(0, 2) for x in (q, k, v))), v.transpose(0, 2))

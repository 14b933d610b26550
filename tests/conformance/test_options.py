"""Tests every attention option, individually and in combination."""

import pytest
import torch
from conformance.cases import (
    DTYPES,
    F32,
    INF,
    NAN,
    OPTIONS,
    PATH_CASES,
    Case,
    add_guard_band,
    add_required_options,
    assert_same_bits,
    parametrize_by_id,
    parametrize_dense_path,
    parametrize_dtype,
)

import cann_bench


@parametrize_dense_path
@pytest.mark.parametrize("option", OPTIONS)
def test_option(backend, case, option):
    dtypes = list(DTYPES.values())
    for dtype in backend.select_value(dtypes, [dtypes[(list(OPTIONS).index(option) + case.q_len) % 3]]):
        case._replace(options=add_required_options(option), dtype=dtype).make_call(backend).check_outputs()


@parametrize_dense_path
@parametrize_by_id(
    "shape",
    {
        "grouped": {"num_heads": 6, "num_kv_heads": 2},
        "group_of_71": {"num_heads": 71, "batch_size": 1, "kv_len": 40},
        "small_head_dim_v": {"head_dim": 96, "head_dim_v": 24},
        "large_head_dim_v": {"head_dim": 16, "head_dim_v": 130},
        "zero_head_dim_v": {"head_dim_v": 0},
        "rope": {"rope_dim": 24},
        "rope_only": {"head_dim": 0, "head_dim_v": 8, "rope_dim": 24},
        "latent": {"head_dim": 80, "head_dim_v": 64, "is_latent": True},
    },
)
def test_shape(backend, case, shape):
    case._replace(options=["causal"], **shape).make_call(backend).check_outputs()


@parametrize_by_id(
    "options", {"causal": ["causal"], "window": ["window"], "sinks": ["causal", "sinks"], "alibi": ["alibi"]}
)
def test_more_queries_than_keys(backend, options):
    Case(90, 11, options).make_call(backend).check_outputs()


@parametrize_dtype
@parametrize_by_id("case", {"decode": Case(1, 300), "prefill": Case(), "varlen": Case((3, 20), (9, 40))})
def test_out_is_fully_written_within_its_bounds(backend, case, dtype):
    call = case._replace(dtype=dtype, head_dim=24).make_call(backend)
    for out_dtype in dict.fromkeys([dtype, F32]):
        out, is_guard_intact = add_guard_band(torch.full_like(call["q"], NAN, dtype=out_dtype))
        assert call.replace(out=out).check_outputs()[0] is out
        assert is_guard_intact()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_alias_an_input(backend, name):
    call = Case(70, 70, batch_size=1, num_kv_heads=2).make_call(backend)
    expected = call.run()
    assert_same_bits(call.replace(out=call[name]).run(), expected)


@parametrize_dense_path
def test_result_is_the_same_without_the_lse(backend, case):
    call = case.make_call(backend)
    assert_same_bits(call.run(return_lse=False), call.run()[0])


@parametrize_by_id(
    "options",
    {
        "maximum_window": {"window_size": (2**31 - 1, 2**63 - 1)},
        "window_of_the_length": {"window_size": (82, 18)},
        "causal_overrides_right": {"window_size": (4, 9), "causal": True},
        "large_positive_offset": {"q_offset": 2**40, "causal": True},
        "large_negative_offset": {"q_offset": -(2**40), "causal": True},
        "window_over_int32": {"q_offset": 2**32, "window_size": (2**32 - 30, 0)},
        "offsets_over_int32": {"q_offset": torch.tensor([2**32 + 1, -(2**32)]), "causal": True},
        "int32_offsets": {"q_offset": torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32), "causal": True},
        "negative_softcap": {"softcap": -1.0},
        "negative_slopes": {"alibi_slopes": torch.tensor([-0.1, 0.0])},
        "extreme_sinks": {"sinks": torch.tensor([-INF, -1e30])},
        "scalar_mask": {"mask": torch.tensor(False)},
        "scalar_bias": {"mask": torch.tensor(2.5)},
    },
)
def test_extreme_values(backend, options):
    Case().make_call(backend, **options).check_outputs()


@parametrize_by_id("case", PATH_CASES)
def test_all_options_together(backend, case):
    options = [
        "offset_per_batch",
        "scale",
        "softcap",
        "alibi_per_batch",
        "causal",
        "window_left",
        "sinks",
        "dropout",
        "precise",
    ]
    options += [] if isinstance(case.q_len, tuple) else ["mask_additive"]
    case._replace(options=options, num_heads=4, num_kv_heads=2, rope_dim=8, head_dim_v=24).make_call(
        backend
    ).check_outputs()


@pytest.mark.backend("cpu")
def test_out_may_alias_an_input_through_numpy(backend):
    q, k, v = torch.randn(3, 1, 1500, 1, 32)
    expected = cann_bench.attention(q, k, v)
    assert_same_bits(cann_bench.attention(q, k, v, out=torch.from_numpy(v.numpy())), expected)

"""Tests lengths, page ids and indices that are out of range.

The CPU back end raises. Triton cannot raise without a host sync, so it stays in bounds and writes NaN to their rows.
"""

import pytest
import torch
from conformance.append_calls import AppendCall
from conformance.cases import INF, NAN, Case, add_guard_band, assert_same_bits, parametrize_by_id

INT32_WRAP = 2**32  # truncates to 0 in int32
PAGED = Case(2, (300, 40), page_size=16, index_dtype=torch.int64)  # 24 pages, and a block table for 320 tokens
PREFILL = PAGED._replace(q_len=20)
TOP_K = PAGED._replace(top_k=9)
VARLEN = Case((3, 20, 2), (9, 30, 5), index_dtype=torch.int64)
PAGED_VARLEN = VARLEN._replace(page_size=16)


def replace_element(call, name, index, value):
    tensor = call[name].clone()
    tensor[index] = value
    return call.replace(**{name: tensor})


def run_with_guard_band(call):
    out, is_guard_intact = add_guard_band(torch.zeros_like(call["q"]))
    _, lse = call.replace(out=out).run()
    assert is_guard_intact()
    return out, lse


def assert_raises_or_nan(valid_call, invalid_call, name, rows):
    """Assert that `invalid_call` raises or makes `rows` NaN. `valid_call` runs first, so that the plan is cached."""
    expected, _ = run_with_guard_band(valid_call)
    if valid_call.backend.name == "cpu":
        with pytest.raises(ValueError, match=name):
            run_with_guard_band(invalid_call)
        return
    out, lse = run_with_guard_band(invalid_call)
    if rows is None:
        assert out.isnan().any()
    else:
        expected[rows] = NAN
        assert_same_bits(out, expected)
        assert lse.mT[rows].isnan().all()


@parametrize_by_id(
    "case,name,index,value,rows",
    {
        "negative_length": (PAGED, "cache_seqlens", 1, -1, 1),
        "length_beyond_the_table": (PAGED, "cache_seqlens", 0, 321, 0),
        "length_beyond_the_cache": (PAGED._replace(page_size=0), "cache_seqlens", 1, 304, 1),
        "length_over_int32": (PREFILL, "cache_seqlens", 1, INT32_WRAP + 5, 1),
        "negative_page": (PAGED, "block_table", (0, 18), -1, 0),
        "page_beyond_the_cache": (PAGED, "block_table", (1, 0), 24, 1),
        "page_in_prefill": (PREFILL, "block_table", (0, 7), 2**31 - 1, 0),
        "page_over_int32": (PAGED, "block_table", (0, 3), INT32_WRAP + 1, 0),
        "index_below_minus_one": (TOP_K, "indices", (0, 1, 4), -2, (0, 1)),
        "index_at_the_length": (TOP_K, "indices", (1, 0, 8), 40, (1, 0)),
        "index_over_int32": (TOP_K, "indices", (1, 1, 0), INT32_WRAP, (1, 1)),
        "page_of_an_index": (TOP_K._replace(top_k=200), "block_table", (1, 0), 24, 1),
    },
)
def test_invalid_cache_arguments(backend, case, name, index, value, rows):
    call = case.make_call(backend)
    assert_raises_or_nan(call, replace_element(call, name, index, value), name, rows)


def test_mask_shorter_than_the_longest_sequence(backend):
    call = PAGED.make_call(backend, mask=torch.ones(299, dtype=torch.bool))
    assert_raises_or_nan(replace_element(call, "cache_seqlens", 0, 299), call, "mask", 0)


INVALID_CU_SEQLENS = {
    "negative_start": (0, -1),
    "nonzero_start": (0, 1),
    "decreasing": (2, 1),
    "middle_over_int32": (1, INT32_WRAP + 3),
    "decreasing_end": (3, -12),
    "end_over_token_count": (3, 1),
}


def corrupt_cu_seqlens(call, name, index, value):
    return replace_element(call, name, index, value + (call[name][-1] if index == 3 else 0))


@parametrize_by_id("index,value", INVALID_CU_SEQLENS)
@parametrize_by_id(
    "case,name", {"q": (VARLEN, "cu_seqlens_q"), "k": (VARLEN, "cu_seqlens_k"), "paged": (PAGED_VARLEN, "cu_seqlens_q")}
)
def test_invalid_cu_seqlens(backend, case, name, index, value):
    call = case.make_call(backend)
    assert_raises_or_nan(call, corrupt_cu_seqlens(call, name, index, value), name, None)


parametrize_invalid_scale = pytest.mark.parametrize("value", [0.0, -1.0, INF, NAN])


@parametrize_invalid_scale
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_invalid_scales(backend, name, value):
    scales = {"k_scale": torch.tensor([0.2, 0.4]), "v_scale": torch.tensor([0.2, 0.4])}
    call = PAGED._replace(is_fp8=True, num_kv_heads=2).make_call(backend, **scales)
    assert_raises_or_nan(call, replace_element(call, name, 1, value), name, (slice(None), slice(None), 1))


def assert_raises_or_in_bounds(append_call, name):
    """Assert that `append_call` raises or stays in bounds, and return the caches before and after it.

    Only the last sequence is invalid, so validation after the first write fails the test.
    """
    (k_cache, is_k_guard_intact), (v_cache, is_v_guard_intact) = (
        add_guard_band(append_call["k_cache"]),
        add_guard_band(append_call["v_cache"]),
    )
    append_call = append_call.replace(k_cache=k_cache, v_cache=v_cache)
    before = append_call.read_caches()
    if append_call.backend.name == "cpu":
        with pytest.raises(ValueError, match=name):
            append_call.run()
        assert_same_bits(append_call.read_caches(), before)
    else:
        append_call.run()
    assert is_k_guard_intact() and is_v_guard_intact()
    return before, append_call.read_caches()


@parametrize_by_id(
    "page_size,name,index,value",
    {
        "negative_start": (0, "start_positions", 2, -1),
        "beyond_the_cache": (0, "start_positions", 2, 38),
        "beyond_the_table": (16, "start_positions", 2, 64),
        "start_over_int32": (16, "start_positions", 2, INT32_WRAP),
        "start_that_overflows": (16, "start_positions", 2, 2**63 - 1),
        "negative_page": (16, "block_table", (2, 2), -1),
        "page_beyond_the_cache": (16, "block_table", (2, 2), 7),
        "page_over_int32": (16, "block_table", (2, 2), INT32_WRAP),
    },
)
def test_append_kv_invalid_positions_and_pages(backend, page_size, name, index, value):
    append_call = AppendCall.build(backend, 1, page_size=page_size, index_dtype=torch.int64)
    expected = append_call.run_reference()
    before, after = assert_raises_or_in_bounds(replace_element(append_call, name, index, value), name)
    for cache in after:
        assert ((after[cache] == before[cache]) | (after[cache] == expected[cache])).all()


@parametrize_invalid_scale
def test_append_kv_invalid_scales(backend, value):
    append_call = AppendCall.build(backend, 3, fp8_names=("k", "v")).replace(k_scale=torch.tensor([0.5, value]))
    before = append_call.read_caches()
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=r"k_scale\[1\] must be a finite number"):
            append_call.run()
    else:
        append_call.run()
    for name, cache in append_call.read_caches().items():
        assert_same_bits(cache[:, :, 1], before[name][:, :, 1])


@parametrize_by_id("index,value", INVALID_CU_SEQLENS)
def test_append_kv_invalid_cu_seqlens(backend, index, value):
    append_call = AppendCall.build(backend, (3, 20, 2), page_size=0, index_dtype=torch.int64)
    assert_raises_or_in_bounds(corrupt_cu_seqlens(append_call, "cu_seqlens", index, value), "cu_seqlens")

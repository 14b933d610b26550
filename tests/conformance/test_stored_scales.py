"""Tests 8-bit and 4-bit caches with a scale for each token, head and scale group. Unused slots have NaN scales."""

import pytest
import torch
from conformance.cases import (
    BF16,
    DTYPES,
    F16,
    F32,
    FP8,
    INF,
    INT4,
    INT8,
    NAN,
    OPTIONS,
    Call,
    Case,
    add_guard_band,
    add_required_options,
    assert_same_bits,
    get_slot_indices,
    make_block_table,
    parametrize_by_id,
    parametrize_dtype,
    quantize_rows,
)

import cann_bench

parametrize_cache_dtype = parametrize_by_id("cache_dtype", {"fp8": FP8, "int8": INT8, "int4": INT4})
MIXED = Case((1, 3, 37), (270, 70, 140), page_size=16, num_heads=4, num_kv_heads=2, head_dim=64)
"""This batch uses both the decode path and the prefill path."""


@parametrize_cache_dtype
@parametrize_by_id(
    "head_dim_and_groups",
    {"one_group": (64, 1), "four_groups": (128, 4), "groups_of_8": (48, 6), "groups_of_10": (60, 6), "odd": (74, 1)},
)
def test_head_dims_and_scale_groups(backend, cache_dtype, head_dim_and_groups):
    MIXED._replace(
        cache_dtypes=(cache_dtype, cache_dtype),
        head_dim=head_dim_and_groups[0],
        num_scale_groups=head_dim_and_groups[1],
    ).make_call(backend).check_outputs()


@parametrize_dtype
def test_dtypes_of_queries_and_scales(backend, dtype):
    case = MIXED._replace(
        cache_dtypes=(INT8, INT4), dtype=dtype, num_scale_groups=2, scale_dtype=BF16 if dtype == F16 else F16
    )
    case.make_call(backend).check_outputs()


@parametrize_by_id("cache_dtypes", {"keys": (INT8, None), "values": (None, INT4), "different": (FP8, INT8)})
def test_keys_and_values_may_differ(backend, cache_dtypes):
    Case(2, (9, 300), page_size=0, cache_dtypes=cache_dtypes, head_dim_v=48, rope_dim=8, num_scale_groups=2).make_call(
        backend
    ).check_outputs()


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("row_count", [1, 2, 3, 4, 5, 6, 7, 15])
@pytest.mark.parametrize("group_count", [1, 4])
def test_each_decode_row_count(backend, row_count, group_count):
    Case(
        1,
        150,
        page_size=7,
        num_heads=3 * row_count,
        num_kv_heads=3,
        head_dim=128,
        cache_dtypes=(INT4, INT8),
        num_scale_groups=group_count,
    ).make_call(backend).check_outputs()


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("q_len", [2, 40])
def test_each_option(backend, option, q_len):
    Case(
        q_len,
        (200, 90),
        add_required_options(option),
        page_size=16,
        head_dim=64,
        cache_dtypes=(INT8, INT4),
        num_scale_groups=2,
    ).make_call(backend).check_outputs()


@parametrize_by_id("case", {"dense": Case(2, (200, 90)), "top_k": Case(2, (200, 90), top_k=70)})
def test_many_options(backend, case):
    options = ["softcap", "alibi", "mask_bool", "window_left", "causal", "sinks", "dropout"]
    case._replace(options=options, page_size=16, head_dim=64, cache_dtypes=(INT8, INT4), num_scale_groups=2).make_call(
        backend
    ).check_outputs()


@parametrize_cache_dtype
@pytest.mark.parametrize("group_count", [1, 3])
def test_latent_cache_values_use_k_scale(backend, cache_dtype, group_count):
    case = MIXED._replace(
        cache_dtypes=(cache_dtype, cache_dtype),
        head_dim=96,
        head_dim_v=64 if group_count == 1 else 96,
        num_scale_groups=group_count,
    )
    call = case._replace(is_latent=True).make_call(backend)
    call["v_cache"] = call["k_cache"][..., : call["k_cache"].shape[-1] * 2 // 3]
    call.check_outputs()


@pytest.mark.parametrize("head_count", [4, 20])
def test_deepseek_656_byte_cache_layout_is_used_in_place(backend, head_count):
    pool = torch.full((6, 16, 1, 656), 255, dtype=torch.uint8, device=backend.device)
    latent, scales, rope = (
        field.view(dtype) for field, dtype in zip(pool.split([512, 16, 128], -1), (FP8, F32, BF16), strict=True)
    )
    tokens, q = (torch.randn(2, *shape, 576).to(backend.device, BF16) for shape in ((30, 1), (1, head_count)))
    block_table = torch.tensor([[4, 1], [0, 3]], device=backend.device)
    cann_bench.append_kv(latent, rope, tokens[..., :512], tokens[..., 512:], 0, block_table, k_scale=scales)
    arguments = {"k_cache": latent, "v_cache": latent, "k_rope": rope, "k_scale": scales, "block_table": block_table}
    out, _ = Call(backend, arguments).replace(q=q[..., :512], q_rope=q[..., 512:], cache_seqlens=30).check_outputs()
    expected = cann_bench.attention(q, tokens, tokens[..., :512])
    assert (out - expected).float().norm() < 0.05 * expected.float().norm()


@parametrize_cache_dtype
@pytest.mark.parametrize("q_len", [1, 37])
@pytest.mark.parametrize("fill_value", [NAN, INF])
def test_scales_of_masked_keys_do_not_affect_the_result(backend, cache_dtype, q_len, fill_value):
    call = Case(q_len, 150, page_size=0, cache_dtypes=(cache_dtype, cache_dtype), num_scale_groups=2).make_call(
        backend, mask=torch.arange(150) % 7 != 3
    )
    expected, _ = call.check_outputs()
    for name in "k_scale", "v_scale":
        call[name][:, 3::7] = fill_value
    torch.testing.assert_close(call.run()[0], expected)


def test_scales_may_have_any_strides(backend):
    call = MIXED._replace(cache_dtypes=(INT8, INT8), num_scale_groups=2).make_call(backend)
    strided_call = call.map_tensors(
        lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0), ["k_scale", "v_scale"]
    )
    assert_same_bits(strided_call.run(), call.check_outputs())


def assert_appended(backend, rows, cache_dtype, group_count, scale_dtype, apply_layout=lambda x: x):
    """Append `rows` as the keys of two sequences and `-rows` as their values, and check the caches and scales."""
    starts, (_, length, heads, _) = (5, 16), rows.shape
    block_table, pages = make_block_table([start + length for start in starts], 16)
    initial_cache = quantize_rows(torch.ones(pages, 16, heads, rows.shape[-1]), cache_dtype, group_count, scale_dtype)
    caches = {name: [apply_layout(x.to(backend.device).clone()) for x in initial_cache] for name in "kv"}
    (k_cache, k_scale), (v_cache, v_scale) = caches.values()
    other_arguments = (x.to(backend.device) for x in (rows, -rows, torch.tensor(starts), block_table))
    cann_bench.append_kv(k_cache, v_cache, *other_arguments, k_scale=k_scale, v_scale=v_scale)
    for name, new_tokens in ("k", rows), ("v", -rows):
        for cache, before, tokens in zip(
            caches[name], initial_cache, quantize_rows(new_tokens, cache_dtype, group_count, scale_dtype), strict=True
        ):
            expected = before.double()
            for b, start in enumerate(starts):
                expected[get_slot_indices(block_table, 16, b, start + torch.arange(length))] = tokens[b].double()
            assert_same_bits(cache.cpu().double(), expected)


@parametrize_cache_dtype
@parametrize_dtype
@parametrize_by_id("head_dim_and_groups", {"one_group": (64, 1), "four_groups": (128, 4), "groups_of_10": (60, 6)})
def test_append_computes_the_scales(backend, cache_dtype, dtype, head_dim_and_groups):
    rows = torch.randn(2, 19, 2, head_dim_and_groups[0]) * 10 ** torch.randn(2, 19, 2, 1).clamp(-3, 3)
    assert_appended(backend, rows.to(dtype), cache_dtype, head_dim_and_groups[1], dtype)


@parametrize_cache_dtype
@parametrize_by_id("scale_dtype", {"f16": F16, "f32": F32})
def test_append_of_zeros_large_values_and_nan(backend, cache_dtype, scale_dtype):
    rows = torch.randn(2, 8, 1, 32)
    for token, factor in enumerate([0.0, 1e-30, 1e-9, 1e9, 1e37]):
        rows[:, token] *= factor
    rows[0, 5, 0, 3], rows[0, 6, 0, 20], rows[1, 5] = INF, NAN, rows[1, 5].abs()
    assert_appended(backend, rows, cache_dtype, 2, scale_dtype)


def assert_round_trip(backend, rows, cache_dtype, scale, tolerance):
    """Write each of `rows` as the only value of its own sequence, and check the attention over it."""
    v = rows[:, None, None].to(backend.device)
    k_cache, v_cache = (
        torch.zeros_like(v),
        v.new_zeros(*v.shape[:3], 8 if cache_dtype == INT4 else 16, dtype=cache_dtype),
    )
    call = Call(backend, {}).replace(k_cache=k_cache, v_cache=v_cache, v_scale=scale)
    cann_bench.append_kv(**call, k=torch.zeros_like(v), v=v, start_positions=0)
    call = call.replace(q=torch.zeros_like(v), cache_seqlens=1)
    for out, _ in call.run(), call.run_reference():
        error = (out.to(rows.dtype).cpu().double().view_as(rows) - rows.double()).abs()
        assert (error <= tolerance * torch.finfo(rows.dtype).max).all()


@parametrize_cache_dtype
@parametrize_dtype
@parametrize_by_id("scale_dtype", DTYPES)
def test_largest_values_dequantize_to_finite(backend, cache_dtype, dtype, scale_dtype):
    max_value = torch.finfo(dtype).max
    rows = torch.zeros(5, 16, dtype=torch.float64)
    rows[:, :2] = torch.tensor([[1, 0], [0, -1], [1, -1], [0.998, -0.998], [0.92, -1]], dtype=torch.float64) * max_value
    rows, scales = rows.to(dtype), torch.zeros(5, 1, 1, 1, dtype=scale_dtype)
    if scale_dtype == F16 and dtype != F16:  # the scale itself saturates
        assert_round_trip(backend, rows, cache_dtype, scales, 1.0)
        return
    assert_round_trip(backend, rows[:4], cache_dtype, scales[:4], 2**-7)
    # In 4 bits the positive element sets the scale, and the negative one is nearest to -8, which overflows.
    assert_round_trip(backend, rows[4:], cache_dtype, scales[4:], {FP8: 1 / 28, INT8: 2**-7, INT4: 1 / 8}[cache_dtype])


@parametrize_dtype
@pytest.mark.parametrize("divisor", [448, 445, 255])
def test_largest_values_dequantize_to_finite_with_a_fixed_scale(backend, dtype, divisor):
    max_value = torch.finfo(dtype).max
    rows = torch.tensor([[max_value, -max_value] * 8], dtype=dtype)
    tolerance = 0.0 if divisor == 448 and dtype != F32 else 33 / 448  # float8's spacing at 448 is 32
    assert_round_trip(backend, rows, FP8, max_value / divisor, tolerance)


@parametrize_cache_dtype
def test_append_to_strided_caches(backend, cache_dtype):
    def make_strided(x):
        return torch.stack([x.view(torch.int8) if x.dtype == FP8 else x] * 2, -1)[..., 0].view(x.dtype)

    assert_appended(backend, torch.randn(2, 3, 2, 40).half(), cache_dtype, 2, F16, make_strided)


@parametrize_by_id("dtype_and_tolerance", {"fp8": (FP8, 0.04), "int8": (INT8, 0.01), "int4": (INT4, 0.15)})
def test_attention_over_appended_tokens_is_within_quantization_error(backend, dtype_and_tolerance):
    (cache_dtype, tolerance), (q, k, v) = dtype_and_tolerance, torch.randn(3, 1, 40, 2, 64, device=backend.device)
    caches = torch.empty(2, 1, 50, 2, 32 if cache_dtype == INT4 else 64, dtype=cache_dtype, device=backend.device)
    (k_scale, is_guard_intact), v_scale = add_guard_band(k.new_zeros(1, 50, 2, 2)), k.new_empty(1, 50, 2, 1)
    cann_bench.append_kv(*caches, k, v, 0, k_scale=k_scale, v_scale=v_scale)
    out = cann_bench.paged_attention(q, *caches, 40, k_scale=k_scale, v_scale=v_scale, causal=True)
    expected = cann_bench.attention(q, k, v, causal=True)
    assert is_guard_intact() and (out - expected).norm() < tolerance * expected.norm()


@parametrize_by_id(
    ("make_overrides", "message"),
    {
        "no_scales": (lambda call: {"k_scale": 0.1}, "k_scale must be a tensor of stored scales"),
        "no_v_scales": (lambda call: {"v_scale": None}, "v_scale must be given"),
        "three_axes": (lambda call: {"k_scale": call["k_scale"][..., 0]}, "k_scale must have 4 dimensions"),
        "wrong_page_size": (lambda call: {"v_scale": call["v_scale"][:, 1:]}, "v_scale has page size 15"),
        "uneven_groups": (lambda call: {"k_scale": call["k_scale"].repeat(1, 1, 1, 3)}, "3 scale groups. must divide"),
        "half_bytes": (lambda call: {"v_scale": call["v_scale"].repeat(1, 1, 1, 32)}, "into whole bytes"),
        "integers": (lambda call: {"k_scale": call["k_scale"].int()}, "k_scale must have dtype"),
        "not_quantized": (lambda call: {"k_cache": call["k_cache"].half()}, "stored scales need a k_cache of dtype"),
        "not_packed": (lambda call: {"k_cache": call["k_cache"].byte()}, "has head size (32|64)"),
    },
)
@pytest.mark.backend("cpu")
def test_invalid_scales_raise_an_error_that_names_them(backend, make_overrides, message):
    call = Case(1, 20, page_size=16, cache_dtypes=(INT8, INT4)).make_call(backend)
    call = call.replace(**make_overrides(call))
    with pytest.raises((TypeError, ValueError), match=message):
        call.run()
    new_tokens = torch.ones(2, 1, 1, 32).half()
    with pytest.raises((TypeError, ValueError), match=message):
        scales = {name: call[name] for name in ("k_scale", "v_scale")}
        cann_bench.append_kv(call["k_cache"], call["v_cache"], new_tokens, new_tokens, 0, call["block_table"], **scales)


def test_append_raises_if_k_scale_aliases_v_scale():
    caches, scales = torch.zeros(2, 1, 4, 1, 32, dtype=INT8), torch.zeros(1, 4, 1, 1)
    with pytest.raises(ValueError, match="v_scale must be a tensor of its own"):
        cann_bench.append_kv(*caches, *torch.randn(2, 1, 4, 1, 32), 0, k_scale=scales, v_scale=scales)
    assert not caches.any() and not scales.any()

"""Tests attention over paged, contiguous, latent, float8 and top-k caches, whose unused slots contain NaN."""

import pytest
import torch
from conformance.cases import BF16, F32, FP8, NAN, Case, assert_same_bits, parametrize_by_id, parametrize_dtype

DECODE = Case(1, (300, 1, 0, 77), num_heads=4, num_kv_heads=2, page_size=16)
MIXED = Case((1, 37, 0, 2), (270, 70, 5, 2), ["causal"], page_size=16)
parametrize_decode_and_mixed = parametrize_by_id("case", {"decode": DECODE, "mixed": MIXED})


@parametrize_decode_and_mixed
@pytest.mark.parametrize("page_size", [0, 1, 3, 16, 48, 64, 256, 1000])
def test_page_sizes(backend, case, page_size):
    case._replace(page_size=page_size).make_call(backend).check_outputs()


@parametrize_decode_and_mixed
@parametrize_dtype
@parametrize_by_id(
    "cache_fields",
    {
        "latent": {"num_kv_heads": 1, "head_dim": 80, "head_dim_v": 64, "is_latent": True},
        "separate_rope": {"num_kv_heads": 1, "rope_dim": 16, "is_latent": True, "index_dtype": torch.int64},
        "fp8": {"is_fp8": True, "head_dim_v": 24},
        "fp8_latent_with_rope": {"is_fp8": True, "rope_dim": 16, "is_latent": True},
    },
)
def test_cache_formats(backend, case, cache_fields, dtype):
    case._replace(dtype=dtype, **cache_fields).make_call(backend).check_outputs()


@parametrize_by_id("fp8", {"bf16": False, "fp8": True})
def test_deepseek_decode(backend, fp8):
    heads, lengths = backend.select_value((128, (700, 65)), (16, (130, 65)))
    case = Case(
        2,
        lengths,
        ["causal"],
        BF16,
        num_heads=heads,
        head_dim=576,
        head_dim_v=512,
        is_latent=True,
        page_size=64,
        is_fp8=fp8,
    )
    case.make_call(backend, softmax_scale=192**-0.5).check_outputs()


@parametrize_by_id("columns", {"trailing": slice(16, None), "alternate": slice(None, None, 2)})
def test_view_of_other_columns_is_not_treated_as_a_latent_cache(backend, columns):
    call = DECODE.make_call(backend)
    call.replace(v_cache=call["k_cache"][..., columns]).check_outputs()


@parametrize_by_id("case", {"cache": DECODE, "dense": Case()})
def test_cached_plan_does_not_assume_that_v_aliases_k(backend, case):
    """The three calls share a plan cache key, because they have the same shapes and strides."""
    for latent in True, False, True:
        case._replace(is_latent=latent).make_call(backend).check_outputs()


def test_sequences_share_pages(backend):
    call = Case(2, (48, 48), page_size=16).make_call(backend)
    call["block_table"][1, :2] = call["block_table"][0, :2]
    call.check_outputs()


@pytest.mark.parametrize("page_id", [-(2**31), 0, 2**31 - 1])
def test_table_entries_beyond_a_sequence_are_ignored(backend, page_id):
    call = DECODE.make_call(backend)
    call["block_table"].masked_fill_(call["block_table"] < 0, page_id)
    call.check_outputs()


def test_full_caches(backend):
    call = Case(1, (32, 32), page_size=16).make_call(backend)
    call.replace(block_table=call["block_table"][:, :2]).check_outputs()
    call = Case(1, (32, 32), page_size=0).make_call(backend)
    call.replace(k_cache=call["k_cache"][:, :32], v_cache=call["v_cache"][:, :32]).check_outputs()


def test_zero_capacity_caches(backend):
    call = Case(1, (0, 0), page_size=16).make_call(backend)
    call.replace(
        k_cache=call["k_cache"][:0], v_cache=call["v_cache"][:0], block_table=call["block_table"][:, :0]
    ).check_outputs()


@pytest.mark.parametrize("mask_length", [1, 70, 75, 500])
def test_mask_is_at_least_as_long_as_the_longest_sequence(backend, mask_length):
    Case(3, (70, 20), page_size=16).make_call(backend, mask=torch.rand(2, 1, 3, mask_length) < 0.7).check_outputs()


@parametrize_decode_and_mixed
@parametrize_by_id(
    "scales",
    {
        "two_floats": {"k_scale": 0.2, "v_scale": 3.0},
        "per_head": {"k_scale": torch.tensor([0.2, 0.45])},
        "both_per_head": {"k_scale": torch.tensor([0.2, 0.45]), "v_scale": torch.tensor([2.0, 0.7]).to(BF16)},
        "float_and_per_head": {"k_scale": 0.2, "v_scale": torch.tensor([2.0, 0.7])},
    },
)
def test_fp8_scales(backend, case, scales):
    case._replace(is_fp8=True, num_kv_heads=2, rope_dim=16, is_latent=True).make_call(backend, **scales).check_outputs()


@parametrize_decode_and_mixed
def test_fp8_rope_cache_uses_k_scale(backend, case):
    call = case._replace(is_fp8=True, rope_dim=16).make_call(backend, v_scale=0.9)
    call.replace(k_rope=call["k_rope"].cpu().to(FP8)).check_outputs()


@parametrize_dtype
@pytest.mark.parametrize("q_len", [1, 20])
def test_every_fp8_code_as_a_value(backend, q_len, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).view(1, 1, 1, 256)
    call = Case(q_len, (1,), dtype=dtype, num_heads=1, page_size=0, is_fp8=True).make_call(backend, v_scale=1.0)
    out, _ = call.replace(k_cache=call["k_cache"][:, :1], v_cache=codes).run()
    assert_same_bits(out.cpu(), codes.to(dtype).expand_as(out))


@pytest.mark.parametrize("q_len", [1, 20])
def test_every_fp8_code_as_a_key(backend, q_len):
    """With one key, the LSE is the score. Each head selects one of 32 codes; each NaN code has its own sequence."""
    codes = torch.arange(256, dtype=torch.uint8).view(8, 1, 1, 32)
    codes = torch.cat([codes.masked_fill(codes % 128 == 127, 0), codes[3::4]]).view(FP8)
    one_hot_queries = torch.eye(32).half().expand(10, q_len, 32, 32)
    case = Case(q_len, (1,) * 10, page_size=0, is_fp8=True)
    call = case.make_call(backend, q=one_hot_queries, k_cache=codes, v_cache=codes, k_scale=1.0, softmax_scale=1.0)
    expected = codes.float().view(10, 32, 1).expand(10, 32, q_len).index_fill(0, torch.tensor([8, 9]), NAN)
    torch.testing.assert_close(call.run()[1].cpu(), expected, rtol=1e-6, atol=1e-7, equal_nan=True)


@parametrize_by_id(
    "case",
    {
        "decode": DECODE._replace(top_k=40),
        "k_600": Case(1, (900,), num_heads=20, page_size=16, top_k=600),
        "k_0": DECODE._replace(top_k=0),
        "k_1": DECODE._replace(top_k=1),
        "repeated_indices": Case(3, (4, 2), dtype=F32, page_size=0, top_k=70),
        "varlen_causal": Case((1, 6, 0, 2), (270, 7, 5, 2), ["causal"], page_size=3, top_k=33, index_dtype=torch.int64),
        "latent_fp8": Case(
            2, (200, 9), (), BF16, num_heads=16, rope_dim=16, is_latent=True, page_size=64, is_fp8=True, top_k=65
        ),
        "positional_options": Case(
            3, (90, 40), ["alibi", "window_left", "mask_additive", "dropout"], page_size=16, top_k=20
        ),
        "sinks": Case(3, (90, 0), ["sinks", "softcap", "mask_bool"], page_size=16, top_k=2),
    },
)
def test_top_k(backend, case):
    case.make_call(backend).check_outputs()


def test_top_k_reads_only_the_indexed_tokens(backend):
    call = Case(1, (100,), page_size=0, top_k=150).make_call(backend)
    call["indices"].masked_fill_(call["indices"] % 2 == 0, -1)
    call["indices"][..., :130] = -1  # the leading blocks are empty
    expected = call.check_outputs()
    call["k_cache"][:, ::2] = call["v_cache"][:, ::2] = NAN
    assert_same_bits(call.run(), expected)

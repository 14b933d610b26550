"""Tests `append_kv`. Whole caches are compared, so a write to any other slot fails the test."""

import pytest
import torch
from conformance.append_calls import AppendCall
from conformance.cases import (
    BF16,
    F16,
    F32,
    Case,
    assert_same_bits,
    get_slot_indices,
    parametrize_by_id,
    parametrize_dtype,
)

import cann_bench


@parametrize_dtype
@parametrize_by_id("lengths", {"decode": 1, "prefill": 37, "varlen": (1, 37, 0), "empty": 0})
@pytest.mark.parametrize("page_size", [0, 1, 7, 16])
def test_tokens_are_written_to_their_slots(backend, page_size, lengths, dtype):
    AppendCall.build(backend, lengths, page_size=page_size, dtype=dtype).check_outputs()


@pytest.mark.parametrize("head_dims", [(1, 1), (576, None), (512, 64), (0, 5)], ids=str)
def test_head_dims(backend, head_dims):
    AppendCall.build(backend, 3, head_dims=head_dims, index_dtype=torch.int64).check_outputs()


def test_many_tokens(backend):
    AppendCall.build(backend, backend.select_value((2000, 1, 700), (70, 1, 30)), head_dims=(128, 128)).check_outputs()


def test_last_slot_of_the_block_table(backend):
    append_call = AppendCall.build(backend, 2, start_positions=(14, 0, 5), page_size=16)
    append_call.replace(block_table=append_call["block_table"][:, :1]).check_outputs()


@parametrize_dtype
@parametrize_by_id(
    "scales",
    {
        "default": {},
        "one_float": {"k_scale": 0.03},
        "two_floats": {"k_scale": 0.03, "v_scale": 0.004},
        "per_head": {"k_scale": torch.tensor([0.03, 0.7])},
        "float_and_per_head": {"k_scale": 0.5, "v_scale": torch.tensor([0.03, 0.7]).to(BF16)},
    },
)
def test_fp8_scales(backend, scales, dtype):
    AppendCall.build(backend, (5, 0, 9), dtype=dtype, fp8_names=("k", "v")).replace(**scales).check_outputs()


def test_16_bit_rope_cache_is_not_scaled_with_an_fp8_cache(backend):
    AppendCall.build(backend, 3, fp8_names=("k",)).replace(k_scale=0.03).check_outputs()


@parametrize_dtype
@pytest.mark.parametrize("scale", [1.0, 2.0**-20])
def test_fp8_rounds_to_even_saturates_and_keeps_nan(backend, scale, dtype):
    """Every 16-bit pattern is tested. float32 uses the next value after each, which detects double rounding."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(F16 if dtype == F16 else BF16).to(dtype)
    if dtype == F32:
        values = values.nextafter(2 * values)
    append_call = AppendCall.build(
        backend, 64, start_positions=(0,), head_dims=(512, None), dtype=dtype, fp8_names=("k",)
    )
    append_call.replace(k=values.view(1, 64, 2, 512), k_scale=scale).check_outputs()


def test_new_tokens_may_alias_the_cache(backend):
    append_call = AppendCall.build(backend, 40, start_positions=(1,), page_size=0)
    append_call.replace(k=append_call["k_cache"][:, :40], v=append_call["v_cache"][:, :40]).check_outputs()


@pytest.mark.parametrize("name", ["start_positions", "block_table", "cu_seqlens", "k_scale"])
def test_other_arguments_may_alias_the_written_slots(backend, name):
    append_call = AppendCall.build(
        backend, (40, 3), start_positions=(0, 2), head_dims=(64, None), fp8_names=("k",)
    ).replace(k_scale=torch.ones(2))
    first_slot = append_call["k_cache"][append_call["block_table"][0, 0]].flatten()[: append_call[name].nbytes]
    alias = first_slot.view(append_call[name].dtype).view_as(append_call[name]).copy_(append_call[name])
    expected = append_call.run_reference()
    append_call.replace(**{name: alias}).run()
    assert_same_bits(append_call.read_caches(), expected)


def test_lazily_negated_views(backend):
    def make_negated_view(x):
        return torch.complex(x, -x).conj().imag

    append_call = AppendCall.build(backend, 3, dtype=F32)
    append_call.map_tensors(make_negated_view, ["k"]).check_outputs()
    with pytest.raises(ValueError, match=r"v_cache is written to.*negated"):
        append_call.map_tensors(make_negated_view, ["v_cache"]).run()


def test_two_caches_in_one_tensor(backend):
    append_call = AppendCall.build(backend, 5, head_dims=(24, 8))
    concatenated = torch.cat([append_call["k_cache"], append_call["v_cache"]], -1)
    append_call.replace(k_cache=concatenated[..., :24], v_cache=concatenated[..., 24:]).check_outputs()


@parametrize_by_id("fp8", {"f16": False, "fp8": True})
def test_incrementally_filled_cache_gives_the_same_result(backend, fp8):
    call = Case(1, (40,), page_size=16, is_fp8=fp8).make_call(backend)
    expected = call.check_outputs()
    used_slots = get_slot_indices(call["block_table"].cpu(), 16, 0, torch.arange(40))
    scale = call.get("k_scale", 1.0)
    k, v = (
        (call[name].cpu().float()[used_slots] * scale).half()[None].to(backend.device)
        for name in ("k_cache", "v_cache")
    )
    call = call.map_tensors(torch.zeros_like, ["k_cache", "v_cache"])
    for start, end in (0, 21), (21, 22), (22, 40):
        new_arguments = k[:, start:end], v[:, start:end], torch.tensor([start], device=backend.device)
        cann_bench.append_kv(call["k_cache"], call["v_cache"], *new_arguments, call["block_table"], k_scale=scale)
    assert_same_bits(call.run(), expected)

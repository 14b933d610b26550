"""Tests that the contents of padding affect no output and no gradient."""

import pytest
import torch
from conformance.append_calls import AppendCall
from conformance.cases import (
    BF16,
    F32,
    INF,
    NAN,
    Case,
    assert_same_bits,
    compute_gradients,
    make_cu_seqlens,
    parametrize_by_id,
)

import cann_bench


def run_forward_and_backward(call):
    call, leaves = call.make_leaves()
    out, lse = call.run()
    torch.manual_seed(1)
    grad_outputs = [torch.randn(out.shape), torch.randn(lse.shape)]
    return {"out": out, "lse": lse} | compute_gradients([out, lse], grad_outputs, leaves)


def fill_elements(call, fill_value, names, index):
    def fill_copy(tensor):
        tensor = tensor.clone()
        tensor[index] = fill_value
        return tensor

    return call.map_tensors(fill_copy, names)


@parametrize_by_id("fill_value", {"nan": NAN, "inf": INF})
@parametrize_by_id(
    "case", {"decode": Case(2, 83, dtype=F32), "prefill": Case(options=["softcap", "dropout"], dtype=BF16, rope_dim=8)}
)
@parametrize_by_id(
    "make_options",
    {
        "bool": lambda is_unmasked: {"mask": is_unmasked},
        "additive": lambda is_unmasked: {"mask": is_unmasked.float().log()},
        "per_batch_and_head": lambda is_unmasked: {"mask": is_unmasked.expand(2, 2, 1, -1).contiguous()},
    },
)
def test_masked_keys_and_values(backend, make_options, case, fill_value):
    is_unmasked = torch.rand(83) < 0.7
    is_unmasked[:5] = is_unmasked[70:] = False
    call = case.make_call(backend, **make_options(is_unmasked))
    names = [name for name in ("k", "v", "k_rope") if name in call]
    actual = run_forward_and_backward(fill_elements(call, fill_value, names, (slice(None), ~is_unmasked)))
    assert_same_bits(actual, run_forward_and_backward(call))
    assert not actual["k"][:, ~is_unmasked].any() and not actual["v"][:, ~is_unmasked].any()


@pytest.mark.parametrize("q_len", [2, 19])
def test_keys_and_values_outside_every_window(backend, q_len):
    call = Case(q_len, 83).make_call(backend, q_offset=30, window_size=(9, 2))
    is_masked = (torch.arange(83) < 21) | (torch.arange(83) >= 32 + q_len)
    assert_same_bits(
        run_forward_and_backward(fill_elements(call, NAN, "kv", (slice(None), is_masked))),
        run_forward_and_backward(call),
    )


@parametrize_by_id(
    "options", {"mask": {"mask": torch.arange(19)[:, None] >= 4}, "causal": {"causal": True, "q_offset": -4}}
)
def test_fully_masked_queries(backend, options):
    call = Case(options=["softcap"], rope_dim=8).make_call(backend, **options)
    assert_same_bits(
        run_forward_and_backward(fill_elements(call, NAN, ["q", "q_rope"], (slice(None), slice(4)))),
        run_forward_and_backward(call),
    )


def test_unmasked_nan_propagates_to_the_gradients(backend):
    call = Case().make_call(backend, mask=torch.arange(83) < 70)
    for name in "qkv":
        grads = run_forward_and_backward(fill_elements(call, NAN, [name], (0, 3)))
        assert grads["q"][0].isnan().any() and grads["k"][0].isnan().any()


@parametrize_by_id(
    "case", {"two_sequences": Case((2, 37), (70, 9)), "empty_last": Case((6, 0), (6, 0)), "no_sequences": Case((), ())}
)
def test_padding_rows_of_a_varlen_buffer(backend, case):
    q_lens, kv_lens = case.get_lengths()
    call = Case((sum(q_lens) + 70,), (sum(kv_lens) + 3,), ["sinks"], rope_dim=8).make_call(backend)
    call = call.replace(cu_seqlens_q=make_cu_seqlens(q_lens), cu_seqlens_k=make_cu_seqlens(kv_lens))
    if q_lens:
        call.check_gradients(through_lse=True)
    expected = run_forward_and_backward(call)
    call = fill_elements(call, NAN, ["q", "q_rope"], slice(sum(q_lens), None))
    actual = run_forward_and_backward(fill_elements(call, NAN, ["k", "v", "k_rope"], slice(sum(kv_lens), None)))
    assert_same_bits(actual, expected)
    assert (actual["lse"][:, sum(q_lens) :] == -INF).all()
    assert not any(actual[name][sum(q_lens) :].any() for name in ("out", "q", "q_rope"))
    assert not any(actual[name][sum(kv_lens) :].any() for name in ("k", "v", "k_rope"))


@parametrize_by_id("top_k", {"all_keys": None, "top_k": 5})
def test_padding_queries_over_a_cache(backend, top_k):
    call = Case((1, 9), (300, 40), page_size=16, top_k=top_k).make_call(backend, cu_seqlens_q=make_cu_seqlens([1, 4]))
    out, _ = call.replace(out=torch.full_like(call["q"], NAN)).check_outputs()
    assert not out[5:].any()


def test_padding_tokens_are_not_appended(backend):
    AppendCall.build(backend, (3, 20, 9)).replace(cu_seqlens=make_cu_seqlens([3, 20, 2])).check_outputs()


def test_scalars_and_0d_tensors_broadcast_over_the_batch(backend):
    call = Case(2, 40, ["causal"], page_size=16, is_fp8=True).make_call(backend, q_offset=7, k_scale=0.25)
    expected = call.check_outputs()
    for changes in (
        {"cache_seqlens": 40},
        {"cache_seqlens": torch.tensor(40)},
        {"q_offset": torch.tensor(7), "k_scale": torch.tensor(0.25)},
    ):
        assert_same_bits(call.replace(**changes).check_outputs(), expected)

    append_call = AppendCall.build(backend, 3, start_positions=(5, 5))
    expected = append_call.run_reference()
    cann_bench.append_kv(**append_call | {"start_positions": 5})
    assert_same_bits(append_call.read_caches(), expected)

"""Tests arbitrary strides, and offsets over 32 bits, for every tensor of every function."""

import pytest
import torch
from conformance.append_calls import AppendCall
from conformance.cases import F16, F32, Case, assert_same_bits, parametrize_by_id

import cann_bench

CASES = {
    "decode": Case(2, 270, ["mask_bool", "sinks"], num_heads=4, num_kv_heads=2, rope_dim=8),
    "prefill": Case(
        20, 70, ["mask_additive", "alibi_per_batch", "offset_per_batch"], F32, num_heads=4, num_kv_heads=2, rope_dim=8
    ),
    "varlen": Case((2, 20), (70, 30), ["causal"], num_heads=4, num_kv_heads=2),
    "paged": Case((2, 20), (70, 30), num_heads=4, num_kv_heads=2, rope_dim=8, page_size=16, is_fp8=True),
    "top_k": Case(2, (70, 30), num_heads=4, num_kv_heads=2, page_size=0, top_k=9),
}


def copy_with_strides(tensor, strides, offset=0):
    """Return a copy of `tensor` with `strides` and `offset`. The gaps are never written, so they use no host memory."""
    storage_size = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return tensor.new_empty(storage_size).as_strided(tensor.shape, strides, offset).copy_(tensor)


def swap_storage_axes(tensor, axis0, axis1):
    return tensor.transpose(axis0, axis1).contiguous().transpose(axis0, axis1)


def copy_with_int64_offsets(tensor, axis):
    """Return a copy of `tensor` whose stride on `axis` fits in int32, but whose last offset on `axis` does not."""
    strides = list(tensor.stride())
    strides[axis] = 16 * (2**27 // (tensor.shape[axis] - 1) + 1)
    return copy_with_strides(tensor, strides)


parametrize_layout = parametrize_by_id(
    "apply_layout",
    {
        "stride_2": lambda x: copy_with_strides(x, [2 * stride for stride in x.stride()]),
        "misaligned": lambda x: copy_with_strides(x, x.stride(), offset=1),
        "padded_rows": lambda x: copy_with_strides(x, torch.empty(*x.shape[:-1], x.shape[-1] + 3).stride()),
        "heads_first": lambda x: swap_storage_axes(x, -3, -2) if x.ndim > 2 else x,
        "reversed_axes": lambda x: swap_storage_axes(x, 0, -1),
    },
)


@parametrize_layout
@parametrize_by_id("case", CASES)
def test_layouts(backend, case, apply_layout):
    call = case.make_call(backend, **({"k_scale": torch.tensor([0.2, 0.4])} if case.is_fp8 else {}))
    call.replace(out=torch.zeros_like(call["q"])).map_tensors(apply_layout).check_outputs()


@parametrize_layout
def test_layouts_in_training(backend, apply_layout):
    CASES["prefill"].make_call(backend).map_tensors(apply_layout).check_gradients()


@parametrize_layout
def test_layouts_in_append_kv(backend, apply_layout):
    AppendCall.build(backend, (5, 0, 9), fp8_names=("k",)).replace(k_scale=torch.tensor([0.2, 0.4])).map_tensors(
        apply_layout
    ).check_outputs()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("names", [["q"], ["k", "v"]], ids="".join)
def test_expanded_axes(backend, names, axis):
    for q_len in 2, 20:
        call = Case(q_len, 40, num_heads=4, num_kv_heads=2).make_call(backend)
        call.map_tensors(lambda x: x.narrow(axis, 0, 1).expand_as(x), names).check_outputs()


def test_gradients_of_expanded_inputs(backend):
    call = Case(num_heads=4, num_kv_heads=2).make_call(backend)
    call.map_tensors(lambda x: x[:1, :, :1].expand_as(x), ["k", "v"]).check_gradients()


def test_fused_qkv_projection(backend):
    q, k, v = torch.randn(2, 40, 3, 2, 32, dtype=F16, device=backend.device).unbind(2)
    Case().make_call(backend, q=q, k=k, v=v).check_outputs()


def test_cached_plan_does_not_assume_pointer_alignment(backend):
    """The two calls share a plan cache key, because they have the same shapes and strides."""
    call = Case().make_call(backend)
    call.check_outputs()
    call.map_tensors(lambda x: copy_with_strides(x, x.stride(), offset=1)).check_outputs()


def test_lazily_negated_views(backend):
    call = Case(dtype=F32).make_call(backend)
    call.map_tensors(lambda x: torch.complex(x, x).conj().imag, ["v"]).check_outputs()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "out"])
@pytest.mark.large
def test_offsets_beyond_32_bits(backend, name, axis):
    for q_len in backend.select_value([3, 17], [3]):
        call = Case(q_len, 9, ["mask_bool"], batch_size=3, num_heads=3, num_kv_heads=3, head_dim=16).make_call(backend)
        call.replace(out=torch.zeros_like(call["q"])).map_tensors(
            lambda x: copy_with_int64_offsets(x, axis), [name]
        ).check_outputs()


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.large
def test_offsets_beyond_32_bits_in_training(backend, axis):
    call = Case(3, 9, batch_size=3, num_heads=3, num_kv_heads=3, head_dim=16).make_call(backend)
    for name in "qkv":
        call.map_tensors(lambda x: copy_with_int64_offsets(x, axis), [name]).check_gradients()


@pytest.mark.large
def test_varlen_offsets_beyond_32_bits(backend):
    call = Case((4, 1), (8, 1)).make_call(backend)
    for name in "qkv":
        call.map_tensors(lambda x: copy_with_int64_offsets(x, 0), [name]).check_outputs()


@parametrize_by_id("top_k", {"all_keys": None, "top_k": 12})
@pytest.mark.large
def test_page_65536_of_32768_elements(backend, top_k):
    call = Case(1, (16,), page_size=16, is_latent=True, top_k=top_k).make_call(backend)
    expected = call.check_outputs()
    tokens = call["k_cache"][call["block_table"][0, :1].long()]
    cache = tokens.new_empty(65537, 16, 1, 2048)[..., :32]
    block_table = torch.tensor([[65536, -1]], dtype=torch.int32, device=backend.device)
    cann_bench.append_kv(cache, None, tokens, None, block_table.new_zeros(1), block_table)
    assert_same_bits(cache[65536:], tokens)
    assert_same_bits(call.replace(k_cache=cache, v_cache=cache, block_table=block_table).run(), expected)

"""Tests `mha` and `mla`, which meet the strictest tolerances of the accuracy rule on every back end."""

import pytest
import torch
from conformance.cases import (
    BF16,
    F16,
    F32,
    Case,
    assert_accurate,
    assert_same_bits,
    parametrize_by_id,
    parametrize_dtype,
)

import cann_bench

parametrize_causal = parametrize_by_id("causal", {"full": False, "causal": True})


def check_mha(call, operator=cann_bench.mha, scale=-1.0):
    y = operator(call["q"], call["k"], call["v"], scaleValue=scale, is_causal=call.get("causal", False))
    assert y.is_contiguous() and y.dtype == call["q"].dtype
    assert_accurate(y, call.replace(softmax_scale=scale if scale > 0 else None).run_reference()[0])
    return y


def check_mla(call, operator=cann_bench.mla, scale=-1.0, layout="BSND"):
    tensors = [call[name] for name in ("q", "q_rope", "k", "k_rope", "v")]
    expected = call.replace(softmax_scale=scale if scale > 0 else None).run_reference()[0]
    if layout == "BNSD":
        tensors, expected = [tensor.transpose(1, 2).contiguous() for tensor in tensors], expected.transpose(1, 2)
    if call["v"].data_ptr() == call["k"].data_ptr():
        tensors[4] = tensors[2]
    y = operator(*tensors, call["k"].shape[2], scale, layout, call.get("causal", False))
    assert y.is_contiguous() and y.dtype == call["q"].dtype
    assert_accurate(y, expected)
    return y


@parametrize_dtype
@parametrize_causal
def test_mha(backend, dtype, causal):
    q_len, kv_len = backend.select_value((200, 333), (70, 150))
    check_mha(Case(q_len, kv_len, dtype=dtype, num_kv_heads=2, head_dim=64).make_call(backend, causal=causal))


@parametrize_dtype
@parametrize_by_id("layout", {"BSND": "BSND", "BNSD": "BNSD"})
@parametrize_by_id(
    "case",
    {
        "decode": Case(1, 300, batch_size=1, num_heads=16, head_dim=512, rope_dim=64, is_latent=True),
        "grouped_prefill": Case(21, 70, ["causal"], num_heads=6, num_kv_heads=2, head_dim=128, rope_dim=32),
    },
)
def test_mla(backend, case, layout, dtype):
    check_mla(case._replace(dtype=dtype).make_call(backend), layout=layout)


@parametrize_by_id(
    "case",
    {
        "448": Case(2, 70, ["causal"], BF16, 1, 8, head_dim=448, rope_dim=64, is_latent=True),
        "448_independent_v": Case(9, 70, (), F16, 1, 8, head_dim=448, rope_dim=64),
        "512_128": Case(3, 40, (), F16, 1, 8, head_dim=512, rope_dim=128),
        "512_128_f32": Case(3, 40, (), F32, 1, 8, head_dim=512, rope_dim=128, is_latent=True),
        "128_heads": Case(1, 90, (), BF16, 1, 128, head_dim=256, rope_dim=64, is_latent=True),
        "odd": Case(5, 37, ["causal"], F16, 3, 9, 3, head_dim=37, rope_dim=5),
        "ungrouped": Case(4, 37, (), F16, 1, 3, 3, head_dim=192, rope_dim=96, is_latent=True),
    },
)
def test_mla_head_dims(backend, case):
    check_mla(case.make_call(backend))


@pytest.mark.parametrize("q_len", [1, 20])
@pytest.mark.parametrize("head_dim", [1, 7, 24, 65, 96, 200, 256, 512])
def test_mha_head_dims(backend, head_dim, q_len):
    check_mha(Case(q_len, 41, batch_size=1, num_kv_heads=2, head_dim=head_dim).make_call(backend))


@pytest.mark.backend("cpu")
@parametrize_dtype
@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("head_dim", [641, 1023, 1024])
def test_largest_head_dims(backend, head_dim, q_len, dtype):
    check_mha(Case(q_len, 150, dtype=dtype, batch_size=1, num_kv_heads=2, head_dim=head_dim).make_call(backend))


@pytest.mark.backend("triton")
@parametrize_by_id(
    "case,limit_pattern",
    {"keys": (Case(head_dim=512, rope_dim=129), "640.*512 . 129"), "values": (Case(head_dim_v=513), "512.*513")},
)
def test_head_dims_over_the_limit_raise(backend, case, limit_pattern):
    with pytest.raises(ValueError, match=f"head size.*{limit_pattern}"):
        case.make_call(backend).run()


@parametrize_causal
def test_lengths_around_tile_boundaries(backend, causal):
    length_pairs = [
        (q, k) for q in (1, 2, 7, 15, 16, 17, 33, 48, 63, 64, 65, 129) for k in (1, 17, 63, 64, 65, 128, 129, 257, 700)
    ]
    for q_len, kv_len in backend.select_value(
        length_pairs, [(1, 1), (1, 600), (16, 64), (17, 65), (63, 127), (129, 129)]
    ):
        if q_len <= kv_len or not causal:
            check_mha(Case(q_len, kv_len, batch_size=1, num_kv_heads=2).make_call(backend, causal=causal))


@pytest.mark.parametrize("scale", [0.0, -3.0, 0.05, 1])
def test_scale_value(backend, scale):
    check_mha(Case(5, 20, num_kv_heads=2).make_call(backend), scale=scale)
    check_mla(Case(5, 20, rope_dim=16).make_call(backend), scale=scale)


@parametrize_by_id(
    "zero_sizes",
    {name: {name: 0} for name in ("batch_size", "q_len", "kv_len", "head_dim")}
    | {"num_heads": {"num_heads": 0, "num_kv_heads": 0}},
)
def test_empty_axes(backend, zero_sizes):
    check_mha(Case(num_kv_heads=2)._replace(**zero_sizes).make_call(backend))
    if "num_heads" not in zero_sizes:
        check_mla(Case(rope_dim=16)._replace(**zero_sizes).make_call(backend), layout="BNSD")


def test_torch_ops_match_the_python_functions(backend):
    call = Case(5, 20, ["causal"], num_kv_heads=2).make_call(backend)
    assert_same_bits(check_mha(call, torch.ops.cann_bench.mha, 0.1), check_mha(call, scale=0.1))
    call = Case(5, 20, ["causal"], num_heads=4, num_kv_heads=2, rope_dim=16).make_call(backend)
    assert_same_bits(check_mla(call, torch.ops.cann_bench.mla, layout="BNSD"), check_mla(call, layout="BNSD"))

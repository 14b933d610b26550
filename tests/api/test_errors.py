"""An invalid call raises an error that names the argument, its actual value and the expected one."""

import numpy as np
import pytest
import torch
from conformance.cases import BF16, F16, F32, FP8, INF, NAN, parametrize_by_id

import cann_bench
from cann_bench.spec.problem import Settings


def zeros(*shape, dtype=F16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


Q, KV, CACHE, LSE = zeros(2, 3, 4, 8), zeros(2, 5, 2, 8), zeros(6, 7, 2, 8), zeros(2, 4, 3, dtype=F32)
CACHES = {"k_cache": CACHE, "v_cache": CACHE.clone(), "block_table": ints([0], [1])}
FP8_CACHES = {"k_cache": CACHE.to(FP8), "v_cache": CACHE.to(FP8)}
VALID_CALLS = {
    "mha": {"query": Q, "key": zeros(2, 5, 4, 8), "value": zeros(2, 5, 4, 8)},
    "mla": {"q_nope": Q, "q_rope": Q[..., :6], "k_nope": KV, "k_rope": KV[..., :6], "v": KV, "numKVHeads": 2},
    "attention": {"q": Q, "k": KV, "v": KV, "q_offset": 2, "window_size": (4, 1)},
    "varlen_attention": {"q": Q[0], "k": KV[0], "v": KV[0], "cu_seqlens_q": ints(0, 3), "cu_seqlens_k": ints(0, 5)},
    "paged_attention": {"q": Q, "cache_seqlens": ints(5, 5), **CACHES},
    "append_kv": {"k": KV, "v": KV, "start_positions": ints(0, 0), **CACHES},
    "merge_states": {"outs": [Q, Q], "lses": [LSE, LSE]},
}

# For each function: what to change in its valid call, the error, and a pattern that also serves as the test's id.
INVALID_CALLS = {
    "mha": [
        ({"query": Q[0]}, ValueError, "query must have 4 dimensions.*got 3"),
        ({"query": Q.double()}, TypeError, "query must have dtype.*float16.*got torch.float64"),
        ({"key": zeros(2, 5, 4, 8, dtype=BF16)}, TypeError, "key must have dtype torch.float16, got torch.bfloat16"),
        ({"key": zeros(1, 5, 4, 8)}, ValueError, "key has batch size 1.*query.* 2"),
        ({"key": zeros(2, 5, 4, 9)}, ValueError, "key has head size 9.*query.* 8"),
        ({"value": zeros(2, 6, 4, 8)}, ValueError, "value has key length 6.*key.* 5"),
        ({"value": zeros(2, 5, 4, 9)}, ValueError, "value has head size 9.*key.* 8"),
        ({"key": KV, "value": KV}, ValueError, "key and value have 2 heads.*query.* 4"),
        ({"query": zeros(2, 6, 4, 8), "is_causal": True}, ValueError, "is_causal.*6 in query and 5 in key"),
        ({"value": zeros(2, 5, 4, 8).to("meta")}, ValueError, "value is on device meta.*query on"),
        ({"query": Q.to_sparse()}, TypeError, "query must be a dense tensor, got.*sparse"),
        ({"scaleValue": NAN}, ValueError, "scaleValue must be a finite.*got nan"),
    ],
    "mla": [
        ({"q_rope": Q[:, :2, :, :6]}, ValueError, "q_rope has query length 2.*q_nope.* 3"),
        ({"k_rope": KV}, ValueError, "k_rope has rope size 8.*q_rope.* 6"),
        ({"k_rope": KV[:, :, :1, :6]}, ValueError, "k_rope has KV heads 1.*k_nope.* 2"),
        ({"k_rope": KV[..., :6].float()}, TypeError, "k_rope must have dtype torch.float16, got torch.float32"),
        ({"v": KV[..., :4]}, ValueError, "v has head size 4.*k_nope.* 8"),
        ({"numKVHeads": 1}, ValueError, "numKVHeads is 1.*k_nope.* 2.*layout"),
        ({"numKVHeads": 0}, ValueError, "numKVHeads must be at least 1, got 0"),
        ({"inputLayout": "TND"}, ValueError, "inputLayout must be 'BSND' or 'BNSD', got 'TND'"),
        ({"inputLayout": "BNSD"}, ValueError, "q_nope has 3 heads.*multiple of k_nope's 5.*inputLayout='BSND'"),
        (
            {name: x.transpose(1, 2) for name, x in VALID_CALLS["mla"].items() if name != "numKVHeads"},
            ValueError,
            "q_nope has 3 heads.*layout BSND.*inputLayout='BNSD'",
        ),
    ],
    "attention": [
        ({"q": Q.numpy()}, TypeError, "(?s)q must be a tensor, got.*ndarray"),
        ({"v": None}, TypeError, "v must be a tensor, got None"),
        ({"k": KV.to(FP8), "v": KV.to(FP8)}, TypeError, "k must have dtype torch.float16, got torch.float8"),
        ({"q": zeros(2, 3, 5, 8)}, ValueError, "q has 5 heads.*multiple of k's 2"),
        ({"k": KV[:, :, :0], "v": KV[:, :, :0]}, ValueError, "q has 4 heads.*multiple of k's 0"),
        ({"v": zeros(2, 6, 2, 8)}, ValueError, "v has key length 6.*k.* 5"),
        ({"is_causal": True}, TypeError, "no option 'is_causal'.*causal.*return_lse"),
        ({"q_rope": Q}, ValueError, "q_rope was given.*k_rope must be a tensor.*got None"),
        ({"q_offset": 2.0}, TypeError, "q_offset must be an int, got 2.0"),
        ({"q_offset": 2**63}, ValueError, f"q_offset must be at most.*got {2**63}"),
        ({"q_offset": ints(1, 2, 3)}, ValueError, "q_offset has batch size 3.*q.* 2"),
        ({"q_offset": zeros(2)}, TypeError, "q_offset must have dtype torch.int32 or torch.int64, got torch.float16"),
        ({"softmax_scale": INF}, ValueError, "softmax_scale must be a finite.*got inf"),
        ({"softmax_scale": torch.tensor(0.5)}, TypeError, "softmax_scale must be a number, got a tensor"),
        ({"softcap": None}, TypeError, "softcap must be a number, got None"),
        ({"alibi_slopes": zeros(2)}, ValueError, "alibi_slopes has query heads 2.*q.* 4"),
        ({"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a tensor, got.*list"),
        ({"mask": zeros(2, 3, 5)}, ValueError, r"mask must broadcast.*\[2, 4, 3, 5\], got shape \[2, 3, 5\]"),
        ({"mask": zeros(6)}, ValueError, r"mask must broadcast.*got shape \[6\]"),
        ({"mask": zeros(1, 1, 1, 1, 1)}, ValueError, r"mask must broadcast.*got shape \[1, 1, 1, 1, 1\]"),
        ({"mask": ints(1)}, TypeError, "mask must have dtype torch.bool.*got torch.int32"),
        ({"causal": "yes"}, TypeError, "causal must be a bool, got 'yes'"),
        ({"window_size": 4}, TypeError, "window_size must be a pair.*got 4"),
        ({"window_size": (4.0, 1)}, TypeError, "window_size.* must be an int, got 4.0"),
        ({"window_size": (4, -2)}, ValueError, "window_size.* must be at least -1, got -2"),
        ({"sinks": zeros(1, 4)}, ValueError, "sinks must have 1 dimension.*got 2"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be.* 0 to 1, got 1.5"),
        ({"precise": 2}, TypeError, "precise must be a bool, got 2"),
        ({"return_lse": None}, TypeError, "return_lse must be a bool, got None"),
        ({"out": zeros(2, 3, 4, 9)}, ValueError, "out has value head size 9.*v.* 8"),
        ({"out": Q.bfloat16()}, TypeError, "out must have dtype torch.float16 or torch.float32, got torch.bfloat16"),
        ({"out": Q.clone(), "out_dtype": F32}, TypeError, "out must have dtype torch.float32, got torch.float16"),
        ({"out": zeros(8).expand_as(Q)}, ValueError, "out is written to.*overlap.*strides .0, 0, 0, 1"),
        ({"out": zeros(99).as_strided(Q.shape, (1, 1, 1, 1))}, ValueError, "out is written to.*strides .1, 1, 1, 1"),
        ({"out": Q.clone(), "q": Q.clone().requires_grad_()}, ValueError, "q requires a gradient.*out="),
        ({"out_dtype": BF16}, TypeError, "out_dtype must be.*float16 or torch.float32, got torch.bfloat16"),
    ],
    "varlen_attention": [
        ({"q": Q}, ValueError, "q must have 3 dimensions.*got 4"),
        ({"cu_seqlens_q": [0, 3]}, TypeError, "cu_seqlens_q must be a tensor, got.*list"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a tensor, got None"),
        ({"cu_seqlens_q": ints()}, ValueError, "cu_seqlens_q must start with a 0, got an empty"),
        ({"cu_seqlens_k": ints(0, 2, 5)}, ValueError, "cu_seqlens_k has batch size 2.*cu_seqlens_q.* 1"),
        ({"cu_seqlens_k": zeros(2)}, TypeError, "cu_seqlens_k must have dtype torch.int32.*got torch.float16"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q must be at least 0, got -1"),
        ({"max_seqlen_k": ints(5, 5)}, TypeError, r"max_seqlen_k must be an int or a tensor of one, got.*\[2\]"),
        ({"cu_seqlens_q": ints(0, 4)}, ValueError, r"cu_seqlens_q\[1\] is 4, but must be from.* to the 3 tokens"),
        ({"cu_seqlens_k": ints(1, 5)}, ValueError, "cu_seqlens_k must start with 0, got 1"),
        ({"mask": zeros(3, 5)}, ValueError, "mask must be None with packed.*got a tensor"),
    ],
    "paged_attention": [
        ({"cache_seqlens": [5, 5]}, TypeError, "cache_seqlens must be an int or a tensor, got list"),
        ({"page_table": None}, TypeError, "no option 'page_table'.*block_table.*indices"),
        ({"cache_seqlens": ints(5)}, ValueError, "cache_seqlens has batch size 1.*q.* 2"),
        ({"block_table": None}, ValueError, "k_cache has batch size 6.*q.* 2"),
        ({"block_table": ints(0, 1)}, ValueError, "block_table must have 2 dimensions.*got 1"),
        ({"block_table": ints([0], [1]).short()}, TypeError, "block_table must have dtype.*int32.*got torch.int16"),
        ({"v_cache": CACHE[:5]}, ValueError, "v_cache has pages 5.*k_cache.* 6"),
        ({"v_cache": CACHE[:, :4]}, ValueError, "v_cache has page size 4.*k_cache.* 7"),
        ({"q_rope": Q, "k_rope": CACHE[:5]}, ValueError, "k_rope has pages 5.*k_cache.* 6"),
        ({"k_cache": CACHE.to(torch.float8_e5m2)}, TypeError, "k_cache must have dtype.*e4m3fn.*got.*e5m2"),
        ({"v_cache": CACHE.bfloat16()}, TypeError, "v_cache must have dtype torch.float16 or.*got torch.bfloat16"),
        ({"indices": ints([[0]], [[0]])}, ValueError, "indices has query length 1.*q.* 3"),
        ({"k_scale": 0.5}, ValueError, "k_scale must be 1.0 unless.*float8.*got 0.5"),
        (FP8_CACHES | {"v_scale": 0.0}, ValueError, "v_scale must be a finite number from.*got 0.0"),
        (FP8_CACHES | {"k_scale": zeros(4)}, ValueError, "k_scale has KV heads 4.*k_cache.* 2"),
    ],
    "append_kv": [
        ({"v": None}, ValueError, "v_cache was given.*v must be a tensor.*got None"),
        ({"v_cache": None}, ValueError, "v was given.*v_cache must be a tensor.*got None"),
        ({"k": KV.float()}, TypeError, "k_cache must have dtype torch.float32.*got torch.float16"),
        ({"k": KV[..., :4]}, ValueError, "k_cache has head size 8.*k.* 4"),
        ({"v": KV[:, :4]}, ValueError, "v has new tokens 4.*k.* 5"),
        ({"start_positions": ints(0)}, ValueError, "start_positions has batch size 1.*k.* 2"),
        ({"cu_seqlens": ints(0, 2, 5)}, ValueError, "k must have 3 dimensions.*got 4"),
        ({"k_cache": CACHE[:1].expand_as(CACHE)}, ValueError, "k_cache is written to.*overlap"),
        ({"v_scale": 0.5}, ValueError, "v_scale must be 1.0 unless.*got 0.5"),
        (FP8_CACHES | {"k_scale": -1.0}, ValueError, "k_scale must be a finite number from.*got -1.0"),
        ({"k": KV.clone().requires_grad_()}, ValueError, "k requires a gradient.*append_kv"),
    ],
    "merge_states": [
        ({"outs": [], "lses": []}, ValueError, "outs and lses.*1 or more; got 0 and 0"),
        ({"lses": [LSE]}, ValueError, "outs and lses.*same number.*got 2 and 1"),
        ({"outs": None}, TypeError, "outs must be a sequence.*got None"),
        ({"outs": [Q, Q.float()]}, TypeError, "outs.1. must have dtype torch.float16, got torch.float32"),
        ({"lses": [LSE, LSE.half()]}, TypeError, "lses.1. must have dtype torch.float32, got torch.float16"),
        ({"lses": [LSE, LSE.mT]}, ValueError, "lses.1. has query heads 3.*outs.0.* 4"),
    ],
}
NOT_IN_THE_SCHEMA = [
    ("mha", {"is_causal": None}, "is_causal must be a bool, got None"),
    ("mha", {"scaleValue": "auto"}, "scaleValue must be a number, got 'auto'"),
    ("mla", {"numKVHeads": 2.0}, "numKVHeads must be an int, got 2.0"),
    ("mla", {"k_rope": None}, "k_rope must be a tensor, got None"),
]


def parametrize_invalid_calls(*functions):
    rows = {f"{name}: {row[-1]}": (name, *row) for name in functions for row in INVALID_CALLS[name]}
    return parametrize_by_id("name,changes,error,pattern", rows)


def assert_rejected(function, valid_arguments, changes, error, pattern):
    """Assert the error before and after a valid call, since a call that hits the plan cache skips validation."""
    for _ in range(2):
        with pytest.raises(error, match=pattern):
            function(**valid_arguments | changes)
        function(**valid_arguments)


@parametrize_invalid_calls(*INVALID_CALLS)
def test_functions(name, changes, error, pattern):
    assert_rejected(getattr(cann_bench, name), VALID_CALLS[name], changes, error, pattern)


@parametrize_invalid_calls("mha", "mla")
def test_torch_ops(name, changes, error, pattern):
    assert_rejected(getattr(torch.ops.cann_bench, name), VALID_CALLS[name], changes, error, pattern)


@pytest.mark.parametrize("name,changes,pattern", NOT_IN_THE_SCHEMA)
def test_operators_check_types_themselves(name, changes, pattern):
    assert_rejected(getattr(cann_bench, name), VALID_CALLS[name], changes, TypeError, pattern)


def get_internal_op(name):
    """Return the op `name` that the general functions call, and valid arguments for it."""
    op = getattr(torch.ops.cann_bench, name).default
    defaults = Settings()._asdict() | {"causal": False, "window_left": -1, "window_right": -1}
    defaults |= VALID_CALLS["append_kv" if name == "append_kv" else "attention"]
    defaults |= {"out": Q, "grad_out": Q, "lse": LSE, "grad_lse": LSE, "lse_residual": LSE, "grad_mask": False}
    return op, {argument.name: defaults.get(argument.name) for argument in op._schema.arguments}


@pytest.mark.parametrize(
    "name,changes,pattern",
    [
        ("attention", {"v": KV[:, :4]}, "v has key length 4"),
        ("attention", {"indices": ints([[0]] * 3, [[0]] * 3)}, "indices was given, so cache_seqlens"),
        ("attention", {"cu_seqlens_k": ints(0, 5)}, "cu_seqlens_k was given, so cu_seqlens_q"),
        ("attention", {"dropout_p": 0.5}, "seed must be"),
        ("attention", {"dropout_p": 0.5, "seed": ints()}, "seed must be"),
        ("attention_backward", {"k": KV[:1]}, "k has batch size 1"),
        ("attention_backward", {"grad_out": Q[:1]}, "grad_out must have shape"),
        ("attention_backward", {"lse": LSE[..., :1]}, "lse must have shape"),
        ("append_kv", {"v_cache": CACHE[:1]}, "v_cache has pages 1"),
    ],
)
def test_internal_ops_never_pass_an_invalid_shape_to_a_kernel(name, changes, pattern):
    assert_rejected(*get_internal_op(name), changes, ValueError, pattern)


@parametrize_by_id("size_fraction", {"freed": 0, "shrunk": 0.99})
@pytest.mark.parametrize("function", [name for name in VALID_CALLS if name != "merge_states"])
def test_a_freed_or_shrunk_storage_is_rejected(function, size_fraction):
    for name, argument in VALID_CALLS[function].items():
        if isinstance(argument, torch.Tensor):
            stacked = torch.stack([argument, argument])
            second = stacked[1]
            stacked.untyped_storage().resize_(int(size_fraction * stacked.nbytes))
            assert_rejected(
                getattr(cann_bench, function), VALID_CALLS[function], {name: second}, ValueError, "freed or shrunk"
            )


def test_a_storage_freed_before_the_backward_pass_is_rejected():
    stacked = torch.stack([KV, KV])
    out = cann_bench.attention(Q.clone().requires_grad_(), stacked[1], KV)
    stacked.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has elements, but its storage has been freed"):
        out.sum().backward()


def test_a_numpy_bool_is_accepted_as_a_bool():
    q = torch.randn(1, 9, 1, 3)
    assert torch.equal(cann_bench.attention(q, q, q, causal=np.True_), cann_bench.mha(q, q, q, is_causal=True))


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_a_nested_out_is_reported_even_with_gradients():
    x = torch.ones(2, 3, 1, 4)
    with pytest.raises(TypeError, match="out must be a dense tensor"):
        cann_bench.attention(x.clone().requires_grad_(), x, x, out=torch.nested.nested_tensor(list(x)))

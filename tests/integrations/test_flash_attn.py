"""Tests flash-attn's functions against a float64 reference of what its kernels compute."""

import inspect
import math
import re
from itertools import accumulate, pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cann_bench import accuracy
from cann_bench.integrations import flash_attn
from cann_bench.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from cann_bench.integrations.flash_attn.bert_padding import index_first_axis, pad_input, unpad_input

BATCH, HEADS, KV_HEADS, HEAD_DIM, CAPACITY = 3, 4, 2, 16, 12
SLOPES = torch.linspace(0.05, 0.6, BATCH * HEADS).view(BATCH, HEADS)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.4},
    "window": {"window_size": (2, 1), "softcap": 1.5},
    "causal window": {"causal": True, "window_size": (2, 3), "alibi_slopes": SLOPES},
    "alibi": {"alibi_slopes": SLOPES[0]},
    "causal alibi": {"causal": True, "alibi_slopes": SLOPES, "softcap": 2.0},
    "causal by its window": {"window_size": (-1, 0), "alibi_slopes": SLOPES[1]},
    "causal with a long window": {"causal": True, "window_size": (CAPACITY, -1), "alibi_slopes": SLOPES[2]},
    "long window": {"window_size": (CAPACITY, CAPACITY)},
}
parametrize_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def make_int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_cu_seqlens(lengths):
    return make_int32(0, *accumulate(lengths))


def compute_reference(
    q, k, v, b, max_seqlen, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """Return the `[S,N,D]` output and `[N,S]` LSE of sequence `b`. `max_seqlen` selects flash-attn's kernel."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("snd,tnd->nst", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = window_size[0], 0 if causal else window_size[1]
    p, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if alibi_slopes is not None:
        slopes = alibi_slopes.expand(BATCH, -1)[b, :, None, None].double()
        scores = scores + slopes * (j if right == 0 and not 0 <= left < max_seqlen else -(p - j).abs())
    is_unmasked = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    probs = scores.exp() * is_unmasked
    is_fully_masked = ~is_unmasked.any(-1)
    row_sum = probs.sum(-1) + is_fully_masked
    return torch.einsum("nst,tnd->snd", probs / row_sum[..., None], v), row_sum.log().masked_fill(
        is_fully_masked, math.inf
    )


def compute_dense_reference(q, k, v, **options):
    outs, lses = zip(
        *(compute_reference(q[b], k[b], v[b], b, k.shape[1], **options) for b in range(len(q))), strict=True
    )
    return torch.stack(outs), torch.stack(lses)


def compute_varlen_reference(q, k, v, q_lengths, k_lengths, **options):
    sequences = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)
    outs, lses = zip(
        *(compute_reference(*qkv, b, max(k_lengths), **options) for b, qkv in enumerate(sequences)), strict=True
    )
    return torch.cat(outs), torch.cat(lses, 1)


def apply_rotary_reference(x, cos, sin, positions, interleaved):
    num_pairs = cos.shape[1]
    result = x.double().clone()
    for token, position in enumerate(positions):
        for pair in range(num_pairs):
            channels = [2 * pair, 2 * pair + 1] if interleaved else [pair, pair + num_pairs]
            c, s = float(cos[position, pair]), float(sin[position, pair])
            result[token][:, channels] = result[token][:, channels] @ torch.tensor(
                [[c, s], [-s, c]], dtype=torch.float64
            )
    return result.to(x.dtype)


def compute_kvcache_reference(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=CAPACITY,
    cache_batch_idx=range(BATCH), cache_leftpad=(0,) * BATCH, block_table=None, rotary_interleaved=True, **options,
):  # fmt: skip
    """Return the output, the LSE and the two updated caches."""
    k_cache, v_cache, results = k_cache.clone(), v_cache.clone(), []
    k_slots, v_slots, page_size = k_cache.flatten(0, 1), v_cache.flatten(0, 1), k_cache.shape[1]
    is_causal_or_local = options.get("causal") or any(0 <= side < CAPACITY for side in options.get("window_size", ()))
    for b, start in enumerate(torch.as_tensor(cache_seqlens).expand(BATCH).tolist()):
        pages = [cache_batch_idx[b]] if block_table is None else block_table[b]
        slots = [int(page) * page_size + slot for page in pages for slot in range(page_size)]
        queries, end = q[b], start + (0 if k is None else k.shape[1])
        if k is not None:
            keys = k[b]
            if rotary_cos is not None:
                positions = [start + (i if is_causal_or_local else 0) for i in range(len(queries))]
                queries = apply_rotary_reference(queries, rotary_cos, rotary_sin, positions, rotary_interleaved)
                keys = apply_rotary_reference(keys, rotary_cos, rotary_sin, range(start, end), rotary_interleaved)
            k_slots[slots[start:end]], v_slots[slots[start:end]] = keys, v[b]
        unmasked_slots = slots[cache_leftpad[b] : end]
        results.append(
            compute_reference(queries, k_slots[unmasked_slots], v_slots[unmasked_slots], b, CAPACITY, **options)
        )
    return *map(torch.stack, zip(*results, strict=True)), k_cache, v_cache


def assert_matches(results, expected):
    (out, lse), (expected_out, expected_lse) = results[:2], expected[:2]
    assert accuracy.measure_accuracy(out, expected_out).passed
    torch.testing.assert_close(lse, expected_lse.float())


def assert_matches_with_gradients(results, expected, inputs):
    assert_matches(results, expected)
    assert results[2].shape == (0,) and results[2].dtype == results[0].dtype
    grad_out = torch.randn_like(results[0])
    gradients = (
        torch.autograd.grad((out * grad_out).sum() + lse[lse.isfinite()].sum(), inputs)
        for out, lse, *_ in (results, expected)
    )
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert accuracy.compute_gradient_error(gradient, expected_gradient.double()) <= accuracy.get_gradient_tolerance(
            gradient.dtype
        )


def randn_heads(*shape, **kwargs):
    return torch.randn(*shape, HEAD_DIM, **kwargs)


def make_rotary_tables(num_pairs=HEAD_DIM // 2, dtype=torch.float32):
    angles = torch.rand(CAPACITY, num_pairs) * 2 * math.pi
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def make_kvcache_args(seqlen_q=3, seqlen_new=3, cache=(BATCH, CAPACITY), dtype=torch.float32, **overrides):
    """Return keyword arguments for `flash_attn_with_kvcache`."""
    shapes = {"q": (BATCH, seqlen_q, HEADS), "k_cache": (*cache, KV_HEADS), "v_cache": (*cache, KV_HEADS)}
    if seqlen_new is not None:
        shapes |= dict.fromkeys("kv", (BATCH, seqlen_new, KV_HEADS))
    return (
        {name: randn_heads(*shape, dtype=dtype) for name, shape in shapes.items()}
        | {"cache_seqlens": make_int32(5, 0, 9)}
        | overrides
    )


def assert_kvcache_matches(arguments, function=flash_attn_with_kvcache):
    expected = compute_kvcache_reference(**arguments)
    assert_matches(function(**arguments, return_softmax_lse=True), expected)
    torch.testing.assert_close((arguments["k_cache"], arguments["v_cache"]), expected[2:], equal_nan=True)


def make_paged_args():
    return {"cache": (10, 4), "block_table": make_int32([7, 0, 3], [1, 9, 4], [8, 2, 5])}


def test_signatures():
    common_parameters = (
        "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
        "deterministic=False, return_attn_probs=False"
    )
    lengths = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    expected = {
        "flash_attn_func": f"q, k, v, {common_parameters}",
        "flash_attn_kvpacked_func": f"q, kv, {common_parameters}",
        "flash_attn_qkvpacked_func": f"qkv, {common_parameters}",
        "flash_attn_varlen_func": f"q, k, v, {lengths}, {common_parameters}, block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q, kv, {lengths}, {common_parameters}",
        "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {common_parameters}",
        "flash_attn_with_kvcache": (
            "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
            "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
            "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
            "return_softmax_lse=False"
        ),
    }
    parameters = {name: inspect.signature(getattr(flash_attn, name)).parameters for name in flash_attn.__all__}
    assert {
        name: ", ".join(str(p.replace(annotation=p.empty)) for p in signature.values())
        for name, signature in parameters.items()
    } == expected


@parametrize_options
@pytest.mark.parametrize("seqlen_q", [1, 4, 9])
def test_dense(options, seqlen_q):
    q, kv = (
        randn_heads(BATCH, seqlen_q, HEADS, requires_grad=True),
        randn_heads(BATCH, 6, 2, KV_HEADS, requires_grad=True),
    )
    qkv = randn_heads(BATCH, seqlen_q + 1, 3, HEADS, requires_grad=True)
    for function, args, unpacked, leaves in (
        (flash_attn_func, (q, *kv.unbind(2)), (q, *kv.unbind(2)), (q, kv)),
        (flash_attn_kvpacked_func, (q, kv), (q, *kv.unbind(2)), (q, kv)),
        (flash_attn_qkvpacked_func, (qkv,), qkv.unbind(2), (qkv,)),
    ):
        results = function(*args, **options, return_attn_probs=True)
        assert torch.equal(function(*args, **options), results[0])
        assert_matches_with_gradients(results, compute_dense_reference(*unpacked, **options), leaves)


@parametrize_options
@pytest.mark.parametrize("q_lengths,k_lengths", [([2, 5, 3], [7, 3, 0]), ([4, 0, 1], [4, 2, 6])])
def test_varlen(options, q_lengths, k_lengths):
    q, kv = (
        randn_heads(sum(q_lengths), HEADS, requires_grad=True),
        randn_heads(sum(k_lengths), 2, KV_HEADS, requires_grad=True),
    )
    qkv = randn_heads(sum(q_lengths), 3, HEADS, requires_grad=True)
    cu_seqlens_q, cu_seqlens_k = make_cu_seqlens(q_lengths), make_cu_seqlens(k_lengths)
    varlen_args = cu_seqlens_q, cu_seqlens_k, max(q_lengths), cu_seqlens_k.diff().max()
    for function, args, unpacked, lengths, leaves in (
        (flash_attn_varlen_func, (q, *kv.unbind(1), *varlen_args), (q, *kv.unbind(1)), k_lengths, (q, kv)),
        (flash_attn_varlen_kvpacked_func, (q, kv, *varlen_args), (q, *kv.unbind(1)), k_lengths, (q, kv)),
        (flash_attn_varlen_qkvpacked_func, (qkv, cu_seqlens_q, max(q_lengths)), qkv.unbind(1), q_lengths, (qkv,)),
    ):
        results = function(*args, **options, return_attn_probs=True)
        assert torch.equal(function(*args, **options), results[0])
        assert_matches_with_gradients(
            results, compute_varlen_reference(*unpacked, q_lengths, lengths, **options), leaves
        )


@parametrize_options
def test_varlen_with_block_table(options):
    q_lengths, k_lengths, table = [2, 5, 1], [11, 3, 8], make_paged_args()["block_table"]
    q, pools = randn_heads(8, HEADS, requires_grad=True), randn_heads(2, 10, 4, KV_HEADS)
    k, v = (torch.cat([pool[table[b]].flatten(0, 1)[:n] for b, n in enumerate(k_lengths)]) for pool in pools)
    varlen_args = make_cu_seqlens(q_lengths), make_cu_seqlens(k_lengths), 5, 11
    results = flash_attn_varlen_func(q, *pools, *varlen_args, **options, return_attn_probs=True, block_table=table)
    assert_matches(results, compute_varlen_reference(q, k, v, q_lengths, k_lengths, **options))
    with pytest.raises(NotImplementedError, match="gradients do not flow through a cache"):
        results[0].sum().backward()


@pytest.mark.parametrize("window", [[2, -1], (2, -7), torch.tensor([2, -1])])
def test_window_size_accepts_any_pair(window):
    q, k, v = randn_heads(3, BATCH, 6, HEADS)
    assert accuracy.measure_accuracy(
        flash_attn_func(q, k, v, window_size=window), compute_dense_reference(q, k, v, window_size=(2, -1))[0]
    ).passed


def test_dropout_keeps_or_drops_each_weight():
    q, identity = randn_heads(BATCH, HEAD_DIM, HEADS), torch.eye(HEAD_DIM)[None, :, None].expand(BATCH, -1, HEADS, -1)
    probs, dropped_probs = flash_attn_func(q, q, identity), flash_attn_func(q, q, identity, 0.25)
    torch.testing.assert_close(dropped_probs, probs * (dropped_probs != 0) / 0.75)
    assert 0.2 < (dropped_probs == 0).float().mean() < 0.3


CACHES = {
    "contiguous": lambda: {},
    "an int length": lambda: {"cache_seqlens": 4},
    "unused rows": lambda: {"cache": (5, CAPACITY)},
    "cache_batch_idx": lambda: {"cache": (5, CAPACITY), "cache_batch_idx": make_int32(4, 0, 2)},
    "padded": lambda: {"cache_leftpad": make_int32(2, 0, 9)},
    "padded, cache_batch_idx": lambda: {
        "cache_seqlens": 6,
        "cache_leftpad": make_int32(2, 0, 6),
        "cache_batch_idx": make_int32(2, 0, 1),
    },
    "paged": make_paged_args,
    "paged and padded": lambda: make_paged_args() | {"cache_leftpad": make_int32(5, 0, 1)},
}


@parametrize_options
@pytest.mark.parametrize("cache", CACHES)
def test_kvcache(options, cache):
    assert_kvcache_matches(make_kvcache_args(seqlen_new=None, **CACHES[cache](), **options))
    assert_kvcache_matches(make_kvcache_args(**CACHES[cache](), **options))
    assert_kvcache_matches(make_kvcache_args(**CACHES[cache](), **options, **make_rotary_tables(2)))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("num_pairs", [3, HEAD_DIM // 2])
@pytest.mark.parametrize("seqlen_q,seqlen_new", [(1, 1), (3, 3), (3, 1), (1, 2), (2, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary(interleaved, num_pairs, seqlen_q, seqlen_new, causal):
    assert_kvcache_matches(
        make_kvcache_args(
            seqlen_q, seqlen_new, causal=causal, rotary_interleaved=interleaved, **make_rotary_tables(num_pairs)
        )
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rotary_rounds_once(dtype):
    arguments = make_kvcache_args(dtype=dtype, causal=True, **make_rotary_tables(dtype=dtype))
    expected = compute_kvcache_reference(**arguments)
    assert accuracy.measure_accuracy(flash_attn_with_kvcache(**arguments), expected[0]).passed
    assert torch.equal(arguments["k_cache"], expected[2])


@pytest.mark.parametrize("cache", ["contiguous", "padded", "paged"])
def test_cache_seqlens_defaults_to_the_capacity(cache):
    arguments = make_kvcache_args(seqlen_new=None, **CACHES[cache](), **OPTIONS["causal alibi"])
    del arguments["cache_seqlens"]
    assert_kvcache_matches(arguments)


def test_nan_in_padding_and_unused_slots_is_ignored():
    arguments = make_kvcache_args(cache_leftpad=make_int32(2, 0, 7), causal=True)
    for cache in arguments["k_cache"], arguments["v_cache"]:
        cache[0, :2] = cache[0, 5:] = cache[1] = cache[2, :7] = math.nan
    assert_kvcache_matches(arguments)


def test_cache_batch_idx_may_repeat_a_row():
    assert_kvcache_matches(make_kvcache_args(seqlen_new=None, cache_batch_idx=make_int32(1, 1, 0)))
    assert_kvcache_matches(make_kvcache_args(cache_batch_idx=make_int32(1, 1, 1), cache_seqlens=make_int32(0, 3, 8)))


def test_kvcache_is_not_differentiable_and_modifies_only_the_caches():
    arguments = make_kvcache_args(**make_rotary_tables(), alibi_slopes=SLOPES.clone(), causal=True)
    before = {name: arguments[name].clone() for name in ("q", "k", "v", "cache_seqlens")}
    for name in "q", "k", "v", "alibi_slopes":
        arguments[name].requires_grad_()
    results = flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    assert not any(tensor.requires_grad for tensor in (*results, arguments["k_cache"], arguments["v_cache"]))
    assert all(torch.equal(arguments[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize("cache", CACHES)
def test_only_cann_bench_ops_access_the_cache(cache):
    arguments, op_namespaces = make_kvcache_args(**CACHES[cache](), **make_rotary_tables()), set()
    storages = {arguments[name].untyped_storage().data_ptr() for name in ("k_cache", "v_cache")}

    class CacheOpRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(isinstance(arg, torch.Tensor) and arg.untyped_storage().data_ptr() in storages for arg in args):
                op_namespaces.add(op.namespace)
            return op(*args, **(kwargs or {}))

    with CacheOpRecorder():
        flash_attn_with_kvcache(**arguments)
    assert op_namespaces == {"cann_bench"}


INVALID_KVCACHE_ARGS = {
    "q must have shape [batch size, query length": lambda: {"q": randn_heads(BATCH, HEADS)},
    "q has 3 heads": lambda: {"q": randn_heads(BATCH, 3, 3)},
    "k_cache must have dtype": lambda: {"q": randn_heads(BATCH, 3, HEADS).half()},
    "k_cache has batch size 2": lambda: {"cache": (2, CAPACITY)},
    "k_cache must be a tensor": lambda: {"v_cache": randn_heads(BATCH, CAPACITY, KV_HEADS), "k_cache": None},
    "v has new tokens 2": lambda: {"v": randn_heads(BATCH, 2, KV_HEADS)},
    "but v is None": lambda: {"v": None},
    "but k is None": lambda: {"k": None},
    "softmax_scale must be a finite number": lambda: {"softmax_scale": math.nan},
    "window_size must be a pair": lambda: {"window_size": 4},
    "window_size[0] must be an int": lambda: {"window_size": (1.5, 0)},
    "alibi_slopes has query heads 3": lambda: {"alibi_slopes": torch.ones(3)},
    "cache_seqlens must specify the positions": lambda: {"cache_seqlens": None},
    "cache_seqlens must be an int or a tensor": lambda: {"cache_seqlens": [1, 2, 3]},
    "cache_seqlens[1] is -1": lambda: {"cache_seqlens": make_int32(0, -1, 0), **make_rotary_tables()},
    "cache_seqlens[2] is 10, but must be from 0 to 9": lambda: {
        "cache_seqlens": make_int32(0, 0, 10),
        **make_rotary_tables(),
    },
    "cache_batch_idx[1] holds row 3, but the cache's rows": lambda: {"cache_batch_idx": make_int32(0, 3, 1)},
    "cache_batch_idx must have shape [3]": lambda: {"cache_batch_idx": make_int32(0, 1)},
    "cache_batch_idx must have dtype": lambda: {"cache_batch_idx": torch.zeros(3)},
    "cache_batch_idx must be None": lambda: make_paged_args() | {"cache_batch_idx": make_int32(0, 1, 2)},
    "block_table[2] holds page 10": lambda: (
        make_paged_args() | {"block_table": make_int32([0, 1, 2], [3, 4, 5], [10, 6, 7])}
    ),
    "block_table[2] holds page -1": lambda: (
        make_paged_args() | {"block_table": make_int32([0, 1, 2], [3, 4, 5], [6, 7, -1]), "cache_seqlens": 7}
    ),
    "cache_leftpad must have shape [3]": lambda: {"cache_leftpad": make_int32(1)},
    "cache_leftpad must have dtype": lambda: {"cache_leftpad": torch.ones(3)},
    "cache_leftpad must not be negative": lambda: {"cache_leftpad": make_int32(0, -1, 0)},
    "cache_leftpad is on device meta": lambda: {"cache_leftpad": make_int32(0, 0, 0).to("meta")},
    "but rotary_sin is None": lambda: make_rotary_tables() | {"rotary_sin": None},
    "need new tokens to rotate": lambda: make_rotary_tables() | {"seqlen_new": None},
    "rotary_sin must have shape [12, 8]": lambda: make_rotary_tables() | {"rotary_sin": torch.ones(CAPACITY, 4)},
    "got shape [12, 9]": lambda: make_rotary_tables(9),
    "got shape [11, 8]": lambda: {name: table[1:] for name, table in make_rotary_tables().items()},
    "k must have shape [3, new tokens, 2, 16]": lambda: make_rotary_tables() | {"k": randn_heads(1, 3, KV_HEADS)},
    "puts a query at position 12": lambda: make_rotary_tables() | {"seqlen_q": 4, "causal": True},
}


@pytest.mark.parametrize("message", INVALID_KVCACHE_ARGS)
def test_invalid_call_leaves_the_cache_unchanged(message):
    arguments = make_kvcache_args(**INVALID_KVCACHE_ARGS[message]())
    before = {name: arguments[name].clone() for name in ("k_cache", "v_cache") if arguments[name] is not None}
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        flash_attn_with_kvcache(**arguments)
    assert all(torch.equal(arguments[name], cache) for name, cache in before.items())


def call_paged_varlen(cu_seqlens_k, dtype=torch.float32):
    pools = randn_heads(2, 2, 4, 2, dtype=dtype)
    return flash_attn_varlen_func(
        randn_heads(1, 2), *pools, make_int32(0, 1), cu_seqlens_k, 1, 4, block_table=make_int32([0])
    )


INVALID_CALLS = {
    "dropout_p must be 0 with": lambda: flash_attn_func(*randn_heads(3, 1, 4, 2), 0.1, return_attn_probs=True),
    "qkv must have shape [batch size, length, 3,": lambda: flash_attn_qkvpacked_func(randn_heads(1, 4, 2, 2)),
    "qkv[:, :, 0] must have dtype": lambda: flash_attn_qkvpacked_func(randn_heads(1, 4, 3, 2).double()),
    "kv[:, :, 0] has batch size 2": lambda: flash_attn_kvpacked_func(randn_heads(1, 4, 2), randn_heads(2, 4, 2, 2)),
    "kv must be a tensor": lambda: flash_attn_kvpacked_func(randn_heads(1, 4, 2), None),
    "kv[:, 0] must have dtype": lambda: flash_attn_varlen_kvpacked_func(
        randn_heads(4, 2), randn_heads(4, 2, 2).half(), make_int32(0, 4), make_int32(0, 4), 4, 4
    ),
    "cu_seqlens[1] is 5": lambda: flash_attn_varlen_qkvpacked_func(randn_heads(4, 3, 2), make_int32(0, 5), 5),
    "max_seqlen must be an int": lambda: flash_attn_varlen_qkvpacked_func(randn_heads(4, 3, 2), make_int32(0, 4), 4.0),
    "k must have dtype": lambda: call_paged_varlen(make_int32(0, 4), torch.float16),
    "cu_seqlens_k must have shape [2]": lambda: call_paged_varlen(make_int32(4)),
    "cu_seqlens_k.diff()[0] is 5": lambda: call_paged_varlen(make_int32(0, 5)),
    "attention_mask must have shape [2, 4]": lambda: unpad_input(randn_heads(2, 4), torch.ones(2, 3)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_errors_use_the_callers_names(message):
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(message)):
        INVALID_CALLS[message]()


def compile_fullgraph(function, backend="eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def test_dense_and_varlen_functions_compile():
    def call_every_function(qkv, cu_seqlens, table):
        options = OPTIONS["causal with a long window"] | {"return_attn_probs": True}
        (q, k, v), flat, varlen_args = qkv.unbind(2), qkv.flatten(0, 1), (cu_seqlens, cu_seqlens, 4, 4)
        return [
            flash_attn_func(q, k, v, **options),
            flash_attn_kvpacked_func(q, qkv[:, :, 1:], **options),
            flash_attn_qkvpacked_func(qkv, **options),
            flash_attn_varlen_func(*flat.unbind(1), *varlen_args, **options),
            flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *varlen_args, **options),
            flash_attn_varlen_qkvpacked_func(flat, cu_seqlens, cu_seqlens[1], **options),
            flash_attn_varlen_func(
                flat[:, 0].detach(), k.detach(), v.detach(), *varlen_args, **options, block_table=table
            ),
        ]

    inputs = (
        randn_heads(BATCH, 4, 3, HEADS, requires_grad=True),
        make_cu_seqlens([4] * BATCH),
        make_int32([0], [1], [2]),
    )
    actual, expected = compile_fullgraph(call_every_function)(*inputs), call_every_function(*inputs)
    torch.testing.assert_close(actual, expected)
    losses = (sum(out.square().sum() for out, *_ in results) for results in (actual, expected))
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs[0]) for loss in losses))


def test_kvcache_compiles():
    assert_kvcache_matches(
        make_kvcache_args(**make_paged_args(), **make_rotary_tables(2), **OPTIONS["window"]),
        compile_fullgraph(flash_attn_with_kvcache, "aot_eager"),
    )


def test_a_growing_int_length_compiles_only_twice():
    function = compile_fullgraph(flash_attn_with_kvcache)
    for length in range(6, 10):
        overrides = CACHES["padded, cache_batch_idx"]() | OPTIONS["causal alibi"] | {"cache_seqlens": length}
        with torch.compiler.set_stance("default" if length < 8 else "fail_on_recompile"):
            assert_kvcache_matches(make_kvcache_args(1, 1, **overrides, **make_rotary_tables()), function)


def test_a_compiled_query_beyond_the_rotary_tables_is_nan():
    out = compile_fullgraph(flash_attn_with_kvcache)(
        **make_kvcache_args(seqlen_q=4, causal=True, **make_rotary_tables())
    )
    assert out.isnan().flatten(2).any(-1).nonzero().tolist() == [[2, 3]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpad_and_pad_round_trip(dtype):
    states, mask = randn_heads(3, 4, requires_grad=True), make_int32([0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]).to(dtype)
    tokens, indices, cu_seqlens, max_seqlen, seqused = unpad_input(states, mask)
    assert indices.tolist() == [1, 2, 8, 9, 11] and max_seqlen == 3
    torch.testing.assert_close((cu_seqlens, seqused), (make_int32(0, 2, 2, 5), make_int32(2, 0, 3)))
    assert all(
        torch.equal(tokens[start:end], states[b, mask[b] != 0]) for b, (start, end) in enumerate(pairwise(cu_seqlens))
    )
    assert torch.equal(index_first_axis(states.flatten(0, 1), indices), tokens)

    padded = pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, states * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded, states, states)[0], padded)

    unused = make_int32([0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]).to(dtype)
    _, indices, cu_seqlens, _, seqused = unpad_input(states, mask, unused)
    assert [indices.tolist(), cu_seqlens.tolist(), seqused.tolist()] == [
        [1, 2, 3, 4, 8, 9, 11],
        [0, 3, 4, 7],
        [2, 0, 3],
    ]

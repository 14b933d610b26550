"""The calls whose kernels are compiled: the 40 workloads, and a sample of the options, caches and gradients.

Their tensors are real but never accessed, so they cost no memory.
"""

import os
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import cann_bench
from cann_bench.backends.triton import backend
from cann_bench.backends.triton.portable.tiles import MAX_HEAD_DIMS, TileConfig
from cann_bench.bench.workloads import load_cases
from cann_bench.runtime import plan_cache, plans, tracing
from cann_bench.spec import scores
from cann_bench.spec.scores.expressions import RELATIVE_POSITION, make_aux_scalar, tanh

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
INT8, INT4 = torch.int8, torch.uint8


@contextmanager
def override_target(target):
    """Plan calls for `target`, with an empty plan cache."""
    with (
        mock.patch.object(backend, "get_target", lambda device: target),
        mock.patch.dict(plan_cache.cached_plans, clear=True),
    ):
        yield


def record_launches(call, target, portable_only=False):
    """Return each `KernelLaunch` that `call` makes on `target`, without running any."""
    launches = []
    with (
        mock.patch.dict(os.environ, CANN_BENCH_HOPPER="0" if portable_only else "1"),
        override_target(target),
        mock.patch.object(backend, "passes_self_check", return_value=True),
        mock.patch.object(backend, "bind_launch", lambda launch, device: lambda tensors: launches.append(launch)),
        mock.patch.object(
            plans, "trace_graph", lambda text, on_cpu: tracing.trace_graph(text, False)
        ),  # needs no Numba
        cann_bench.use_backend("triton"),
    ):
        call()
    return launches


def get_tile(kernel):
    """Return the `TileConfig` of `kernel`, with 1 for a block size that it does not have."""
    shape = [getattr(kernel.config, name, 1) for name in ("block_m", "block_n")]
    is_transposed = getattr(kernel.config, "row_axis", 0) == 1
    return TileConfig(*(reversed(shape) if is_transposed else shape), kernel.num_warps, kernel.num_stages)


def make_empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def make_int32(*shape):
    return make_empty(torch.int32, *shape)


def run_workload(case, v_is_k=False):
    def make_rows(length, heads, head_dim):
        middle_axes = (length, heads) if case.layout == "BSND" else (heads, length)
        return make_empty(case.dtype, case.batch, *middle_axes, head_dim)

    make_queries, make_keys = (
        partial(make_rows, case.q_len, case.q_heads),
        partial(make_rows, case.kv_len, case.kv_heads),
    )
    q, k, v = make_queries(case.head_dim), make_keys(case.head_dim), make_keys(case.head_dim)
    if case.op == "mha":
        return cann_bench.mha(q, k, v, case.scale, case.causal)
    inputs = q, make_queries(case.rope_dim), k, make_keys(case.rope_dim), k if v_is_k else v
    return cann_bench.mla(*inputs, case.kv_heads, case.scale, case.layout, case.causal)


def run_dense(
    dtype, head_dim, head_dim_v=None, rope_dim=0, q_len=1024, kv_len=1024, train=False, v_is_k=False, **options
):
    q, k, v = (
        make_empty(dtype, 4, q_len, 16, head_dim),
        make_empty(dtype, 4, kv_len, 4, head_dim),
        make_empty(dtype, 4, kv_len, 4, head_dim_v or head_dim),
    )
    if rope_dim:
        options |= {
            "q_rope": make_empty(dtype, 4, q_len, 16, rope_dim),
            "k_rope": make_empty(dtype, 4, kv_len, 4, rope_dim),
        }
    out = cann_bench.attention(q.requires_grad_(train), k, k if v_is_k else v, **options)
    if train:
        out.backward(torch.empty_like(out))


def run_every_option(dtype, head_dim, **sizes):
    options = {"softcap": 30.0, "window_size": (100, 5), "dropout_p": 0.1, "precise": True, "out_dtype": F32}
    tensors = {"alibi_slopes": make_empty(F32, 16), "sinks": make_empty(F32, 16), "q_offset": make_int32(4)}
    run_dense(
        dtype,
        head_dim,
        mask=make_empty(dtype, 1024, 1024).requires_grad_("train" in sizes),
        **options,
        **tensors,
        **sizes,
    )


def apply_every_operation(score):
    """Return a new score and its derivative, as a built-in score modification does."""
    t, weight = tanh(score / 2 + RELATIVE_POSITION / 100), make_aux_scalar("softcap")
    return score + weight / (2 - t), 1 + weight * (1 - t * t) / (2 * (2 - t) * (2 - t))


def run_every_operation():
    with mock.patch.dict(scores._BUILT_IN, softcap=apply_every_operation):
        run_dense(F16, 32, q_len=4, train=True, softcap=2.0, alibi_slopes=make_empty(F32, 16))


def run_document_mask():
    """Train with a block-sparse mask, and with biases whose gradients are summed per score, per key and per row."""
    document, by_distance = make_int32(1024), make_empty(BF16, 16, 2048).requires_grad_()
    gates = make_empty(F32, 4, 1024).requires_grad_()
    functions = {
        "mask_mod": lambda b, h, q, kv: (document[q] == document[kv]) & (q >= kv),
        "score_mod": lambda score, b, h, q, kv: score * gates[b, q] + gates[b, kv] + by_distance[h, q - kv],
    }
    run_dense(BF16, 64, train=True, **functions)


def run_every_user_operation():
    is_unmasked, words = make_empty(torch.bool, 4096), make_empty(torch.int64, 8)

    def score_mod(score, b, h, q, kv):
        bucket = ((q - kv).abs().log() / h.sqrt()).long()
        wave = kv.sin().floor() + q.cos().round() + kv.log2().erf()
        return score.exp() / 3 + torch.maximum(wave, wave.exp2()) + bucket.clamp(max=7)

    def mask_mod(b, h, q, kv):
        return is_unmasked[kv] ^ (kv // 48 % 3 == h) | ((words[b] << h) >> kv < q * 2**40)

    run_paged(F16, F16, 16, score_mod=score_mod, mask_mod=mask_mod)


def run_varlen_training(dtype, head_dim):
    q, k, v = (make_empty(dtype, 3000, 8, head_dim).requires_grad_() for _ in range(3))
    out = cann_bench.varlen_attention(q, k, v, make_int32(6), make_int32(6), causal=True)
    out.backward(torch.empty_like(out))


def run_paged(dtype, cache_dtype, page_size, q_shape=(8, 1), **options):
    k, v = (make_empty(cache_dtype, 64, page_size, 8, 128) for _ in range(2))
    cann_bench.paged_attention(
        make_empty(dtype, *q_shape, 32, 128),
        k,
        v,
        make_int32(8),
        make_int32(8, 4096 // page_size),
        causal=True,
        **options,
    )


def run_latent(dtype, cache_dtype, heads=128, **options):
    cache = make_empty(cache_dtype, 64, 64, 1, 512 if "k_rope" in options else 576)
    q = make_empty(dtype, 8, 2, heads, cache.shape[-1])
    cann_bench.paged_attention(q, cache, cache[..., :512], make_int32(8), make_int32(8, 128), causal=True, **options)


def run_odd_strides():
    q, k, v = (make_empty(F16, 2, 100, 4, 81)[..., 1::2] for _ in range(3))
    cann_bench.attention(q, k, v, mask=make_empty(torch.bool, 2, 1, 100, 100))


def append_paged_fp8():
    caches, new = [make_empty(FP8, 64, 16, 8, 128) for _ in range(2)], [make_empty(BF16, 100, 8, 128) for _ in range(2)]
    cann_bench.append_kv(
        *caches, *new, make_int32(4), make_int32(4, 16), cu_seqlens=make_int32(5), k_scale=make_empty(F32, 8)
    )


def append_latent():
    cann_bench.append_kv(
        make_empty(BF16, 4, 256, 1, 576), None, make_empty(BF16, 4, 1, 1, 576), None, make_empty(torch.int64, 4)
    )


def run_stored_scales(dtype, num_groups=4, q_len=1, **options):
    """Append and then read 8-bit keys with one scale a row, and 4-bit values with `num_groups`."""
    caches, new = (
        (make_empty(INT8, 64, 16, 8, 128), make_empty(INT4, 64, 16, 8, 64)),
        make_empty(dtype, 8, q_len, 8, 128),
    )
    scales = {"k_scale": make_empty(F32, 64, 16, 8, 1), "v_scale": make_empty(dtype, 64, 16, 8, num_groups)}
    cann_bench.append_kv(*caches, new, new, make_int32(8), make_int32(8, 256), **scales)
    q = make_empty(dtype, 8, q_len, 32, 128)
    cann_bench.paged_attention(q, *caches, make_int32(8), make_int32(8, 256), causal=True, **scales, **options)


def run_latent_656_bytes(heads=128, **options):
    fields = make_empty(torch.uint8, 64, 64, 1, 656).split([512, 16, 128], -1)
    cache, scales, k_rope = (field.view(dtype) for field, dtype in zip(fields, (FP8, F32, BF16), strict=True))
    q, q_rope = make_empty(BF16, 8, 2, heads, 576).split([512, 64], -1)
    options |= {"q_rope": q_rope, "k_rope": k_rope, "k_scale": scales}
    cann_bench.paged_attention(q, cache, cache, make_int32(8), make_int32(8, 128), causal=True, **options)


class TileTableEntry(NamedTuple):
    """An entry of a target's tile table."""

    kind: str
    head_dim: int
    is_float32: bool

    def __call__(self):
        """Run a call whose plan uses this entry."""
        rope_dim = max(self.head_dim - 512, 0)
        run_dense(
            F32 if self.is_float32 else BF16,
            self.head_dim - rope_dim,
            rope_dim=rope_dim,
            causal=True,
            **_OPTIONS_BY_KIND[self.kind],
        )


_OPTIONS_BY_KIND = {
    "decode": {"q_len": 1},
    "prefill_small": {"kv_len": 256},
    "latent": {"kv_len": 256, "v_is_k": True},
    "prefill_large": {},
    "precise": {"precise": True},
    "backward": {"train": True},
}
ENTRIES = {
    f"{kind}-{head_dim}{'-float32' * is_float32}": TileTableEntry(kind, head_dim, is_float32)
    for is_float32 in (False, True)
    for head_dim in reversed(MAX_HEAD_DIMS)
    for kind in _OPTIONS_BY_KIND
}

WORKLOADS = {case.name: partial(run_workload, case) for case in load_cases("cann")}
WORKLOADS |= {
    f"{case.name}-v-is-k": partial(run_workload, case, True) for case in load_cases("cann") if case.op == "mla"
}

# Calls that are as performance-critical as the workloads.
COMMON = {
    "prefill": partial(run_dense, F16, 128, causal=True),
    "prefill-64": partial(run_dense, BF16, 64, causal=True),
    "prefill-192": partial(run_dense, BF16, 192, head_dim_v=128, causal=True),
    "paged-decode": partial(run_paged, BF16, BF16, 16),
    "paged-fp8": partial(run_paged, BF16, FP8, 128, k_scale=0.5),
    "paged-mixed": partial(run_paged, F16, F16, 16, (600,), cu_seqlens_q=make_int32(9)),
    "latent": partial(run_latent, BF16, BF16),
    "packed-training": partial(run_varlen_training, BF16, 128),
    "append-paged-fp8": append_paged_fp8,
    "append-latent": append_latent,
}

VARIANTS = {
    "every-option": partial(run_every_option, F16, 72, rope_dim=16, train=True),
    "every-operation": run_every_operation,
    "documents": run_document_mask,
    "every-user-operation": run_every_user_operation,
    "key-bias": partial(run_dense, BF16, 64, train=True, mask=make_empty(F32, 1024).requires_grad_()),
    "full-bias": partial(
        run_dense, BF16, 64, q_len=4, train=True, mask=make_empty(F32, 4, 16, 4, 1024).requires_grad_()
    ),
    "odd-strides": run_odd_strides,
    "top-k-fp8": partial(
        run_latent,
        BF16,
        FP8,
        q_rope=make_empty(BF16, 8, 2, 128, 64),
        k_rope=make_empty(BF16, 64, 64, 1, 64),
        indices=make_int32(8, 2, 2048),
    ),
    "stored-scales": partial(run_stored_scales, F16),
    "latent-656-bytes": run_latent_656_bytes,
    "max-head-dim": partial(run_dense, BF16, 512, rope_dim=128, train=True, precise=True),
    "max-head-dim-float32": partial(run_dense, F32, 512, rope_dim=128, train=True),
    "float32": partial(run_dense, F32, 128, causal=True),
}

CALLS = WORKLOADS | COMMON | VARIANTS

"""A call of each public function, at any size, for the tests of PyTorch's tracers and modes."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import cann_bench
from cann_bench import scaled_dot_product_attention as sdpa

HEADS, KV_HEADS, HEAD_DIM, ROPE_DIM, PAGE_SIZE = 4, 2, 16, 8, 8


class Call(NamedTuple):
    function: Callable
    axes: tuple  # of each argument: sizes, with "b", "s" and "t" for those that vary; or a function of those three
    differentiable: bool = True
    device: torch.device | str = "cpu"

    def make_inputs(self, b=3, s=5, t=11, requires_grad=False):
        torch.manual_seed(s)
        sizes = {"b": b, "s": s, "t": t}
        return tuple(
            axes(b, s, t).to(self.device)
            if callable(axes)
            else torch.randn([sizes.get(axis, axis) for axis in axes], device=self.device, requires_grad=requires_grad)
            for axes in self.axes
        )


Q, KV, FULL_KV = ("b", "s", HEADS, HEAD_DIM), ("b", "t", KV_HEADS, HEAD_DIM), ("b", "t", HEADS, HEAD_DIM)
Q_ROPE, K_ROPE = ("b", "s", HEADS, ROPE_DIM), ("b", "t", KV_HEADS, ROPE_DIM)
NEW_KV, PAGES = ("b", "s", KV_HEADS, HEAD_DIM), (40, PAGE_SIZE, KV_HEADS, HEAD_DIM)
MLA = (Q, Q_ROPE, KV, K_ROPE)


def make_positions(b, s, t):
    return torch.arange(b) % (t - s)


def make_block_table(b, s, t):
    return torch.randperm(PAGES[0])[: b * 6].view(b, 6)


def call_with_options(q, q_rope, k, k_rope, v, mask, sinks, offsets):
    slopes = torch.linspace(0.1, 0.4, HEADS, device=q.device)
    options = {"softcap": 5.0, "window_size": (6, 2), "softmax_scale": 0.3, "alibi_slopes": slopes, "return_lse": True}
    return cann_bench.attention(
        q, k, v, q_rope=q_rope, k_rope=k_rope, mask=mask, sinks=sinks, q_offset=offsets, **options
    )


def call_with_options_from_sizes(q, k, v):
    seqlen_q, seqlen_k = q.shape[1], k.shape[1]
    options = {
        "q_offset": seqlen_k - seqlen_q - 1,
        "window_size": (seqlen_k // 2, 0),
        "softmax_scale": q.shape[3] ** -0.5,
    }
    return cann_bench.attention(q, k, v, **options)


def call_with_out(q, k, v, out):
    cann_bench.attention(q, k, v, causal=True, out=out)
    return out + 1


def call_varlen(q, k, v):
    starts = torch.arange(q.shape[0] + 1, device=q.device)
    seqlen_q, seqlen_k = q.shape[1], k.shape[1]
    rows = (t.flatten(0, 1) for t in (q, k, v))
    return cann_bench.varlen_attention(*rows, starts * seqlen_q, starts * seqlen_k, seqlen_q, seqlen_k, causal=True)


def append_and_attend(q, k, v, k_cache, v_cache, starts, block_table=None):
    cann_bench.append_kv(k_cache, v_cache, k, v, starts, block_table)
    return cann_bench.paged_attention(q, k_cache, v_cache, starts + k.shape[1], block_table, causal=True)


def append_and_attend_latent(q, latent, cache, starts, block_table):
    cann_bench.append_kv(cache, None, latent, None, starts, block_table, k_scale=0.5)
    return cann_bench.paged_attention(q, cache, cache[..., :ROPE_DIM], starts + q.shape[1], block_table, k_scale=0.5)


def append_and_attend_quantized(q, k, v, k_cache, v_cache, k_scale, v_scale, starts, block_table):
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    cann_bench.append_kv(k_cache, v_cache, k, v, starts, block_table, **scales)
    return cann_bench.paged_attention(q, k_cache, v_cache, starts + q.shape[1], block_table, **scales)


def call_sparse(q, k_cache, v_cache, indices):
    lengths = torch.full(q.shape[:1], k_cache.shape[1], device=q.device)
    return cann_bench.paged_attention(q, k_cache, v_cache, lengths, indices=indices, return_lse=True)


def call_and_merge(q, k, v, other_k, other_v):
    partials = [
        cann_bench.attention(q, *kv, return_lse=True, out_dtype=torch.float32) for kv in ((k, v), (other_k, other_v))
    ]
    return cann_bench.merge_states([out for out, _ in partials], [lse for _, lse in partials])


def call_sdpa_transposed(q, k, v, mask):
    out = sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, enable_gqa=True)
    return out.transpose(1, 2).view(*q.shape[:2], HEADS * HEAD_DIM)


CALLS = {
    "mha": Call(lambda q, k, v: cann_bench.mha(q, k, v, is_causal=True), (Q, FULL_KV, FULL_KV)),
    "mla": Call(lambda q, q_rope, k, k_rope: cann_bench.mla(q, q_rope, k, k_rope, k, KV_HEADS), MLA),
    "ops.mha": Call(lambda *tensors: torch.ops.cann_bench.mha(*tensors, 0.2), (Q, FULL_KV, FULL_KV)),
    "ops.mla": Call(lambda *tensors: torch.ops.cann_bench.mla(*tensors, KV_HEADS), (*MLA, KV)),
    "options": Call(call_with_options, (*MLA, KV, ("b", 1, "s", "t"), (HEADS,), make_positions)),
    "options from sizes": Call(call_with_options_from_sizes, (Q, KV, KV)),
    "dropout": Call(lambda q, k, v: cann_bench.attention(q, k, v, dropout_p=0.3), (Q, KV, KV)),
    "out": Call(call_with_out, (Q, KV, KV, Q), differentiable=False),
    "varlen": Call(call_varlen, (Q, KV, KV)),
    "dense cache": Call(append_and_attend, (Q, NEW_KV, NEW_KV, KV, KV, make_positions), differentiable=False),
    "paged cache": Call(
        append_and_attend, (Q, NEW_KV, NEW_KV, PAGES, PAGES, make_positions, make_block_table), differentiable=False
    ),
    "float8 latent cache": Call(
        append_and_attend_latent,
        (Q, NEW_KV, lambda *_: torch.randn(PAGES).to(torch.float8_e4m3fn), make_positions, make_block_table),
        differentiable=False,
    ),
    "stored scales": Call(
        append_and_attend_quantized,
        (
            Q,
            NEW_KV,
            NEW_KV,
            lambda *_: torch.randint(-3, 4, PAGES, dtype=torch.int8),
            lambda *_: torch.randint(256, (*PAGES[:-1], HEAD_DIM // 2), dtype=torch.uint8),
            *[(*PAGES[:-1], 2)] * 2,
            make_positions,
            make_block_table,
        ),
        differentiable=False,
    ),
    "sparse": Call(call_sparse, (Q, KV, KV, lambda b, s, t: torch.randint(-1, t, (b, s, 2))), differentiable=False),
    "merge": Call(call_and_merge, (Q, KV, KV, NEW_KV, NEW_KV)),
    "sdpa": Call(
        lambda q, k, v: sdpa(q, k, v, is_causal=True), (("b", HEADS, "s", HEAD_DIM), *[("b", HEADS, "t", HEAD_DIM)] * 2)
    ),
    "sdpa transposed": Call(call_sdpa_transposed, (Q, KV, KV, ("s", "t"))),
    "sdpa broadcast": Call(
        sdpa, (("b", 2, HEADS, "s", HEAD_DIM), (HEADS, "t", HEAD_DIM), ("t", HEAD_DIM), ("b", 1, 1, 1, "t"))
    ),
}

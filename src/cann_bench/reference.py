"""The reference implementation in float64, for tests and benchmarks. No public function calls it.

Each function takes the arguments of the public one of the same name and returns a differentiable float64 `(out, lse)`.
For dropout, call it with the generator state that the real call had.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cann_bench.runtime.composite import apply_built_in_score_mod
from cann_bench.spec import dropout
from cann_bench.spec.formats import FORMATS, INT4, get_unpacked_width
from cann_bench.spec.scores import BUILT_IN_OPTIONS
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.scores.replay import evaluate_broadcast
from cann_bench.spec.window import UNBOUNDED

OutAndLse = tuple[Tensor, Tensor]
_IGNORED_OPTIONS = ("precise", "out", "out_dtype", "return_lse", "max_seqlen_q", "max_seqlen_k")


def attention(q: Tensor, k: Tensor, v: Tensor, *, k_rope: Tensor | None = None, **options: Any) -> OutAndLse:
    sequences = [(_concat_rope(k[b], None if k_rope is None else k_rope[b]), v[b].double()) for b in range(len(q))]
    return _attend_batch(q, sequences, v.shape[-1], **options)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> OutAndLse:
    keys, values = _concat_rope(k, options.pop("k_rope", None)), v.double()
    sequences = [(keys[start:end], values[start:end]) for start, end in pairwise(cu_seqlens_k.tolist())]
    return _attend_batch(q, sequences, v.shape[-1], cu_seqlens_q=cu_seqlens_q, **options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor,
    block_table: Tensor | None = None,
    *,
    k_rope: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
    **options: Any,
) -> OutAndLse:
    cu_seqlens_q = options.get("cu_seqlens_q")
    batch_size = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    seqlens_k = torch.as_tensor(cache_seqlens).expand(batch_size).tolist()

    def gather_tokens(cache: Tensor, b: int) -> Tensor:
        positions = torch.arange(seqlens_k[b], device=q.device)
        if block_table is None:
            return cache[b, positions]
        return cache[block_table[b, positions // cache.shape[1]].long(), positions % cache.shape[1]]

    def read_cache(cache: Tensor, b: int, scale: float | Tensor, scaled_width: int = 0) -> Tensor:
        """Return sequence `b` of `cache`, dequantized. Stored scales span `scaled_width` columns, by default all."""
        rows = gather_tokens(cache, b)
        if cache.dtype not in FORMATS or not FORMATS[cache.dtype].is_quantized:
            return rows.double()
        if cache.dtype == INT4.dtype:
            rows = torch.stack([rows & 15, rows >> 4], -1).flatten(-2).double() + INT4.min_value
        if not isinstance(scale, Tensor) or scale.ndim <= 1:
            return rows.double() * torch.as_tensor(scale, dtype=torch.float64, device=q.device).reshape(-1, 1)
        group_size = (scaled_width or rows.shape[-1]) // scale.shape[-1]
        return rows.double() * gather_tokens(scale, b).double().repeat_interleave(group_size, -1)[..., : rows.shape[-1]]

    v_scale, v_width = (k_scale, get_unpacked_width(k_cache)) if v_scale is None else (v_scale, 0)
    ropes = [None if k_rope is None else read_cache(k_rope, b, k_scale) for b in range(batch_size)]
    keys = [_concat_rope(read_cache(k_cache, b, k_scale), rope) for b, rope in enumerate(ropes)]
    sequences = [(k, read_cache(v_cache, b, v_scale, v_width)) for b, k in enumerate(keys)]
    return _attend_batch(q, sequences, get_unpacked_width(v_cache), **options)


def _concat_rope(nope: Tensor, rope: Tensor | None) -> Tensor:
    return nope.double() if rope is None else torch.cat([nope.double(), rope.double()], -1)


def _attend_batch(
    q: Tensor,
    sequences: list[tuple[Tensor, Tensor]],
    head_dim_v: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    q_rope: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | None = None,
    indices: Tensor | None = None,
    dropout_p: float = 0.0,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> OutAndLse:
    """Return `(out, lse)` for the `(k, v)` pairs in `sequences`, slicing the other arguments for each."""
    options = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
    built_in = {name: options.pop(name, None) for name in BUILT_IN_OPTIONS}
    queries, batch_size, num_heads = _concat_rope(q, q_rope), len(sequences), q.shape[-2]
    enabled = {n: x.expand(batch_size, num_heads)[..., None, None] for n, x in built_in.items() if torch.is_tensor(x)}
    enabled |= {name: x for name, x in built_in.items() if name not in enabled and x is not None and x > 0}
    functions = Recording(q.device, score_mod, mask_mod)
    seed = int(dropout.draw_seed(q.device)) if dropout_p > 0 else 0
    out, lse = queries.new_zeros(*q.shape[:-1], head_dim_v), queries.new_full(q.shape[:-1], -torch.inf)
    for b, (k, v) in enumerate(sequences):
        rows = b if cu_seqlens_q is None else slice(int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1]))
        shape = (num_heads, len(queries[rows]), len(k))
        sliced_mask = mask if mask is None or mask.ndim == 0 else mask[..., : len(k)]
        out[rows], lse[rows] = _attend_sequence(
            queries[rows],
            k,
            v,
            q_offset=int(q_offset.expand(batch_size)[b]) if isinstance(q_offset, Tensor) else q_offset,
            score_options={name: x[b] if isinstance(x, Tensor) else x for name, x in enabled.items()},
            functions=partial(_apply_user_mods, functions, b),
            mask=None if sliced_mask is None else sliced_mask.expand(batch_size, *shape)[b],
            indices=None if indices is None else indices[rows],
            dropout_factors=_compute_dropout_factors(seed, b, shape, dropout_p).to(q.device) if dropout_p > 0 else None,
            **options,
        )
    return out, lse.transpose(-1, -2)


def _compute_dropout_factors(seed: int, batch_idx: int, shape: tuple[int, int, int], dropout_p: float) -> Tensor:
    """Return the `[N,S,T]` factors by which dropout multiplies the probabilities."""
    bits = np.full((1, 1, 1), seed, np.uint32)
    for counter in (np.full(1, batch_idx), *np.indices(shape, sparse=True)):
        bits = dropout.mix_counter(bits, counter.astype(np.uint32))
    return torch.from_numpy((bits >= dropout.get_threshold(dropout_p)) * dropout.get_scale(dropout_p))


def _apply_user_mods(functions: Recording, batch_idx: int, scores: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """Evaluate score_mod and mask_mod with PyTorch's ops, independently of tracing and of the back ends."""
    head_idx, kv_idx = (torch.arange(count, device=scores.device) for count in scores.shape[::2])
    inputs = scores, head_idx.new_full((), batch_idx), head_idx[:, None, None], positions[:, None], kv_idx
    return evaluate_broadcast(functions.text, functions.integers, functions.floats, functions.captured, inputs)


def _attend_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_offset: int | None,
    mask: Tensor | None,
    indices: Tensor | None,
    dropout_factors: Tensor | None,
    score_options: dict[str, Any],
    functions: Callable[[Tensor, Tensor], dict[str, Tensor]],
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    sinks: Tensor | None = None,
) -> OutAndLse:
    """Return out `[S,N,E]` and lse `[S,N]` for q `[S,N,D]`, k `[T,H,D]` and v `[T,H,E]`."""
    (seqlen_q, num_heads, head_dim), (seqlen_k, num_kv_heads, _) = q.shape, k.shape
    gqa_shape = (num_kv_heads, num_heads // max(num_kv_heads, 1))
    scale = max(head_dim, 1) ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("shgw,thw->hgst", q.unflatten(1, gqa_shape), k).flatten(0, 1) * scale
    positions = torch.arange(seqlen_q, device=q.device) + (seqlen_k - seqlen_q if q_offset is None else q_offset)
    relative_positions = torch.arange(seqlen_k, device=q.device) - positions[:, None]

    is_masked = (relative_positions > 0) & causal
    left, right = (min(size, UNBOUNDED) for size in window_size)
    if left >= 0:
        is_masked = is_masked | (relative_positions < -left)
    if right >= 0:
        is_masked = is_masked | (relative_positions > right)
    scores = apply_built_in_score_mod(score_options, scores, relative_positions)
    results = functions(scores, positions)
    scores = results.get("score_mod", scores).expand_as(scores)
    if "mask_mod" in results:
        is_masked = is_masked | ~results["mask_mod"]
    if mask is not None and mask.dtype == torch.bool:
        is_masked = is_masked | ~mask
    elif mask is not None:
        scores, is_masked = scores + mask.double(), is_masked | (mask == -torch.inf)
    if indices is not None:
        counts = q.new_zeros(seqlen_q, seqlen_k + 1).scatter_add(1, indices.long() + 1, q.new_ones(indices.shape))
        scores, is_masked = scores + counts[:, 1:].log(), is_masked | (counts[:, 1:] == 0)

    sink = q.new_full((num_heads,), -torch.inf) if sinks is None else sinks.double()
    sink_logits = sink[:, None, None].expand(num_heads, seqlen_q, 1)
    logits = torch.cat([scores.masked_fill(is_masked, -torch.inf), sink_logits], -1)
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    has_inf_sink = (sink == torch.inf)[:, None, None]  # it takes all the probability
    logits = logits.masked_fill(is_empty | has_inf_sink, 0.0)
    probs = logits.softmax(-1).masked_fill(is_empty | has_inf_sink, 0.0)[..., :-1]
    if dropout_factors is not None:
        probs = probs * dropout_factors
    out = torch.einsum("hgst,the->shge", probs.unflatten(0, gqa_shape), v).flatten(1, 2)
    row_max = logits.amax(-1).detach()  # otherwise the gradient loses log(row_sum) under a bias of finfo.min
    lse = ((logits - row_max[..., None]).logsumexp(-1) + row_max).masked_fill(is_empty[..., 0], -torch.inf)
    return out, torch.where(has_inf_sink[..., 0], sink[:, None], lse).T

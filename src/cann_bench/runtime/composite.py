"""A dense call in standard PyTorch ops, for the ONNX exporters and for the derivatives that no kernel computes.

An exported graph must hold for any batch and lengths, so nothing here branches on those.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from cann_bench.spec import dropout
from cann_bench.spec.problem import Problem
from cann_bench.spec.scores import BUILT_IN_OPTIONS, compose_built_in_score_mod
from cann_bench.spec.scores.expressions import ARITHMETIC, RELATIVE_POSITION, SCORE, lower_expression
from cann_bench.spec.scores.replay import evaluate_broadcast
from cann_bench.spec.tensors import CAPTURED, QKV_INPUTS, Tensors
from cann_bench.spec.window import iter_window_masks


def is_dense(problem: Problem, tensors: Tensors) -> bool:
    """Return whether shapes alone determine each query's keys: the call is neither varlen, cached nor sparse."""
    return not (problem.is_varlen or "cache_seqlens" in tensors or "indices" in tensors)


def compute_attention(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """Return the contiguous output and the LSE of `problem`. It computes in float32 and rounds once."""
    settings = problem.settings
    qkv = {name: tensors[name].float() for name in QKV_INPUTS if name in tensors}
    if not settings.heads_first:
        qkv = {name: tensor.transpose(1, 2) for name, tensor in qkv.items()}
    qk = _matmul_gqa(problem, qkv["q"], qkv["k"].transpose(2, 3))
    if "q_rope" in qkv:
        qk = qk + _matmul_gqa(problem, qkv["q_rope"], qkv["k_rope"].transpose(2, 3))

    positions = _compute_query_positions(problem, tensors)
    key_positions = torch.arange(problem.seqlen_k, device=qk.device)
    options = {name: x for name in BUILT_IN_OPTIONS if (x := getattr(settings, name, 0))}
    options |= {n: tensors[n].reshape(-1, problem.num_q_heads, 1, 1) for n in BUILT_IN_OPTIONS if n in tensors}
    scores = apply_built_in_score_mod(options, qk * problem.softmax_scale, key_positions - positions)
    masks = list(iter_window_masks(settings.window, positions, key_positions))
    if settings.functions:
        results = _apply_user_mods(problem, tensors, scores, positions, key_positions)
        scores = results.get("score_mod", scores).expand_as(scores)
        masks += [~results["mask_mod"].expand_as(scores)] if "mask_mod" in results else []
        masks += [scores == -torch.inf] if "score_mod" in results else []
    if "mask" in tensors:
        mask = tensors["mask"][(None,) * (4 - tensors["mask"].ndim)]
        if mask.dtype == torch.bool:
            masks.append(~mask)
        else:
            scores = scores + mask.float()
            masks.append(mask.float() == -torch.inf)

    # A softmax over nothing but -inf, or with a +inf, has NaN derivatives. Such rows get finite scores instead, and
    # their results are overwritten afterwards.
    sinks = tensors["sinks"].float().reshape(1, -1, 1, 1) if "sinks" in tensors else None
    zero_rows = [] if sinks is None else [sinks == torch.inf]
    if masks:
        is_masked = reduce(operator.or_, masks)
        zero_rows.append(is_masked.all(3, keepdim=True))
        scores = torch.where(is_masked, torch.where(zero_rows[-1], 0.0, -torch.inf).float(), scores)
    if sinks is None:
        probs = scores.softmax(3)
    else:
        sink_scores = sinks.masked_fill(sinks == torch.inf, 0.0).expand(problem.batch_size, -1, problem.seqlen_q, 1)
        scores = torch.cat([sink_scores, scores], 3)
        probs = scores.softmax(3)[:, :, :, 1:]
    if settings.dropout_p > 0:
        keep_mask = _compute_keep_mask(tensors["seed"], probs.shape, settings.dropout_p)
        probs = probs * keep_mask * dropout.get_scale(settings.dropout_p)

    out, lse = _matmul_gqa(problem, probs, qkv["v"]), scores.logsumexp(3, keepdim=True)
    for is_zero_row in zero_rows:
        out = out.masked_fill(is_zero_row, 0.0)
        lse = torch.where(is_zero_row, -torch.inf if sinks is None else sinks, lse)
    out = (out if settings.heads_first else out.transpose(1, 2)).to(problem.out_dtype).contiguous()
    return out, lse.squeeze(3)


def _matmul_gqa(problem: Problem, x: Tensor, kv: Tensor) -> Tensor:
    """Return `x @ kv` for `[B,N,S,X]` and `[B,H,X,Y]`. Query heads are packed into rows, so no KV head is copied."""
    if problem.q_heads_per_kv_head == 1:
        return x @ kv
    row_count = problem.q_heads_per_kv_head * problem.seqlen_q
    packed = x.reshape(problem.batch_size, problem.num_kv_heads, row_count, x.shape[3])
    return (packed @ kv).reshape(problem.batch_size, problem.num_q_heads, problem.seqlen_q, kv.shape[3])


def _compute_query_positions(problem: Problem, tensors: Tensors) -> Tensor:
    """Return the queries' positions as `[B,1,S,1]`, or as `[1,1,S,1]` if all sequences share them."""
    indices = torch.arange(problem.seqlen_q, device=tensors["q"].device).reshape(1, 1, -1, 1)
    if "q_offsets" in tensors:
        return indices + tensors["q_offsets"].long().reshape(-1, 1, 1, 1)
    offset = problem.settings.q_offset
    return indices + (problem.seqlen_k - problem.seqlen_q if offset is None else offset)


def apply_built_in_score_mod(options: dict[str, Any], scores: Tensor, relative_positions: Tensor) -> Tensor:
    """Return `scores` after the `BUILT_IN_OPTIONS` in `options`, whose tensors must broadcast with `scores`."""
    operations: dict[str, Any] = ARITHMETIC | {
        "constant": lambda node: node.argument,
        "aux_scalar": lambda node: options[node.argument],
        "load_per_head": lambda node: options[node.argument].to(scores.dtype),
        "tanh": torch.tanh,
    }
    inputs = {SCORE: scores, RELATIVE_POSITION: relative_positions.to(scores.dtype)}
    return lower_expression(compose_built_in_score_mod(options).score, operations, inputs)


def _apply_user_mods(
    problem: Problem, tensors: Tensors, scores: Tensor, positions: Tensor, key_positions: Tensor
) -> dict[str, Tensor]:
    settings, captured = problem.settings, [tensors[name] for name in CAPTURED if name in tensors]
    batch_idx = torch.arange(problem.batch_size, device=scores.device).reshape(-1, 1, 1, 1)
    head_idx = torch.arange(problem.num_q_heads, device=scores.device).reshape(-1, 1, 1)
    inputs = scores, batch_idx, head_idx, positions, key_positions
    return evaluate_broadcast(settings.functions, settings.integers, settings.floats, captured, inputs)


def _compute_keep_mask(seed: Tensor, shape: torch.Size, dropout_p: float) -> Tensor:
    """Return which probabilities of `shape`, `[B,N,S,T]`, the kernels' dropout keeps under `seed`."""
    state = _Uint32(seed.long().reshape(()))
    for size in shape:
        state = dropout.mix_counter(_Uint32(state.bits[..., None]), _Uint32(torch.arange(size, device=seed.device)))
    return state.bits >= dropout.get_threshold(dropout_p)


@dataclass
class _Uint32:
    """Unsigned 32-bit values in an int64 tensor, since `torch.uint32` lacks arithmetic on some devices."""

    bits: Tensor

    def __xor__(self, other: "_Uint32") -> "_Uint32":
        return _Uint32(self.bits ^ other.bits)

    def __mul__(self, factor: int) -> "_Uint32":
        return _Uint32((self.bits * factor) & 0xFFFFFFFF)

    def __rshift__(self, bit_count: int) -> "_Uint32":
        return _Uint32(self.bits >> bit_count)

"""A drop-in replacement for PyTorch's `flex_attention`."""

from typing import Any

import torch
from torch import Tensor

from cann_bench.api.block_masks import convert_block_mask
from cann_bench.api.functions import MaskMod, ScoreMod, run_attention_with_mods
from cann_bench.runtime import autocast
from cann_bench.runtime.internals import may_autocast
from cann_bench.spec.arguments import TensorValidator, check_bool, check_float
from cann_bench.spec.formats import FLOAT_DTYPES
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem

_LABELS = {"q": "query", "k": "key", "v": "value"}
_INVERSE_TEMPERATURE = 2.0**60  # the LSE of scores scaled by this equals their maximum, to the last bit


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Compute `torch.nn.attention.flex_attention.flex_attention` with fused kernels, without `torch.compile`.

    Args:
        query: `[B,N,S,D]`, in float16, bfloat16 or float32.
        key: `[B,H,T,D]`, or with a batch size of 1 to broadcast. A narrower float, such as float8, is copied into the
            query's dtype.
        value: `[B,H,T,E]`, likewise.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns the new score. Both indices count from 0.
        block_mask: PyTorch's `BlockMask`, with blocks for each query head, for each KV head or for all.
        scale: Multiplies the scores. None is `1/sqrt(D)`.
        enable_gqa: Lets H be any divisor of N.
        return_lse: Also return each row's natural-log sum of exponentials, float32 `[B,N,S]`.
        kernel_options: Ignored, since they tune PyTorch's own kernels.
        return_aux: PyTorch's `AuxRequest`, to also return an `AuxOutput`.

    Returns:
        `[B,N,S,E]`, with the heads and tokens transposed in memory if the query's are. A fully masked row is zero.
    """
    tensors = _prepare_inputs({"q": query, "k": key, "v": value}, enable_gqa)
    if check_bool("return_lse", return_lse) and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, not both")
    mask_mod = None if block_mask is None else convert_block_mask(block_mask, query, key)
    with_lse = bool(return_lse or (return_aux is not None and (return_aux.lse or return_aux.max_scores)))
    out, lse = run_attention_with_mods(score_mod, mask_mod, _build_flex_problem, dict(tensors), scale, with_lse)
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput  # slow to import, but the caller already has

    max_scores = _compute_max_scores(tensors, score_mod, mask_mod, scale, lse) if return_aux.max_scores else None
    return out, AuxOutput(lse if return_aux.lse else None, max_scores)


def _prepare_inputs(tensors: Tensors, enable_gqa: bool) -> Tensors:
    TensorValidator(tensors, _LABELS)
    for name, tensor in tensors.items():
        if tensor.ndim != 4:
            raise ValueError(f"{_LABELS[name]} must have 4 dimensions [B,N,S,D], got shape {list(tensor.shape)}")
    (batch_size, num_q_heads, _, _), num_kv_heads = tensors["q"].shape, tensors["k"].shape[1]
    if num_q_heads != num_kv_heads and not check_bool("enable_gqa", enable_gqa):
        raise ValueError(
            f"query has {num_q_heads} heads and key has {num_kv_heads}: grouped heads need enable_gqa=True"
        )
    if may_autocast():  # first, so that nothing is widened to a dtype that autocast replaces
        tensors = autocast.cast_inputs(tensors)
    tensors = {name: _upcast_float(tensor, tensors["q"].dtype) for name, tensor in tensors.items()}
    return {key: x.expand(batch_size, -1, -1, -1) if x.shape[0] == 1 != batch_size else x for key, x in tensors.items()}


def _upcast_float(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` in `dtype` if it is a narrower float. As in PyTorch, float8 elements have no scale."""
    is_narrower = tensor.is_floating_point() and dtype in FLOAT_DTYPES and tensor.dtype.itemsize < dtype.itemsize
    return tensor.to(dtype) if is_narrower else tensor


def _build_flex_problem(tensors: Tensors, scale: float | None, with_lse: bool) -> Problem:
    scale = None if scale is None else check_float("scale", scale)
    settings = Settings(scale, q_offset=0, return_lse=with_lse, heads_first=True)
    return build_problem(tensors, settings, _LABELS).match_layout(tensors["q"])


def _compute_max_scores(
    tensors: Tensors, score_mod: ScoreMod | None, mask_mod: MaskMod | None, scale: float | None, lse: Any
) -> Tensor:
    """Return each row's maximum score, from a second pass without values. As in PyTorch, it has no gradient."""

    def scale_score(score: Tensor, *indices: Tensor) -> Tensor:
        return (score if score_mod is None else score_mod(score, *indices)) * _INVERSE_TEMPERATURE

    with torch.no_grad():
        inputs = tensors | {"v": tensors["v"][..., :0]}
        scaled_lse: Any = run_attention_with_mods(scale_score, mask_mod, _build_flex_problem, inputs, scale, True)[1]
        # A maximum that overflows when scaled is so large that it equals `lse`.
        return torch.where(scaled_lse.isfinite(), scaled_lse / _INVERSE_TEMPERATURE, lse)

"""PyTorch's `scaled_dot_product_attention`, on our kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled  # despite the name, it also applies to CPUs
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from cann_bench.runtime.calls import run_attention
from cann_bench.runtime.internals import is_exporting, may_autocast
from cann_bench.spec.arguments import TensorValidator, check_bool, check_float
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem
from cann_bench.spec.window import CAUSAL, FULL_WINDOW

_LABELS = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: `[...,N,S,D]`, in float16, bfloat16 or float32. The axes before the last two broadcast.
        key: `[...,H,T,D]`.
        value: `[...,H,T,E]`.
        attn_mask: Bool (False is masked) or additive, broadcast to `[...,N,S,T]`; or a `CausalBias`.
        dropout_p: The fraction of attention probabilities to drop, whether or not a model is training.
        is_causal: Query i attends to key j only if `j <= i`: top-left aligned, unlike `attention`'s `causal`.
        scale: Multiplies the scores. None is `1/sqrt(D)`.
        enable_gqa: Lets H be any divisor of N.

    Returns:
        `[...,N,S,E]`: contiguous, or with the heads and tokens transposed in memory if the query's are.
    """
    if isinstance(query, Proxy) or isinstance(key, Proxy) or isinstance(value, Proxy) or isinstance(attn_mask, Proxy):
        # `torch.fx.symbolic_trace` knows no shapes, so it records the call as one node, as it does PyTorch's.
        operands = query, key, value, attn_mask
        return handle_torch_function(
            scaled_dot_product_attention, operands, *operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    tensors = {"q": query, "k": key, "v": value}
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):
        scale, dropout_p = _unwrap_scalar(scale), _unwrap_scalar(dropout_p)
    q_offset: int | None = 0
    if attn_mask is not None:
        if type(attn_mask).__name__ == "CausalBias":  # by name, since its module takes a second to import
            is_causal, q_offset = True, _get_causal_offset(attn_mask, is_causal)
        else:
            tensors["mask"] = attn_mask
    try:
        q, k, v = query.shape, key.shape, value.shape
    except (AttributeError, RuntimeError):  # not a dense tensor: validation reports it
        q = k = v = torch.Size()

    # A caller may modify in place whatever PyTorch's own function does not save for its backward pass. Its unfused
    # kernel saves neither its inputs nor its output, and its fused ones save a converted copy of some masks.
    is_unfused = False
    if _is_training(tensors):
        is_unfused = not pytorch_would_fuse(query, key, value, tensors.get("mask"), dropout_p, enable_gqa)
        if is_unfused:
            tensors = {name: _copy_input(tensor) for name, tensor in tensors.items()}
        elif "mask" in tensors and _pytorch_would_convert(tensors["mask"]):
            tensors["mask"] = _copy_input(tensors["mask"])

    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
        out = run_attention(build_sdpa_problem, tensors, dropout_p, is_causal, q_offset, scale, True)[0]
    else:
        tensors, batch_shape = _broadcast_inputs(tensors, enable_gqa)
        out = run_attention(build_sdpa_problem, tensors, dropout_p, is_causal, q_offset, scale, len(batch_shape) > 1)[0]
        out = out.view(*batch_shape, *out.shape[2:])
    return out.clone() if is_unfused else out


def pytorch_would_fuse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, enable_gqa: bool
) -> bool:
    """Return whether PyTorch's own function would run a fused kernel on these arguments."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])):
        return False
    if not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        return False
    if not query.is_cpu:
        return True
    is_enabled = is_dynamo_compiling() or flash_sdp_enabled()  # Dynamo cannot trace the call
    is_mask_supported = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
    return is_enabled and not dropout_p and k[3] == v[3] and is_mask_supported


def _pytorch_would_convert(mask: Tensor) -> bool:
    """Return whether PyTorch's fused kernels would be given a converted copy of `mask`, or cannot save it at all."""
    return mask.dtype == torch.bool or may_autocast() or (not is_dynamo_compiling() and mask.is_inference())


def collapse_broadcast_axes(tensor: Tensor) -> Tensor:
    """Return a view of `tensor` in which each broadcast axis has size 1."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _is_training(tensors: Tensors) -> bool:
    """Return whether autograd will save `tensors`. It is False for invalid arguments, which validation reports."""
    return (
        torch.is_grad_enabled()
        and any(getattr(tensor, "requires_grad", False) for tensor in tensors.values())
        and all(isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested for x in tensors.values())
        and not is_exporting()  # a program is nearly always exported for inference
    )


def _copy_input(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor`. Its broadcast axes stay broadcast, unless each element needs its own gradient."""
    return tensor.clone() if tensor.requires_grad else collapse_broadcast_axes(tensor).clone().expand_as(tensor)


def build_sdpa_problem(
    tensors: Tensors, dropout_p: float, causal: bool, q_offset: int | None, scale: float | None, match_q_layout: bool
) -> Problem:
    """Return the call's `Problem`. With `match_q_layout`, its output is transposed in memory if the query is."""
    settings = Settings(
        softmax_scale=None if scale is None else check_float("scale", scale),
        window=CAUSAL if check_bool("is_causal", causal) else FULL_WINDOW,
        q_offset=q_offset,
        dropout_p=dropout_p,
        heads_first=True,
    )
    problem = build_problem(tensors, settings, _LABELS)
    return problem.match_layout(tensors["q"]) if match_q_layout else problem


def _unwrap_scalar(value: Any) -> Any:
    """Return a 0-d tensor that needs no gradient as a Python number, as PyTorch does, or else `value` itself."""
    return value.item() if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad else value


def _get_causal_offset(bias: Any, is_causal: bool) -> int | None:
    """Return the `q_offset` of the `CausalBias` `bias`, a tensor subclass whose elements are meaningless."""
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a CausalBias, got True")
    return bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0


def _broadcast_inputs(tensors: Tensors, enable_gqa: bool) -> tuple[Tensors, tuple[int, ...]]:
    """Return `tensors` with one batch axis and one head axis each, and the output's shape without its last two axes."""
    TensorValidator(tensors, _LABELS)
    shapes = {_LABELS[name]: list(tensors[name].shape) for name in "qkv"}
    for label, shape in shapes.items():
        if len(shape) < 2:
            raise ValueError(f"{label} must have at least 2 dimensions [..., length, size], got shape {shape}")
    rank = max(len(shape) for shape in shapes.values())
    padded = {name: t[(None,) * (max(rank, 4) - t.ndim)] for name, t in tensors.items()}
    q, k, v = padded["q"], padded["k"], padded["v"]

    batch_shape = [_broadcast_sizes(x, shapes) for x in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    if enable_gqa and k.shape[-3] != v.shape[-3] and min(k.shape[-3], v.shape[-3]) > 1:
        num_kv_heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (t.repeat_interleave(num_kv_heads // t.shape[-3], -3) for t in (k, v))
    num_kv_heads = _broadcast_sizes((k.shape[-3], v.shape[-3]), shapes)
    num_q_heads = q.shape[-3] if enable_gqa else _broadcast_sizes((q.shape[-3], num_kv_heads), shapes)
    leading_shape = (*batch_shape, num_q_heads)[len(batch_shape) + 3 - rank :]

    def flatten_batch(tensor: Tensor, num_heads: int) -> Tensor:
        return tensor.expand(*batch_shape, num_heads, -1, -1).flatten(0, -4)

    k, v = flatten_batch(k, num_kv_heads), flatten_batch(v, num_kv_heads)
    flattened = {"q": flatten_batch(q, num_q_heads), "k": k, "v": v}
    if "mask" in tensors:
        mask, shape = padded["mask"], list(tensors["mask"].shape)
        if len(shape) > rank or any(n != 1 and n != size for n, size in zip(mask.shape, batch_shape, strict=False)):
            raise ValueError(
                f"attn_mask must broadcast to {[*leading_shape, q.shape[-2], k.shape[-2]]}, got shape {shape}"
            )
        is_broadcast = all(size == 1 for size in mask.shape[:-3])  # not expanded, which keeps its gradient small
        flattened["mask"] = mask.flatten(0, -4) if is_broadcast else flatten_batch(mask, -1)
    return flattened, leading_shape


def _broadcast_sizes(sizes: tuple[int, ...], shapes: dict[str, list[int]]) -> int:
    non_unit_sizes = [size for size in sizes if size != 1]
    if any(size != non_unit_sizes[0] for size in non_unit_sizes):
        raise ValueError(
            f"the axes before the last two must broadcast (grouped heads need enable_gqa=True), got shapes {shapes}"
        )
    return non_unit_sizes[0] if non_unit_sizes else 1

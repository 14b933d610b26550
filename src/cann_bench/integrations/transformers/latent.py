"""Runs DeepSeek's multi-head latent attention (MLA) without expanding its cache at every step.

A head's keys are `latent @ Wkᵀ` and its values `latent @ Wvᵀ`. So its scores are `(q @ Wk) @ latentᵀ`, and its
output is `(probs @ latent) @ Wvᵀ`: with the two projections absorbed, all heads attend to the latent itself.
"""

import copy
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cann_bench.integrations.transformers.internals import get_accelerate_hook, get_implementation
from cann_bench.integrations.transformers.patching import PicklableHook
from cann_bench.runtime.internals import FakeTensor, get_forward_hooks
from cann_bench.spec.tensors import Tensors

_LAYER_CLASSES = (
    "transformers.models.deepseek_v2.modeling_deepseek_v2.DeepseekV2Attention",
    "transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention",
)


def is_latent_attention(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _LAYER_CLASSES


def override_expand_kv(layer: Any, implementation: str) -> None:
    """Make `layer` pass attention the tuple `(latent, k_rope)` as its keys whenever it uses `implementation`."""
    restore_expand_kv(layer)
    if "expand_kv" not in vars(layer):  # a user's override cannot be absorbed
        # A shallow copy shares the layer's config and submodules. The layer itself would make a reference cycle.
        layer.expand_kv = partial(_expand_kv, copy.copy(layer), implementation)


def restore_expand_kv(layer: Any) -> None:
    if _expand_kv.is_same_hook(getattr(layer.expand_kv, "func", None)):
        del layer.expand_kv


@PicklableHook
def _expand_kv(layer: Any, implementation: str, latent: Tensor, k_rope: Tensor) -> tuple[Any, Tensor | None]:
    if get_implementation(layer.config) == implementation:
        return (latent, k_rope), None
    return type(layer).expand_kv(layer, latent, k_rope)


def build_operands(layer: Any, query: Tensor, latent: Tensor, k_rope: Tensor) -> tuple[Tensors, Tensor | None]:
    """Return the attention operands in the cheaper form, and the weight for `project_values` if that is the absorbed.

    `query` is `[B,N,S,D+R]`, `latent` is `[B,1,T,L]` and `k_rope` is `[B,1,T,R]`.
    """
    head_dims = layer.qk_nope_head_dim, layer.v_head_dim
    _, num_heads, q_length, _ = query.shape
    batch_size, _, kv_length, rank = latent.shape
    # Costs are multiplications per head. Absorbing projects the queries instead of the keys, but widens both matmuls.
    absorbed_cost = q_length * rank * sum(head_dims) + q_length * kv_length * 2 * rank
    expanded_cost = kv_length * rank * sum(head_dims) + q_length * kv_length * sum(head_dims)
    if absorbed_cost < expanded_cost and can_absorb(layer.kv_b_proj, warn=True):
        q, q_rope, value_weight = absorb_key_weight(layer, query)
        return {"q": q, "k": latent, "v": latent, "q_rope": q_rope, "k_rope": k_rope}, value_weight

    q, q_rope = query.split_with_sizes((head_dims[0], layer.qk_rope_head_dim), -1)
    projected = layer.kv_b_proj(latent).view(batch_size, kv_length, num_heads, -1).transpose(1, 2)
    k, v = projected.split_with_sizes(head_dims, -1)
    return {"q": q, "k": k, "v": v, "q_rope": q_rope, "k_rope": k_rope.expand(-1, num_heads, -1, -1)}, None


def absorb_key_weight(layer: Any, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `query` projected into the latent space, its RoPE part, and the weight for `project_values`."""
    head_dims, projection = (layer.qk_nope_head_dim, layer.v_head_dim), layer.kv_b_proj
    is_offloaded = getattr(get_accelerate_hook(projection)[0], "offload", False)
    weight = _load_offloaded_weight(projection) if is_offloaded else projection.weight
    key_weight, value_weight = weight.view(query.shape[1], sum(head_dims), -1).split_with_sizes(head_dims, 1)
    q, q_rope = query.split_with_sizes((head_dims[0], layer.qk_rope_head_dim), -1)
    return _unflatten_batch(torch.bmm(_flatten_batch(q), key_weight), query.shape[0]), q_rope, value_weight


def project_values(latent_out: Tensor, value_weight: Tensor) -> Tensor:
    """Project `[B,N,S,L]` to `[B,N,S,E]`. The weight is the left operand, since 16-bit `bmm` transposes it slowly."""
    columns = torch.bmm(value_weight, _flatten_batch(latent_out).transpose(1, 2))  # TorchScript cannot export `mT`
    return _unflatten_batch(columns.transpose(1, 2), latent_out.shape[0])


def _flatten_batch(rows: Tensor) -> Tensor:
    """Reshape `[B,N,S,X]` to `[N,B*S,X]`, since `matmul` would copy a head's weight for each sequence."""
    return rows.transpose(0, 1).flatten(1, 2)


def _unflatten_batch(rows: Tensor, batch_size: int) -> Tensor:
    """Reshape `[N,B*S,X]` to `[B,N,S,X]`. TorchScript would export `unflatten` to ONNX with fixed sizes."""
    return rows.view(rows.shape[0], batch_size, -1, rows.shape[2]).transpose(0, 1)


def can_absorb(projection: nn.Module, warn: bool = False) -> bool:
    """Return whether `projection` is only a matmul by its weight, with no adapter, quantization or sharding."""
    is_plain = type(projection) is nn.Linear and not get_forward_hooks(projection) and _has_linear_forward(projection)
    is_plain = is_plain and type(projection.weight) in (nn.Parameter, Tensor, FakeTensor)
    if warn and not is_plain:
        warnings.warn("kv_b_proj is not a plain nn.Linear, so every step must expand the whole cache", stacklevel=1)
    return is_plain


def _has_linear_forward(projection: Any) -> bool:
    """Return whether `projection.forward` is `nn.Linear`'s, apart from the device transfers of a `device_map`."""
    if "forward" not in projection.__dict__:
        return True
    forward, (hook, wrapped_forward) = projection.forward, get_accelerate_hook(projection)
    if hook is not None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        is_hook_wrapper = isinstance(forward, partial) and forward.func.__module__ == add_hook_to_module.__module__
        forward = wrapped_forward if is_hook_wrapper and type(hook) is AlignDevicesHook else None
    # Removing Accelerate's hook leaves the bound method as an attribute.
    return getattr(forward, "__func__", None) is nn.Linear.forward


@torch.compiler.disable  # as are Accelerate's own transfers
def _load_offloaded_weight(projection: Any) -> Tensor:
    from accelerate.utils import align_module_device

    with align_module_device(projection):
        return projection.weight  # offloading replaces the parameter, so this reference keeps its storage

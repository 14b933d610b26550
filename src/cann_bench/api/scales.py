"""Resolves `v_scale=None`, which means that the values share the keys' scales."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cann_bench.spec.formats import get_quantized_dtypes, get_unpacked_width


def infer_v_scale_to_write(k_scale: Any, v_scale: Any, k: Any, v: Any, v_cache: Any) -> Any:
    """Return `v_scale` or its default. Stored scales are written, so those of `v` must not be those of `k`."""
    if v_scale is k_scale and _is_stored_scale(k_scale) and v is not None and v is not k:
        raise ValueError("v_scale must be a tensor of its own, since stored scales are written, got k_scale itself")
    if v_scale is not None or not _is_stored_scale(k_scale):
        return k_scale if v_scale is None else v_scale
    if _is_quantized(v_cache):
        raise ValueError(f"v_scale must be given, since v_cache has dtype {v_cache.dtype} and k_scale is per token")
    return 1.0


def infer_v_scale_to_read(k_scale: Any, k_cache: Any, v_cache: Any) -> Any:
    """Return the default `v_scale`. A latent cache's values are its keys' leading columns and share their scales."""
    if not _is_stored_scale(k_scale):
        return k_scale
    if not (_is_quantized(k_cache) and _is_quantized(v_cache)) or k_scale.shape[-1] == 0:
        return 1.0  # validation reports any error
    if not _could_be_leading_columns(v_cache, k_cache):
        raise ValueError(
            f"v_scale must be given, since v_cache has dtype {v_cache.dtype} and is not a view of k_cache's leading "
            "columns, which alone can share its stored scales"
        )
    group_size, head_dim_v = max(get_unpacked_width(k_cache) // k_scale.shape[-1], 1), get_unpacked_width(v_cache)
    if head_dim_v > group_size and head_dim_v % group_size:
        raise ValueError(f"v_cache shares k_scale, so the group size {group_size} must divide its width {head_dim_v}")
    return k_scale[..., : max(head_dim_v // group_size, 1)]


def _is_stored_scale(scale: Any) -> bool:
    return isinstance(scale, Tensor) and scale.ndim > 1


def _is_quantized(cache: Any) -> bool:
    return isinstance(cache, Tensor) and cache.dtype in get_quantized_dtypes() and cache.ndim > 0


def _could_be_leading_columns(view: Tensor, base: Tensor) -> bool:
    """Return whether `view` views the leading columns of `base`. Under Dynamo, storages cannot be compared."""
    if view.dtype != base.dtype or view.stride()[:-1] != base.stride()[:-1]:
        return False
    return is_dynamo_compiling() or bool(
        view.untyped_storage() is base.untyped_storage() and view.storage_offset() == base.storage_offset()
    )

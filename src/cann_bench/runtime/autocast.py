"""Casts a call's tensors under `torch.autocast`, as PyTorch's attention does."""

import torch
from torch import Tensor

from cann_bench.spec.formats import FLOAT_DTYPES
from cann_bench.spec.tensors import QKV_INPUTS, Tensors


def cast_inputs(tensors: Tensors) -> Tensors:
    """Return `tensors` in the autocast dtype. A KV cache is never copied: the other inputs take its dtype instead."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        return tensors
    device_type = tensors["k"].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in FLOAT_DTYPES}
    if "k_cache" in tensors:
        dtypes = {name: floats[f"{name}_cache"].dtype for name in "kv" if f"{name}_cache" in floats}
    elif "cache_seqlens" in tensors:
        cache_dtypes = [floats[name].dtype for name in ("k", "k_rope") if name in floats]
        dtypes = dict.fromkeys(("q", "q_rope"), cache_dtypes[0] if cache_dtypes else dtype)
    else:
        dtypes = dict.fromkeys(QKV_INPUTS, dtype)
    return tensors | {name: tensor.to(dtypes[name]) for name, tensor in floats.items() if name in dtypes}

"""Validates the arguments that only flash-attn's functions have, and uses flash-attn's names in error messages."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)


def call_with_names(names: Mapping[str, str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`. In the message of a `TypeError` or `ValueError`, replace each key of `names` with its value."""
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if not torch.compiler.is_compiling():  # Dynamo would report its failure to trace this, and not `error`
            error.args = (re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[0]], str(error)),)
        raise


def check_tensor(name: str, tensor: Any, shape: Sequence[int | str], dtypes: Sequence[torch.dtype] = ()) -> None:
    """Raise unless `tensor` has `shape`, in which a string matches any size, and one of `dtypes` if there are any."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    shape_matches = tensor.ndim == len(shape)
    for expected, actual in zip(shape, tensor.shape, strict=False):
        shape_matches = shape_matches and (isinstance(expected, str) or expected == actual)
    if not shape_matches:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def check_same_device(q: Tensor, name: str, tensor: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on device {tensor.device}, but must be on q's device, {q.device}")


def is_host_readable(tensor: Tensor) -> bool:
    """Return whether `tensor` has values that can be read without a device synchronization or a graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and tensor.numel() > 0

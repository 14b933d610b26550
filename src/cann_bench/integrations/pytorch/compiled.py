"""Keeps the graphs of `torch.compile` consistent with `activate`.

An inference graph calls PyTorch's fused op, whose kernel is chosen at run time. A training graph contains our ops,
since PyTorch's op has no dropout and no residual outputs. Neither Dynamo's guards nor the compile caches detect that.
"""

import torch
from torch.compiler import config

from cann_bench.runtime.internals import is_compiling, is_exporting

_TAG = "+cann_bench"
_has_our_ops = False


def add_cache_tag() -> None:
    """Tag the compile caches' keys, so that a process without cann_bench never loads a graph that contains our ops."""
    config.cache_key_tag = config.cache_key_tag.replace(_TAG, "") + _TAG


def claim_compiled_graph() -> bool:
    """Return whether a graph is being compiled and may contain our ops. Only a thread with the tag may claim one."""
    global _has_our_ops
    is_claimed = is_compiling() and not is_exporting() and _TAG in config.cache_key_tag
    _has_our_ops |= is_claimed
    return is_claimed


def remove_cache_tag() -> None:
    global _has_our_ops
    config.cache_key_tag = config.cache_key_tag.replace(_TAG, "")
    if _has_our_ops:
        _has_our_ops = False
        torch.compiler.reset()

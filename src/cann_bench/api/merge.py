"""Merges partial attention results over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_bench.runtime.merging import merge_partials
from cann_bench.spec.arguments import TensorValidator
from cann_bench.spec.formats import FLOAT_DTYPES


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the output and LSE over all keys, from partial ones over disjoint sets of keys. Both are differentiable.

    Args:
        outs: Each `[B,S,N,E]` or `[tokens,N,E]`. Compute them with `out_dtype=torch.float32` to round only once.
        lses: Each float32 `[B,N,S]` or `[N,tokens]`. A row whose LSE is -inf has no unmasked key, and is ignored.
    """
    _check_partials(outs, lses)
    out, lse = merge_partials(outs, lses)
    return out.to(outs[0].dtype).contiguous(), lse


def _check_partials(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    tensors: dict[str, Tensor] = {}
    for name, partials in ("outs", outs), ("lses", lses):
        if not isinstance(partials, (Sequence, Tensor)):
            raise TypeError(f"{name} must be a sequence of tensors, got {type(partials).__name__}")
        tensors |= {f"{name}[{i}]": tensor for i, tensor in enumerate(partials)}
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs and lses must have the same number of tensors, 1 or more; got {len(outs)} and {len(lses)}"
        )
    checks = TensorValidator(tensors, {})
    batch_axis = [] if outs[0].ndim == 3 else ["batch size"]
    for i in range(len(outs)):
        dtypes = (outs[0].dtype,) if i else FLOAT_DTYPES
        checks.check_tensor(f"outs[{i}]", [*batch_axis, "query length", "query heads", "value size"], dtypes)
        checks.check_tensor(f"lses[{i}]", [*batch_axis, "query heads", "query length"], (torch.float32,))

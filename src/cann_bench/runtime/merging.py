"""Merges partial attention results over disjoint sets of keys. Their weights are the softmax of their LSEs.

A row's LSE is -inf if all of its keys are masked, and +inf if its sink is infinite. `lse_residual` is the rounding
error of `lse`: with a bias of `finfo.min` the LSEs are all equal, and only the residuals determine the weights.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from cann_bench.spec.tensors import Tensors


def merge_partials(outs: Sequence[Tensor], lses: Sequence[Tensor], heads_first: bool = False) -> tuple[Tensor, Tensor]:
    """Return the merged float32 output and LSE, differentiably. A row whose LSE is -inf may contain NaN."""
    logits, lse_max = _subtract_max(lses)
    weights = _align_with_out(logits.softmax(0), heads_first)
    is_ignored = _align_with_out(torch.stack([lse.isneginf() for lse in lses]) | lse_max.isposinf(), heads_first)
    out = outs[0].masked_fill(is_ignored[0], 0.0) * weights[0]
    for index in range(1, len(outs)):
        out.addcmul_(outs[index].masked_fill(is_ignored[index], 0.0), weights[index])
    return out, lse_max + logits.logsumexp(0)


def accumulate_partial(accumulators: Tensors, partial: Tensors, heads_first: bool) -> None:
    """Merge `partial` into `accumulators` in place, in one pass over `out`. Fully masked rows must be zeros."""
    logits, lse_max = _subtract_max([accumulators["lse"], partial["lse"]])
    logits += torch.stack([accumulators["lse_residual"], partial["lse_residual"]])
    accumulators["out"].lerp_(partial["out"], _align_with_out(logits.softmax(0)[1], heads_first))
    for name, tensor in _add_max(logits.logsumexp(0), lse_max).items():
        accumulators[name].copy_(tensor)


def all_reduce_partials(partial: Tensors, groups: "Sequence[dist.ProcessGroup | None]", heads_first: bool) -> Tensors:
    """Return the merge of `partial` over the ranks of `groups`. Fully masked rows must be zeros.

    The output is normalized last, so that one all-reduce sums both the weighted outputs and the weights.
    """
    (logit,), lse_max = _subtract_max([partial["lse"]], groups)
    weight, out = (logit + partial["lse_residual"]).exp_(), partial["out"]
    buffer = torch.cat([(out * _align_with_out(weight, heads_first)).flatten(), weight.flatten()])
    for group in groups:
        dist.all_reduce(buffer, dist.ReduceOp.SUM, group)
    acc_o, row_sum = buffer[: out.numel()].view(out.shape), buffer[out.numel() :].view(lse_max.shape)
    return {"out": acc_o / _align_with_out(row_sum, heads_first)} | _add_max(row_sum.log(), lse_max)


def _subtract_max(lses: Sequence[Tensor], groups: "Sequence[dist.ProcessGroup | None]" = ()) -> tuple[Tensor, Tensor]:
    """Return the stacked `lses - lse_max`, and `lse_max`, each row's maximum over `lses` and the ranks of `groups`."""
    stacked = torch.stack(list(lses))
    lse_max = stacked.amax(0).contiguous()
    for group in groups:
        dist.all_reduce(lse_max, dist.ReduceOp.MAX, group)
    # A finite maximum cancels, so it needs no gradient. An infinite sink is itself the merged LSE.
    lse_max = lse_max.where(lse_max.isposinf(), lse_max.detach())
    return (stacked - lse_max).masked_fill((stacked == lse_max) & lse_max.isinf(), 0.0), lse_max  # inf - inf is NaN


def _add_max(log_row_sum: Tensor, lse_max: Tensor) -> Tensors:
    """Return `lse_max + log_row_sum` as `lse`, and the rounding error of that sum as `lse_residual`."""
    lse = lse_max + log_row_sum
    return {"lse": lse, "lse_residual": (lse_max - lse + log_row_sum).masked_fill_(lse.isinf(), 0.0)}


def _align_with_out(per_row: Tensor, heads_first: bool) -> Tensor:
    """Return a view of `per_row`, which has the LSE's layout, that broadcasts over the output's `head_dim_v`."""
    return (per_row if heads_first else per_row.transpose(-1, -2)).unsqueeze(-1)

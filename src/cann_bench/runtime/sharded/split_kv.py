"""Differentiable attention over keys that are sharded across ranks. Only local shards are saved for backward."""

import math
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cann_bench.runtime import gradients
from cann_bench.runtime.dispatch import needs_gradient
from cann_bench.runtime.merging import all_reduce_partials
from cann_bench.runtime.sharded.blocks import BlockBackward, BlockForward
from cann_bench.runtime.sharded.ring import Ring, RingPass
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import Tensors


class KVSplit(NamedTuple):
    """Describes how this rank's queries attend to the keys on other ranks."""

    ring: Ring | None  # keys are sent between its ranks
    merge_groups: list[dist.ProcessGroup]  # partial results are all-reduced over each
    block_offset: int  # the global index of the first local query minus that of the first local key
    mask_is_row_bias: bool  # whether the mask is broadcast along the keys


def attend_split_kv(split: KVSplit, tensors: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    return _SplitKVAttention.apply(split, settings, needs_gradient(tensors), tensors, *tensors.values())


class _SplitKVAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: KVSplit, settings: Settings, training: bool, inputs: Tensors, *_: Tensor) -> Any:
        """Autograd tracks only tensors that are positional arguments, so the values of `inputs` are passed again."""
        ctx.split, ctx.settings, ctx.input_names = split, settings, tuple(inputs)
        outputs = _compute_outputs(split, inputs, settings, training)
        gradients.save_tensors(ctx, inputs | outputs)
        ctx.set_materialize_grads(True)  # all ranks must send the same tensors, even if only some of them use the LSE
        return outputs["out"], outputs["lse"]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs_requiring_grad = list(compress(ctx.input_names, ctx.needs_input_grad[4:]))
        compute_grads = partial(_compute_grads, ctx.split, ctx.settings, inputs_requiring_grad)
        tensors = gradients.restore_tensors(ctx, *grad_outputs)
        grads = gradients.compute_input_grads(compute_grads, tensors, inputs_requiring_grad)
        return None, None, None, None, *map(grads.get, ctx.input_names)


def _compute_outputs(split: KVSplit, inputs: Tensors, settings: Settings, training: bool) -> Tensors:
    kernel = BlockForward(settings)
    if split.ring is None:
        outputs = kernel.compute_block(inputs, split.block_offset)
    else:
        # Unless the merge or the backward pass needs float32, the ring rounds the output first and sends fewer bytes.
        dtype = torch.float32 if split.merge_groups or training else settings.out_dtype
        outputs = _allocate_outputs(inputs, dtype, settings.heads_first)
        RingPass(split.ring, kernel, inputs, outputs).run_steps()
    if split.merge_groups:
        outputs = all_reduce_partials(outputs, split.merge_groups, settings.heads_first)
    unrounded_out, outputs["out"] = outputs["out"], outputs["out"].to(settings.out_dtype)
    if training and settings.out_dtype != torch.float32:
        outputs["out_residual"] = (unrounded_out - outputs["out"]).nan_to_num_(0.0, 0.0, 0.0).bfloat16()
    return outputs


def _compute_grads(split: KVSplit, settings: Settings, input_names: list[str], tensors: Tensors) -> Tensors:
    """Return this rank's contribution to the gradient of each of `input_names`, under the key `grad_{name}`."""
    grads = {}
    if "mask" in input_names and split.mask_is_row_bias:
        # This gradient depends on no key, so each rank of a merge computes all of it. DTensor then sums over the ranks.
        grad_mask = gradients.sum_to_shape(gradients.compute_row_bias_grad(tensors), tensors["mask"].shape)
        grads["grad_mask"] = grad_mask / math.prod(map(dist.get_world_size, split.merge_groups))
        input_names = [name for name in input_names if name != "mask"]
    if not input_names:
        return grads
    kernel = BlockBackward(settings, input_names)
    if split.ring is None:
        return grads | kernel.compute_block(tensors, split.block_offset)
    ring_grads = {f"grad_{name}": tensors[name].new_empty(tensors[name].shape) for name in input_names}
    RingPass(split.ring, kernel, tensors, ring_grads).run_steps()
    return grads | ring_grads


def _allocate_outputs(inputs: Tensors, dtype: torch.dtype | None, heads_first: bool) -> Tensors:
    q, v = inputs["q"], inputs.get("v", inputs["k"])
    out = q.new_empty(*q.shape[:-1], v.shape[-1], dtype=dtype)
    lse_shape = (out if heads_first else out.transpose(1, 2)).shape[:-1]
    return {"out": out} | {name: out.new_empty(lse_shape, dtype=torch.float32) for name in ("lse", "lse_residual")}

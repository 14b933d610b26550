"""Supports `torch.func`, which rejects the `autograd.Function` that `torch.library.register_autograd` generates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cann_bench.runtime.internals import get_active_transforms, is_transforming


def _stack_samples(samples: Sequence[Tensor]) -> Tensor:
    """Stack `samples`, preserving their memory order, on which a `view` of a transposed output depends."""
    order = sorted(range(samples[0].ndim), key=samples[0].stride, reverse=True)
    stacked = torch.stack([sample.permute(order) for sample in samples])
    return stacked.movedim(tuple(range(1, stacked.ndim)), tuple(axis + 1 for axis in order))


def make_transformable(op: Callable, save: Callable, differentiate: Callable) -> Callable[..., Sequence[Tensor]]:
    """Return a wrapper of `op` for `torch.func`. `save` and `differentiate` are its `setup_context` and `backward`."""

    class TransformableOp(torch.autograd.Function):
        backward = staticmethod(differentiate)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            save(ctx, inputs, output)

        @staticmethod
        def forward(*arguments: Any) -> tuple[Tensor, ...]:
            return tuple(op(*arguments))

        @staticmethod
        def vmap(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
            pairs = list(zip(arguments, axes, strict=True))
            samples = [
                TransformableOp.apply(*(x.select(axis, sample) if isinstance(axis, int) else x for x, axis in pairs))
                for sample in range(info.batch_size)
            ]
            return tuple(map(_stack_samples, zip(*samples, strict=True))), 0

    def call_op(*arguments: Any) -> Sequence[Tensor]:
        # `functionalize` rejects an `autograd.Function`, and needs none for an op without side effects.
        needs_function = is_transforming() and get_active_transforms() != {"Functionalize"}
        return TransformableOp.apply(*arguments) if needs_function else op(*arguments)

    return call_op

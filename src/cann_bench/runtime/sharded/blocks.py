"""Runs the single-device kernels on one block of the global score matrix, and accumulates the blocks' results."""

import torch

from cann_bench.runtime import dispatch, library
from cann_bench.runtime.merging import accumulate_partial
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.window import MAX_OFFSET


def make_block_arguments(tensors: Tensors, settings: Settings, block_offset: int) -> tuple[Tensors, Settings]:
    """Add `block_offset`, the global index of a block's first query minus that of its first key, to `q_offset`.

    Also restore `v` if it is absent: a `v` that aliases `k` is omitted from `tensors` so that it is sent only once.
    """
    tensors = {"q": tensors["q"], "v": tensors["k"]} | tensors
    if settings.q_offset is None:
        return tensors | {"q_offsets": tensors["q_offsets"].long() + block_offset}, settings
    return tensors, settings._replace(q_offset=max(min(settings.q_offset + block_offset, MAX_OFFSET), -MAX_OFFSET))


class BlockForward:
    """Computes a block's partial result, which is its float32 `out`, `lse` and `lse_residual`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings._replace(out_dtype=torch.float32)

    def compute_block(self, tensors: Tensors, block_offset: int) -> Tensors:
        # This goes through the dispatcher because a local shard may be an `AsyncCollectiveTensor`.
        return library.compute_attention_state(*make_block_arguments(tensors, self._settings, block_offset))

    def accumulate_block(self, accumulators: Tensors, partial: Tensors) -> None:
        accumulate_partial(accumulators, partial, self._settings.heads_first)


class BlockBackward:
    """Computes a block's partial gradients from the final `out` and `lse`, so that they add up without rescaling."""

    def __init__(self, settings: Settings, inputs_requiring_grad: list[str]) -> None:
        self._settings = settings
        self._inputs_requiring_grad = inputs_requiring_grad

    def compute_block(self, tensors: Tensors, block_offset: int) -> Tensors:
        add_dv_to_dk = "k" in self._inputs_requiring_grad and "v" not in tensors
        names = [*self._inputs_requiring_grad, "v"] if add_dv_to_dk else self._inputs_requiring_grad
        grads = dispatch.dispatch_backward(*make_block_arguments(tensors, self._settings, block_offset), names)
        if add_dv_to_dk:
            grads["k"] += grads.pop("v")
        return {f"grad_{name}": grad for name, grad in grads.items()}

    def accumulate_block(self, accumulators: Tensors, partial: Tensors) -> None:
        for name, accumulator in accumulators.items():
            accumulator.add_(partial[name])

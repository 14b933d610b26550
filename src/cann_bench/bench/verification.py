"""This module compares outputs with the float64 reference, on a sample of rows that is small for any case."""

import math
import random
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench import reference
from cann_bench.accuracy import Accuracy, compute_gradient_error, measure_accuracy
from cann_bench.bench.inputs import Implementation, Inputs, make_uniform

_QUERIES_PER_BLOCK, _HEADS_PER_BLOCK, _MIN_BLOCKS = 16, 4, 4
_MIN_ELEMENTS = 4096  # the accuracy criteria are statistics, which need this many
_MAX_BASELINE_L2_ERROR = 0.05  # far above rounding errors, and below the error of a wrong mask, scale or layout


class _RowBlock(NamedTuple):
    """A block is a set of query rows that share a batch index and a KV head."""

    batch_idx: int
    kv_head_idx: int
    q_idx: Tensor
    head_idx: Tensor

    def get_index(self, name: str = "q") -> Any:
        """Return the index of this block, `[tokens, heads, head_dim]`, in input `name`. The output is indexed as q."""
        if name.startswith("q"):
            return self.batch_idx, self.q_idx[:, None], self.head_idx
        return self.batch_idx, slice(None), slice(self.kv_head_idx, self.kv_head_idx + 1)


class ReferenceSample:
    """A sample holds the reference output for the first and last sequence, head and query, and for random others."""

    def __init__(self, inputs: Inputs, check_all_rows: bool = False) -> None:
        case, group_size, rng = inputs.case, inputs.case.q_heads_per_kv_head, random.Random(0)

        def sample_indices(size: int, count: int) -> Tensor:
            if size <= count or check_all_rows:
                return torch.arange(size, device=inputs.device)
            return torch.tensor([0, *rng.sample(range(1, size - 1), count - 2), size - 1], device=inputs.device)

        block_numel = min(case.q_len, _QUERIES_PER_BLOCK) * min(group_size, _HEADS_PER_BLOCK) * case.value_dim
        block_count = max(_MIN_BLOCKS, math.ceil(_MIN_ELEMENTS / block_numel))
        self.inputs, self.blocks = inputs, []
        for batch_head_idx in sample_indices(case.batch * case.kv_heads, block_count).tolist():
            batch_idx, kv_head_idx = divmod(batch_head_idx, case.kv_heads)
            q_idx = sample_indices(case.q_len, _QUERIES_PER_BLOCK)
            head_idx = kv_head_idx * group_size + sample_indices(group_size, _HEADS_PER_BLOCK)
            self.blocks.append(_RowBlock(batch_idx, kv_head_idx, q_idx, head_idx))
        self.expected = torch.cat([self._run_reference(block, self._slice_inputs(block)) for block in self.blocks])

    def _slice_inputs(self, block: _RowBlock) -> dict[str, Tensor]:
        """Return the inputs of `block` in float64, on the CPU because not every device supports that dtype."""
        return {name: x.detach()[block.get_index(name)].cpu().double() for name, x in self.inputs.tensors.items()}

    def _run_reference(self, block: _RowBlock, block_inputs: dict[str, Tensor]) -> Tensor:
        arguments = self.inputs.variant.remap_indices(block.batch_idx, block.head_idx, block.q_idx)
        arguments |= {name: tensor[None] for name, tensor in block_inputs.items()}
        mask = self.inputs.make_mask(block.q_idx).cpu()
        return reference.attention(**arguments, mask=mask, softmax_scale=self.inputs.case.softmax_scale)[0][0]

    def _gather_rows(self, tensor: Tensor, name: str = "q") -> Tensor:
        return torch.cat([tensor.detach()[block.get_index(name)] for block in self.blocks])

    def check_output(self, ours: Implementation) -> Accuracy:
        """Run `ours` and return its accuracy on the sample. To pass, the rows outside the sample must be finite too."""
        output = ours.unpack(ours.run()).detach()
        rounds_probs = self.inputs.device.type != "cpu" and ours.label not in ("mha", "mla")
        accuracy = measure_accuracy(self._gather_rows(output), self.expected, rounds_probs)
        is_valid = output.dtype == self.inputs.case.dtype and all(bound.isfinite() for bound in torch.aminmax(output))
        return accuracy._replace(passed=accuracy.passed and is_valid)

    def measure_error_ratio(self, baseline: Implementation) -> float | None:
        """Return the L2 error ratio of the output of `baseline`, cast to the case's dtype, or None if it is wrong."""
        rows = self._gather_rows(baseline.unpack(baseline.run()))
        accuracy = measure_accuracy(rows.to(self.inputs.case.dtype), self.expected)
        return accuracy.excess if accuracy.l2 <= _MAX_BASELINE_L2_ERROR else None

    def measure_gradient_error(self, ours: Implementation) -> float:
        """Return the largest error of any gradient. `grad_out` is zero outside the sample, for a cheap reference."""
        output = ours.unpack(ours.run())
        grad_out, tensors, parameters = torch.zeros_like(output), self.inputs.tensors, self.inputs.variant.parameters
        expected_grads = []
        for seed, block in enumerate(self.blocks):
            leaves = {name: tensor.requires_grad_() for name, tensor in self._slice_inputs(block).items()}
            rows = self._run_reference(block, leaves)
            grad_out[block.get_index()] = grad_rows = make_uniform(rows.shape, output.dtype, output.device, seed)
            expected_grads.append(torch.autograd.grad(rows, [*leaves.values(), *parameters], grad_rows.cpu().double()))
        grads = torch.autograd.grad(output, [*tensors.values(), *parameters], grad_out)
        errors = [
            compute_gradient_error(self._gather_rows(grad, name), torch.cat(block_grads))
            if name
            else compute_gradient_error(grad, torch.stack(block_grads).double().sum(0))  # all blocks share a parameter
            for grad, block_grads, name in zip_longest(grads, zip(*expected_grads, strict=True), tensors)
        ]
        return float(torch.tensor(errors).max())  # unlike Python's max, this propagates NaN

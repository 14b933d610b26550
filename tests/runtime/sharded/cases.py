"""Describes a call with DTensors, so that every rank can build it and compare it with the unsharded reference."""

from dataclasses import dataclass, field

import torch
from runtime.sharded.comm_recorder import CommRecorder
from runtime.sharded.rank_pool import get_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import cann_bench
from cann_bench import accuracy, reference

INPUT_AXES = {"q": "bsn", "k": "bsn", "mask": "bnst", "alibi_slopes": "bn", "sinks": "n", "q_offset": "b"}
INPUT_AXES |= dict.fromkeys(("v", "q_rope", "k_rope"), "bsn")
DIFFERENTIABLE_INPUTS = ("q", "k", "v", "q_rope", "k_rope", "mask", "sinks", "alibi_slopes")


@dataclass
class ShardedCase:
    """`q` and `k` have one letter per mesh dimension: the sharded axis (b batch, s position, n heads), or - if none."""

    q: str
    k: str
    sizes: tuple = (2, 37, 37, 4, 2)  # B, S, T, N, H
    options: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # maps an optional input to its letters, or to None if plain
    mask_shape: str = "bnst"  # with 1 for an axis that is broadcast
    mask_kind: str = "additive"
    dtype: torch.dtype = torch.float32
    mesh: tuple = ()
    function: str = "attention"
    input_biases: dict = field(default_factory=dict)  # maps an input to a value that is added to it

    def make_inputs(self):
        torch.manual_seed(0)
        batch, q_len, kv_len, heads, kv_heads = self.sizes
        shapes = {
            "q": (batch, q_len, heads, 16),
            "k": (batch, kv_len, kv_heads, 16),
            "v": (batch, kv_len, kv_heads, 24 if self.function == "attention" else 16),
        }
        if self.function.startswith("mla"):
            shapes |= {"q_rope": (batch, q_len, heads, 8), "k_rope": (batch, kv_len, kv_heads, 8)}
            del shapes["v"]  # v aliases k
        unsharded = {
            name: (torch.randn(shape) + self.input_biases.get(name, 0)).to(self.dtype) for name, shape in shapes.items()
        }
        mask = torch.randn(
            [{"b": batch, "n": heads, "s": q_len, "t": kv_len, "1": 1}[axis] for axis in self.mask_shape]
        )
        if self.mask_kind == "bool":
            mask = mask > 0.8
        elif self.mask_kind == "lowest":
            mask = torch.where(mask > 2.0, 0.0, torch.finfo(torch.float32).min)
        options = {
            "mask": mask,
            "alibi_slopes": torch.rand(batch, heads) / 4,
            "sinks": torch.randn(heads) + self.input_biases.get("sinks", 2),
            "q_offset": torch.arange(batch) * 9 - 5,
        }
        return unsharded | {name: options[name] for name in self.tensors}

    def distribute_input(self, name, tensor):
        letters = self.q if name.startswith("q") and name != "q_offset" else self.tensors.get(name, self.k)
        if letters is None:
            return tensor.clone()
        axes = self.mask_shape if name == "mask" else INPUT_AXES[name]
        if self.function == "mla BNSD":
            axes, tensor = "bns", tensor.transpose(1, 2).contiguous()
        placements = [Replicate() if letter == "-" else Shard(axes.index(letter)) for letter in letters]
        return distribute_tensor(tensor, get_mesh(*self.mesh), placements, src_data_rank=None)

    def make_dtensors(self):
        return {name: self.distribute_input(name, tensor) for name, tensor in self.make_inputs().items()}

    def run_attention(self, tensors):
        """Return `(out, lse)`, or `(out,)` if the function returns no LSE."""
        causal = self.options.get("causal", False)
        if self.function == "attention":
            return cann_bench.attention(**tensors, **self.options, return_lse=True)
        if self.function == "mha":
            return (cann_bench.mha(tensors["q"], tensors["k"], tensors["v"], is_causal=causal),)
        inputs = (tensors[name] for name in ("q", "q_rope", "k", "k_rope", "k"))
        return (cann_bench.mla(*inputs, self.sizes[-1], inputLayout=self.function[-4:], is_causal=causal),)

    def gather_tensor(self, tensor):
        unsharded = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return unsharded.transpose(1, 2) if self.function == "mla BNSD" else unsharded


def _require_grads(tensors):
    return {
        name: tensor.requires_grad_()
        for name, tensor in tensors.items()
        if name in DIFFERENTIABLE_INPUTS and tensor.is_floating_point()
    }


def assert_matches_reference(case):
    """Check the results and gradients against float64, and return the forward pass's transfers."""
    unsharded = {name: t.double() if t.is_floating_point() else t for name, t in case.make_inputs().items()}
    sharded = case.make_dtensors()
    expected_leaves, leaves = _require_grads(unsharded), _require_grads(sharded)
    expected = reference.attention(**{"v": unsharded["k"]} | unsharded, **case.options)
    with torch.no_grad(), CommRecorder() as recorder:
        no_grad_results = case.run_attention(sharded)
    results = case.run_attention(sharded)

    out = results[0]
    assert out.placements == sharded["q"].placements
    assert out.dtype == case.options.get("out_dtype", case.dtype)
    assert out.is_contiguous()
    assert out.to_local().is_contiguous()
    assert torch.equal(out.to_local(), no_grad_results[0].to_local())
    gathered = [case.gather_tensor(result) for result in results]
    assert accuracy.measure_accuracy(gathered[0], expected[0]).passed, accuracy.measure_accuracy(
        gathered[0], expected[0]
    )
    if len(gathered) > 1:
        torch.testing.assert_close(gathered[1], expected[1].float(), rtol=1e-5, atol=1e-5)

    grad_outputs = [torch.randn(result.shape).to(result.dtype) for result in gathered]
    torch.autograd.backward(gathered, grad_outputs)
    torch.autograd.backward(expected[: len(grad_outputs)], [grad.double() for grad in grad_outputs])
    for name, leaf in leaves.items():
        error = accuracy.compute_gradient_error(case.gather_tensor(leaf.grad), expected_leaves[name].grad)
        assert error <= accuracy.get_gradient_tolerance(case.dtype), (name, error)
    return recorder.transfers

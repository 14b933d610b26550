"""Stores a program whose op holds the recording of a user's functions. Run it once for a form of recording.

PYTHONPATH=src python tests/stored/make_variant.py
"""

from pathlib import Path

import torch
from torch.nn import functional

import cann_bench


class Variant(torch.nn.Module):
    """A module whose recording has every kind of step."""

    def forward(self, q, k, v, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            bias = functional.softplus(table[h, kv_idx - q_idx], beta=2.0).clamp(min=0.1) ** 2
            return torch.where((kv_idx + 2**40) % 5 > 0, score + bias, torch.full_like(score, -torch.inf))

        def mask_mod(b, h, q_idx, kv_idx):
            return (torch.div(q_idx, 4, rounding_mode="floor").to(torch.float32) >= torch.special.expit(kv_idx)) & True

        return cann_bench.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs, directory = (*(torch.randn(1, 9, 2, 4) for _ in range(3)), torch.randn(2, 18)), Path(__file__).parent
    program = torch.export.export(Variant(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, directory / "variant-1.pt2")
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = Variant()(*leaves)
    torch.save([inputs, out.detach(), *torch.autograd.grad(out.square().sum(), leaves)], directory / "variant-1.pt")

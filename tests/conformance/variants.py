"""Typical `score_mod` and `mask_mod` functions. Each factory takes a call's `Sizes` and its device."""

import math

import torch
from torch.nn import functional


def make_document_mask(n, device):
    document = (torch.arange(n.T + n.S + 8) + 37).div(150, rounding_mode="floor").to(device)
    return lambda b, h, q, kv: (document[q] == document[kv]) & (q >= kv)


def make_prefix_mask(n, device):
    lengths = torch.randint(n.T, (n.B,), dtype=torch.int32).to(device)
    return lambda b, h, q, kv: (kv < lengths[b]) | (q >= kv)


def make_neighborhood_mask(n, device):
    def mask_mod(b, h, q, kv):
        row, column = (q // 23).clamp(2, 20), (q % 23).clamp(min=3, max=19)
        return ((row - kv // 23).abs() <= 2) & (torch.abs(column - kv % 23) <= 3)

    return mask_mod


def make_tree_mask(n, device):
    """Return a mask in which the last 60 keys form a tree, and each query has a bitmask of its ancestors."""
    ancestors, start = torch.randint(2**60, (n.T + n.S,)).to(device), n.T - 60
    return lambda b, h, q, kv: (kv < start) | (((ancestors[q] >> (kv - start)) & 1) == 1)


def make_dense_mask(n, device):
    is_unmasked = (torch.rand(n.T, n.N, n.T + n.S) < 0.5).to(device).permute(1, 2, 0)
    is_unmasked[..., 128:256] = False
    return lambda b, h, q, kv: is_unmasked[h][q, kv]


MASK_MODS = {
    "causal": lambda n, device: lambda b, h, q, kv: q >= kv,
    "window": lambda n, device: lambda b, h, q, kv: (q - kv <= 40) & (kv <= q + h),
    "dilated": lambda n, device: lambda b, h, q, kv: ((q - kv).abs() < 99.5) & ((q - kv) % 3 == 0),
    "anticausal": lambda n, device: lambda b, h, q, kv: torch.logical_not(kv + q < n.T) ^ (b == 1),
    "empty": lambda n, device: lambda b, h, q, kv: kv < 0,
    "documents": make_document_mask,
    "prefix": make_prefix_mask,
    "neighborhood": make_neighborhood_mask,
    "tree": make_tree_mask,
    "dense": make_dense_mask,
}


def make_relative_bias(n, device):
    table = torch.randn(n.N, 2 * (n.T + n.S)).to(device)
    return lambda score, b, h, q, kv: score + table[h, kv - q]


def make_bucketed_bias(n, device):
    """Return a bias with T5's logarithmic distance buckets."""
    table = torch.randn(16, n.N).to(device, n.dtype)

    def score_mod(score, b, h, q, kv):
        distance = (q - kv).abs()
        log_bucket = (torch.log2(distance.clamp(min=1) / 4) * 2).long() + 4
        return score + functional.embedding(torch.where(distance < 4, distance, log_bucket.clamp(max=15)), table)[h]

    return score_mod


def make_gated_score_mod(n, device):
    """Return a `score_mod` that reads a 0-d tensor, a per-head tensor, and one tensor by both query and key."""
    gain, gates = torch.tensor(0.8).to(device), torch.randn(n.B, n.T + n.S).to(device)
    slopes = (torch.rand(n.N, 1) / 20).to(device)
    return lambda score, b, h, q, kv: (
        score * gain * torch.sigmoid(gates[b, kv] - gates[b][q]) - slopes[h] * torch.sqrt((q - kv).abs())
    )


SCORE_MODS = {
    "softcap": lambda n, device: lambda score, b, h, q, kv: 1.5 * torch.tanh(score / 1.5),
    "alibi": lambda n, device: lambda score, b, h, q, kv: score - torch.exp2(-(h + 1) * 8.0 / n.N) * (q - kv).abs(),
    "masking": lambda n, device: lambda score, b, h, q, kv: torch.where((q ^ kv) & 4 != 0, score, -math.inf),
    "relative": make_relative_bias,
    "buckets": make_bucketed_bias,
    "gated": make_gated_score_mod,
}

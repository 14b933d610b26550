"""A user's peer, with the names that version 0.1.0's own peer files used."""

from collections.abc import Iterator

import torch

from cann_bench.bench.inputs import Contestant, Inputs
from cann_bench.bench.layouts import Layout, layout, layouts


def contestants(inputs: Inputs) -> Iterator[Contestant]:
    for given in layouts(inputs):
        yield _contestant(given, layout(inputs, torch.float32, given.folded).q)


def _contestant(given: Layout, q: torch.Tensor) -> Contestant:
    bias = None if given.triangular else given.bias(torch.float32)
    k, v, scale = given.k.float(), given.v.float(), given.inputs.case.softmax_scale
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return given.enter(lambda: sdpa(q, k, v, bias, is_causal=given.triangular, scale=scale))

"""This user's baseline file has the names that `benchmarks/*_peer.py` used before they were renamed. Never edit it."""

from collections.abc import Iterator

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from cann_bench.bench.inputs import Contestant, Inputs
from cann_bench.bench.layouts import HeadsFirst, layout
from cann_bench.bench.workloads import dtype_name


def contestants(inputs: Inputs) -> Iterator[Contestant]:
    q, k, v = (inputs.joined(name).float().transpose(1, 2) for name in "qkv")
    mask = inputs.visible() if inputs.masked else None
    label = f"{dtype_name(q.dtype)} G={inputs.case.group}"
    yield Contestant(label, inputs, lambda: sdpa(q, k, v, mask), lambda result: result.transpose(1, 2))

    given: HeadsFirst = layout(inputs, torch.float32, folded=True)
    yield given.enter(lambda: sdpa(given.q, given.k, given.wide_v(), given.bias()))

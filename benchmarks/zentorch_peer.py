"""This file makes AMD's `zentorch_sdpa` a baseline for `cann-bench bench --peers`."""

from collections.abc import Iterator

import torch
import zentorch  # noqa: F401  (registers the op)

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import HeadsFirst, iter_layouts


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    return map(_bind_layout, iter_layouts(inputs))


def _bind_layout(layout: HeadsFirst) -> Implementation:
    """Bind `zentorch_sdpa`, which needs equal head dimensions. K and V are broadcast by a zero stride."""
    k, v = (tensor.expand(*layout.q.shape[:2], -1, -1) for tensor in (layout.k, layout.pad_v()))
    bias, scale = None if layout.use_causal_flag else layout.make_bias(), layout.inputs.case.softmax_scale
    mask = None if bias is None else bias[None, None]
    sdpa = torch.ops.zentorch.zentorch_sdpa.default
    return layout.make_implementation(
        lambda: sdpa(layout.q, k, v, is_causal=layout.use_causal_flag, attn_mask=mask, scale=scale)[0]
    )

"""The common path of the public functions that take `score_mod` and `mask_mod`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_bench.runtime.calls import run_attention
from cann_bench.runtime.functions import run_recorded_attention
from cann_bench.runtime.plans import Results
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import ProblemBuilder

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def run_attention_with_mods(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, builder: ProblemBuilder, tensors: Tensors, *arguments: Any
) -> Results:
    """Return `run_attention(builder, tensors, *arguments)` with both functions applied. `builder` rejects a bad q."""
    if (score_mod is None and mask_mod is None) or not isinstance(tensors["q"], Tensor):
        return run_attention(builder, tensors, *arguments)
    if torch.compiler.is_dynamo_compiling():
        from cann_bench.runtime.dynamo import trace_attention

        mods = {name: mod for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)) if mod is not None}
        return trace_attention(mods, builder, tensors, *arguments)
    return run_recorded_attention(Recording(tensors["q"].device, score_mod, mask_mod), builder, tensors, *arguments)

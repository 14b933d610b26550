"""Records `score_mod` and `mask_mod` under `torch.compile`, where Dynamo does not forward every operator to a proxy.

Dynamo traces the functions on ordinary tensors, between two opaque calls. When its graph runs or is traced further,
`_begin_recording` returns proxies instead, and `_end_recording` runs attention with their recording. Import this
module lazily, since `allow_in_graph` imports the compiler.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cann_bench.runtime import autocast, library
from cann_bench.runtime.calls import build_problem_from_fields, run_attention
from cann_bench.runtime.functions import run_recorded_attention
from cann_bench.runtime.internals import is_inferring_shapes
from cann_bench.runtime.plans import Results
from cann_bench.spec.problem import Settings
from cann_bench.spec.scores.recording import Recording, call_mod
from cann_bench.spec.scores.replay import INPUT_DTYPES
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import ProblemBuilder
from cann_bench.spec.window import Window


def trace_attention(mods: dict[str, Any], builder: ProblemBuilder, tensors: Tensors, *arguments: Any) -> Results:
    """Add attention to Dynamo's graph. `mods` maps "score_mod" or "mask_mod", or both, to a function."""
    tensors = autocast.cast_inputs(tensors)
    settings = builder(tensors, *arguments).settings
    if settings.dropout_p > 0:
        tensors["seed"] = library.draw_seed(tensors["q"].device)
    inputs = _begin_recording(tensors["q"], len(mods))
    with _OpaqueIndexingMode():
        results = {name: call_mod(name, mod, inputs[index]) for index, (name, mod) in enumerate(mods.items())}
    out, *lse = _end_recording(inputs[0][0], results, tensors, settings._asdict() | {"window": tuple(settings.window)})
    return out, lse[0] if lse else None


@torch.compiler.allow_in_graph
def _begin_recording(q: Tensor, mod_count: int) -> list[list[Any]]:
    if is_inferring_shapes():
        return [[q.new_empty((), dtype=dtype) for dtype in INPUT_DTYPES] for _ in range(mod_count)]
    recording = Recording(q.device)
    return [recording.make_inputs() for _ in range(mod_count)]


@torch.compiler.allow_in_graph
def _end_recording(score: Any, results: dict[str, Any], tensors: Tensors, fields: dict[str, Any]) -> list[Tensor]:
    tensors, settings = dict(tensors), Settings(**fields)._replace(window=Window(*fields["window"]))
    if isinstance(score, Tensor):  # Dynamo is inferring shapes, so only the outputs' metadata matters
        if isinstance(new_score := results.get("score_mod"), Tensor):
            tensors["q"] = tensors["q"] * new_score.sum()  # propagates `requires_grad` from captured tensors
        outputs = run_attention(build_problem_from_fields, tensors, *settings)
    else:
        for name, result in results.items():
            score.recording.add_output(name, result)
        outputs = run_recorded_attention(score.recording, build_problem_from_fields, tensors, *settings)
    return [tensor for tensor in outputs if tensor is not None]


class _OpaqueIndexingMode(TorchFunctionMode):
    """Hides indexing from Dynamo, which would call `item()` on a 0-d index."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.__name__ in ("__getitem__", "getitem"):
            return _index_tensor(*arguments)
        return function(*arguments, **(keywords or {}))


@torch.compiler.allow_in_graph
def _index_tensor(tensor: Any, index: Any) -> Any:
    if not is_inferring_shapes():
        return tensor[index]
    indices = index if isinstance(index, tuple) else (index,)
    return tensor[tuple(0 if isinstance(x, Tensor) and x.ndim == 0 else x for x in indices)]

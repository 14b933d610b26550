"""The keyword options that the general functions share."""

import inspect
from collections.abc import Callable
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from cann_bench.api.functions import MaskMod, ScoreMod
from cann_bench.spec.arguments import INDEX_DTYPES, INTEGER_TYPES, check_int
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import INPUT_AXES, Tensors, resolve_scales_name
from cann_bench.spec.validation import build_problem, make_window
from cann_bench.spec.window import MAX_OFFSET


class Options(TypedDict, total=False):
    """Options combine freely and apply in this order. Query i is at position `p = i + q_offset`."""

    q_offset: int | Tensor | None
    """An int or `[B]`, for a chunk of a longer sequence. None is each sequence's `T - S`."""
    q_rope: Tensor | None
    """Additional (RoPE) columns of q, laid out like it."""
    k_rope: Tensor | None
    """Additional (RoPE) columns of k, laid out and paged like it."""
    softmax_scale: float | None
    """Multiplies the scores. None is `1/sqrt(D + R)`; zero and negative values are used as they are."""
    softcap: float
    """If positive, a score becomes `softcap * tanh(score / softcap)`."""
    alibi_slopes: Tensor | None
    """`[N]` or `[B,N]`: adds `-slope * abs(p - j)` to the score of key j. It may require a gradient."""
    score_mod: ScoreMod | None
    """`score_mod(score, b, h, p, j)` gives the new score of key j, as in FlexAttention."""
    mask_mod: MaskMod | None
    """Key j is masked unless `mask_mod(b, h, p, j)`."""
    mask: Tensor | None
    """Bool (False is masked) or additive, broadcast to `[B,N,S,T]`. Not with packed queries."""
    causal: bool
    """Key j is masked unless `j <= p`."""
    window_size: tuple[int, int]
    """`(left, right)`: key j is masked unless `p - left <= j <= p + right`. -1 is unbounded."""
    sinks: Tensor | None
    """`[N]`: one extra logit per head in the softmax's denominator and the LSE, with no value."""
    dropout_p: float
    """The fraction of attention probabilities to drop, reproducibly under `torch.manual_seed`."""
    precise: bool
    """On an accelerator, keep the attention probabilities at full precision in the matmul with V."""
    out: Tensor | None
    """A tensor to write the output into. The call is then not differentiable."""
    out_dtype: torch.dtype | None
    """q's dtype, or float32 for partial results that will be merged."""


# An option is a tensor or a setting of the same name. A setting that is passed as a tensor takes the plural name.
_TENSOR_OPTIONS = frozenset([*INPUT_AXES, "out"])
_TENSOR_OR_SCALAR = {name: f"{name}s" for name in Settings._fields if f"{name}s" in INPUT_AXES}
_INTEGER_OPTIONS = frozenset(name for name, kind in Settings.__annotations__.items() if kind == int | None)
_OPTION_NAMES = frozenset(Options.__annotations__)


def check_option_names(function: Callable[..., Any], options: Options) -> None:
    for name in options:
        if name not in _OPTION_NAMES:
            parameters = [p.name for p in inspect.signature(function).parameters.values() if p.default is not p.empty]
            valid_names = ", ".join(sorted([*_OPTION_NAMES, *parameters]))
            raise TypeError(f"{function.__name__}() has no option {name!r}; its options are {valid_names}")


def to_position_tensor(name: str, value: int | Tensor, like: Any) -> Tensor:
    """Return an int `value` as a 0-d tensor on the device of `like`. Invalid tensors are left for validation."""
    if isinstance(value, Tensor) or not isinstance(like, Tensor):
        return cast(Tensor, value)
    if not isinstance(value, INTEGER_TYPES):
        raise TypeError(f"{name} must be an int or a tensor, got {type(value).__name__}")
    return torch.full((), check_int(name, value, 0, MAX_OFFSET), dtype=torch.int64, device=like.device)


def to_seqlen_hint(name: str, value: int | Tensor | None) -> int | None:
    """Return `value`, or None for a tensor: reading it would synchronize, and no result depends on a hint."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1 or value.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must be an int or a tensor of one, got {value.dtype} of shape {list(value.shape)}")
    return None


def split_arguments(tensors: Tensors, arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """Move the arguments that are tensors to `tensors`, and return the others."""
    scalars: list[tuple[str, Any]] = []
    for name, value in arguments.items():
        if name in _TENSOR_OPTIONS:
            if value is not None:
                tensors[name] = value
        elif name in _TENSOR_OR_SCALAR and isinstance(value, Tensor):
            tensors[resolve_scales_name(_TENSOR_OR_SCALAR[name], value)] = value
        elif name == "window_size" and isinstance(value, (tuple, list)):
            scalars.append((name, tuple([_check_int_option(f"{name}[{i}]", size) for i, size in enumerate(value)])))
        else:
            is_int = name in _INTEGER_OPTIONS and value is not None
            scalars.append((name, _check_int_option(name, value) if is_int else value))
    return scalars


def _check_int_option(name: str, value: Any) -> int:
    """Return `value` as an int. This runs on every call, since 2.0 would otherwise hit the cached plan for 2."""
    return value if type(value) is int else check_int(name, value, -MAX_OFFSET)


def build_problem_from_options(tensors: Tensors, *scalars: tuple[str, Any]) -> Problem:
    fields = dict(scalars)
    window = fields.pop("window_size", (-1, -1))
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(f"window_size must be a pair of ints (left, right), got {window!r}")
    return build_problem(tensors, Settings(window=make_window(fields.pop("causal", False), *window), **fields))

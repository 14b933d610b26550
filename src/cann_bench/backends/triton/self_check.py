"""Compares a kernel family with the portable one, once, on the user's device.

Gluon is experimental, so a new Triton may reject or miscompile a family's kernels. Calls then fall back to `portable`.
"""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.runtime.cache import get_cache_manager

from cann_bench.backends import Launch
from cann_bench.backends.triton.call import DeviceCall, make_call
from cann_bench.backends.triton.layout import PointerAlignment
from cann_bench.backends.triton.plan import KernelFamily
from cann_bench.backends.triton.portable import family as portable
from cann_bench.backends.triton.targets import Target
from cann_bench.spec.outputs import TRAINING_OUTPUTS, get_backward_specs, get_forward_specs
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem, make_window

BindCall = Callable[[DeviceCall, KernelFamily], Launch]

# A causal call with partial blocks, on so few SMs that each program takes several tiles and reuses every stage.
_SEQLEN_Q, _SEQLEN_K, _NUM_Q_HEADS, _NUM_SMS = 300, 450, 2, 2
_TOLERANCE = 2**-6  # of an output's largest element; rounding stays several times below it
_VERDICT_FILE = "self_check.txt"


class Probe(NamedTuple):
    """What the test call shares with the user's call."""

    device: torch.device
    target: Target
    dtype: torch.dtype
    head_dim: int
    rope_dim: int
    head_dim_v: int
    v_is_k: bool
    precise: bool
    is_backward: bool


_verdicts: dict[tuple[KernelFamily, Probe], bool] = {}


def passes_self_check(family: KernelFamily, call: DeviceCall, bind_call: BindCall) -> bool:
    """Return whether `family` agrees with the portable kernels on calls like `call`, and warn once if it does not."""
    problem = call.problem
    head_dims = problem.head_dim, problem.rope_dim, problem.head_dim_v
    options = call.v_is_k, problem.settings.precise, "grad_out" in call.tensors
    probe = Probe(call.device, call.target._replace(num_sms=_NUM_SMS), call.dtype, *head_dims, *options)
    if (family, probe) not in _verdicts:
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the comparison synchronizes
            return False
        try:
            failure = _get_stored_failure(family, call, probe, bind_call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        if failure:
            warn_of_fallback(call, failure)
        _verdicts[family, probe] = not failure
    return _verdicts[family, probe]


def warn_of_fallback(call: DeviceCall, failure: str) -> None:
    warnings.warn(
        f"cann_bench's kernels for {call.target.name} failed their self-check on Triton {triton.__version__}, "
        f"so slower portable kernels are used: {failure}",
        stacklevel=1,
    )


def _get_stored_failure(family: KernelFamily, call: DeviceCall, probe: Probe, bind_call: BindCall) -> str:
    """Return the result of `_compare_with_portable`, which is cached on disk until a kernel or Triton changes."""
    launches = family.plan_backward(call) if probe.is_backward else [family.plan_forward(call)]
    key = triton.__version__, probe[1:], [launch.kernel.function.cache_key for launch in launches]
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    path = cache.get_file(_VERDICT_FILE) or cache.put(_compare_with_portable(family, probe, bind_call), _VERDICT_FILE)
    return Path(path).read_text()


def _compare_with_portable(family: KernelFamily, probe: Probe, bind_call: BindCall) -> str:
    """Return a description of the first output of `family` that differs from the portable one, or ""."""
    generator = torch.Generator().manual_seed(0)  # the user's random state is untouched

    def draw_rows(seqlen: int, num_heads: int, width: int) -> torch.Tensor:
        return torch.randn(1, seqlen, num_heads, width, generator=generator, device="cpu").to(probe.device, probe.dtype)

    def run_pass(family: KernelFamily, specs: dict, tensors: Tensors) -> Tensors:
        outputs = {
            name: torch.full(shape, torch.nan, dtype=dtype, device=probe.device)
            for name, (shape, _, dtype) in specs.items()
        }
        tensors = tensors | outputs
        bind_call(make_call(problem, tensors, PointerAlignment(v_is_k=probe.v_is_k), probe.target), family)(tensors)
        return outputs

    inputs = {"q": draw_rows(_SEQLEN_Q, _NUM_Q_HEADS, probe.head_dim), "k": draw_rows(_SEQLEN_K, 1, probe.head_dim)}
    inputs["v"] = inputs["k"][..., : probe.head_dim_v] if probe.v_is_k else draw_rows(_SEQLEN_K, 1, probe.head_dim_v)
    if probe.rope_dim:
        inputs["q_rope"] = draw_rows(_SEQLEN_Q, _NUM_Q_HEADS, probe.rope_dim)
        inputs["k_rope"] = draw_rows(_SEQLEN_K, 1, probe.rope_dim)
    problem = build_problem(inputs, Settings(window=make_window(True, -1, -1), precise=probe.precise))
    specs = get_forward_specs(problem)
    if probe.is_backward:
        inputs |= run_pass(portable, get_forward_specs(problem, TRAINING_OUTPUTS), inputs)
        inputs["grad_out"] = draw_rows(_SEQLEN_Q, _NUM_Q_HEADS, probe.head_dim_v)
        specs = get_backward_specs(problem, inputs, with_mask=False)

    actual = run_pass(family, specs, inputs)
    for name, expected in run_pass(portable, specs, inputs).items():
        error = float((actual[name].float() - expected).abs().max() / expected.abs().max())
        if not error <= _TOLERANCE:
            return f"{name} differs by {error:.2g} of its largest element"
    return ""

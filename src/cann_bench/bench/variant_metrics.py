"""This module defines the `variants` suite, which times `score_mod` and `mask_mod` and their compilation."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import product
from tempfile import TemporaryDirectory

import torch

import cann_bench
from cann_bench.accuracy import get_gradient_tolerance
from cann_bench.bench import calls
from cann_bench.bench.inputs import Implementation, Inputs, make_inputs
from cann_bench.bench.metrics import Measurement, Metric, MissingBaseline, measure_time_ratio, run_in_subprocess
from cann_bench.bench.runner import BaselineCall, BenchConfig, make_timed_call, validate_baselines
from cann_bench.bench.timing import time_interleaved
from cann_bench.bench.variant_baselines import bind_compiled_flex, bind_dense_sdpa, get_block_mask
from cann_bench.bench.variants import VARIANTS
from cann_bench.bench.verification import ReferenceSample
from cann_bench.bench.workloads import Case, get_dtype_name

VariantBaseline = Callable[[torch.dtype, Inputs], Iterable[Implementation]]

_CPU = torch.device("cpu")
_CASE_2K = Case("2k", "mha", torch.float16, 1, 2048, 2048, 8, 8, 64, layout="BNSD")
# SDPA's backward pass parallelizes only over heads, so this case has two.
_CASE_16K = Case("16k", "mha", torch.float16, 1, 16_384, 16_384, 2, 2, 64, layout="BNSD")
_CASE_2K_BF16 = _CASE_2K._replace(name="2k-bf16", dtype=torch.bfloat16)
_DTYPE_TRIAL_CASE = _CASE_2K._replace(name="trial", q_len=1024, kv_len=1024, q_heads=2, kv_heads=2)
_MAX_DTYPE_SLOWDOWN = 1.5  # relative to the fastest dtype on the trial case


def _make_variant_inputs(name: str, case: Case, backward: bool = False) -> Inputs:
    variant = VARIANTS[name](case)
    for parameter in variant.parameters:
        parameter.requires_grad_(backward)
    return Inputs(case, make_inputs(case, _CPU, backward).tensors, variant=variant)


def _bind_mod_functions(inputs: Inputs) -> Implementation:
    ours = calls.bind_attention(inputs, score_mod=inputs.variant.score_mod, mask_mod=inputs.variant.mask_mod)
    return ours._replace(operands=ours.operands + inputs.variant.parameters)


def _bind_block_mask(inputs: Inputs) -> Implementation:
    q, k, v = (inputs.tensors[name].transpose(1, 2) for name in "qkv")
    run = partial(cann_bench.flex_attention, q, k, v, inputs.variant.score_mod, get_block_mask(inputs))
    return Implementation("flex_attention", inputs, run, lambda output: output.transpose(1, 2))


def _validate_dtypes(
    baseline: VariantBaseline, dtypes: Iterable[torch.dtype], sample: ReferenceSample, backward: bool
) -> tuple[list[BaselineCall], dict[str, str]]:
    torch.compiler.reset()  # at its recompile limit, Dynamo would fall back to unfused eager execution
    return validate_baselines({get_dtype_name(dtype): partial(baseline, dtype) for dtype in dtypes}, sample, backward)


@cache
def _select_dtypes(baseline: VariantBaseline, dtype: torch.dtype, backward: bool, budget: float) -> list[torch.dtype]:
    """Return `dtype` and float32, except one that is far slower: an emulated dtype takes minutes on a long case."""
    dtypes = [dtype, torch.float32]
    inputs = _make_variant_inputs("prefix", _DTYPE_TRIAL_CASE._replace(dtype=dtype), backward)
    baseline_calls, _ = _validate_dtypes(baseline, dtypes, ReferenceSample(inputs), backward)
    if len(baseline_calls) < len(dtypes):
        return dtypes
    times = time_interleaved([call.run for call in baseline_calls], _CPU, budget)
    return [dtype for dtype, seconds in zip(dtypes, times, strict=True) if seconds <= _MAX_DTYPE_SLOWDOWN * min(times)]


def _measure_speedup(backward: bool, variant: str, case: Case, config: BenchConfig) -> Measurement | MissingBaseline:
    """Return our speed-up over SDPA for forward plus backward if `backward` is set, or else over FlexAttention."""
    inputs = _make_variant_inputs(variant, case, backward)
    ours = _bind_mod_functions(inputs) if backward else _bind_block_mask(inputs)
    baseline, sample = bind_dense_sdpa if backward else bind_compiled_flex, ReferenceSample(inputs)
    gradient_error = sample.measure_gradient_error(ours) if backward else 0.0
    passed = sample.check_output(ours).passed and gradient_error <= get_gradient_tolerance(case.dtype)
    dtypes = _select_dtypes(baseline, case.dtype, backward, config.budget)
    baseline_calls, skipped = _validate_dtypes(baseline, dtypes, sample, backward)
    if not baseline_calls:
        return MissingBaseline("; ".join(dict.fromkeys(skipped.values())), passed)
    timed_calls = [make_timed_call(ours, backward), *(call.run for call in baseline_calls)]
    seconds, *baseline_times = time_interleaved(timed_calls, _CPU, config.budget)
    return Measurement(min(baseline_times) / seconds, passed, (min(baseline_times), seconds))


def _measure_overhead(variant: str, case: Case, config: BenchConfig) -> Measurement:
    inputs = _make_variant_inputs(variant, case)
    builtin_call = calls.bind_attention(inputs, **inputs.variant.builtin_options or {})
    return measure_time_ratio(_bind_mod_functions(inputs), builtin_call, config)


def _measure_startup(warmup_runs: int, variant: str, case: Case, config: BenchConfig) -> Measurement:
    """Return the time of a process's first call, after `warmup_runs` processes have filled the kernel cache."""
    with TemporaryDirectory() as directory:
        measure = partial(run_in_subprocess, _time_first_call, variant, case, directory, torch.get_num_threads())
        return [measure() for _ in range(warmup_runs + 1)][-1]


def _time_first_call(variant: str, case: Case, cache_directory: str, num_threads: int) -> Measurement:
    torch.set_num_threads(num_threads)
    inputs = _make_variant_inputs(variant, case)
    calls.bind_attention(inputs, causal=True).run()  # loads the kernels from the default cache
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    ours, start = _bind_mod_functions(inputs), time.perf_counter()
    output = ours.run()
    seconds = time.perf_counter() - start
    return Measurement(seconds, ReferenceSample(inputs).check_output(ours._replace(run=lambda: output)).passed)


def _iter_metrics(prefix: str, label: str, measure: Callable, names: Iterable[str], *cases: Case) -> Iterator[Metric]:
    """Yield a metric for each of `cases` and each variant in `names`."""
    for case, variant in product(cases, names):
        named_case = case._replace(name=f"{prefix}-{variant}-{case.name}")
        yield Metric(named_case, label, partial(measure, variant), include_in_mean=True)


_iter_forward = partial(_iter_metrics, "forward", "compiled FlexAttention / ours", partial(_measure_speedup, False))
_iter_training = partial(_iter_metrics, "training", "SDPA / ours, with backward", partial(_measure_speedup, True))
_TENSOR_VARIANTS = "documents", "learned"  # their functions capture tensors
_BIAS_VARIANTS = [variant for variant in VARIANTS if variant != "softcap"]  # SDPA has no soft cap
_BUILTIN_VARIANTS = "causal", "window", "softcap", "alibi"
VARIANT_METRICS = [
    *_iter_forward(VARIANTS, _CASE_2K, _CASE_16K),
    *_iter_forward(["causal", *_TENSOR_VARIANTS], _CASE_2K_BF16),
    *_iter_training(_BIAS_VARIANTS, _CASE_2K),
    *_iter_training([variant for variant in _BIAS_VARIANTS if variant != "learned"], _CASE_16K),
    *_iter_training(["learned"], _CASE_16K._replace(q_heads=1, kv_heads=1)),  # SDPA needs several GiB per head
    *_iter_training(_TENSOR_VARIANTS, _CASE_2K_BF16),
    *_iter_metrics("option", "functions / built-in options", _measure_overhead, _BUILTIN_VARIANTS, _CASE_2K, _CASE_16K),
    *_iter_metrics("first", "seconds, new variant", partial(_measure_startup, 0), _TENSOR_VARIANTS, _CASE_2K),
    *_iter_metrics("cached", "seconds, in a later process", partial(_measure_startup, 1), _TENSOR_VARIANTS, _CASE_2K),
]

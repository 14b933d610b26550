"""This module defines the metric suites: the cost of serving features, scaling, and memory use."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cann_bench.bench import baselines, calls
from cann_bench.bench.inputs import Implementation, Inputs, make_inputs, make_uniform
from cann_bench.bench.metrics import Measurement, Metric, measure_time_ratio, run_in_subprocess
from cann_bench.bench.runner import BenchConfig, validate_baselines
from cann_bench.bench.timing import time_interleaved
from cann_bench.bench.variant_metrics import VARIANT_METRICS
from cann_bench.bench.variants import make_document_offsets
from cann_bench.bench.verification import ReferenceSample
from cann_bench.bench.workloads import Case
from cann_bench.spec.formats import FLOAT8, INT4, INT8, Format


def _compare_with_sdpa(ours: Implementation, sdpa: baselines.Baseline, config: BenchConfig) -> Measurement:
    """Return the time of `ours` over that of the fastest implementation of `sdpa`."""
    sample = ReferenceSample(ours.inputs)
    passed = sample.check_output(ours).passed
    sdpa_calls, skipped = validate_baselines({"sdpa": sdpa}, sample)
    if skipped:
        raise RuntimeError(f"the SDPA baseline failed on {ours.inputs.case.name}: {skipped}")
    seconds, *times = time_interleaved([ours.run, *(call.run for call in sdpa_calls)], config.device, config.budget)
    return Measurement(seconds / min(times), passed, (seconds, min(times)))


def _measure_paged(case: Case, config: BenchConfig) -> Measurement:
    inputs = make_inputs(case, config.device)
    return measure_time_ratio(calls.bind_paged_cache(inputs), calls.bind_attention(inputs), config)


def _split_documents(inputs: Inputs, fraction: float) -> tuple[Tensor, Inputs]:
    """Return the `cu_seqlens` of `make_document_offsets`, and `inputs` with the mask of those documents."""
    cu_seqlens = make_document_offsets(inputs.case.kv_len, fraction).to(inputs.device)
    doc_id = torch.repeat_interleave(cu_seqlens.diff())
    return cu_seqlens, Inputs(inputs.case, inputs.tensors, inputs.make_mask() & (doc_id[:, None] == doc_id))


def _measure_varlen(case: Case, config: BenchConfig) -> Measurement:
    inputs = make_inputs(case, config.device)
    cu_seqlens, varlen_inputs = _split_documents(inputs, 0.4)
    work_ratio = int(varlen_inputs.make_mask().count_nonzero()) / case.unmasked_pair_count
    ours = calls.bind_varlen(varlen_inputs, cu_seqlens)
    return measure_time_ratio(ours, calls.bind_attention(inputs), config, work_ratio)


def _measure_window(case: Case, config: BenchConfig) -> Measurement:
    inputs, size = make_inputs(case, config.device), case.kv_len // 16 - 1
    ours = calls.bind_attention(Inputs(case, inputs.tensors, inputs.make_mask().triu(-size)), window_size=(size, 0))
    return measure_time_ratio(ours, calls.bind_attention(inputs), config)


def _measure_mask(case: Case, config: BenchConfig) -> Measurement:
    """Return our speed-up over SDPA with a document mask if `case.causal`, or else a mask of 75% key padding."""
    inputs = make_inputs(case, config.device)
    padding = torch.arange(case.kv_len, device=config.device) < case.kv_len // 4
    mask = _split_documents(inputs, 0.2)[1].make_mask() if case.causal else padding.expand(case.q_len, -1)
    ours = calls.bind_attention(Inputs(case, inputs.tensors, mask), mask=mask, causal=False)
    time_ratio, passed, seconds = _compare_with_sdpa(ours, baselines.bind_sdpa, config)
    return Measurement(1 / time_ratio, passed, seconds[::-1])


def _measure_float8_cache(case: Case, config: BenchConfig) -> Measurement:
    inputs = make_inputs(case, config.device)
    inputs = inputs.replace_tensors(**{name: inputs.tensors[name].to(FLOAT8.dtype).to(case.dtype) for name in "kv"})
    ours = calls.bind_kv_cache(inputs, lambda x: x.to(FLOAT8.dtype))
    return measure_time_ratio(ours, calls.bind_kv_cache(inputs), config)


def _measure_quantized(format: Format, case: Case, config: BenchConfig) -> Measurement:
    ours = calls.bind_quantized_cache(make_inputs(case, config.device), format)
    return measure_time_ratio(ours, calls.bind_kv_cache(ours.inputs), config)


def _measure_topk(case: Case, config: BenchConfig) -> Measurement:
    """Return the time to gather the keys by `indices` from a cache 16 times as long, over that of a dense call."""
    inputs, cache_len = make_inputs(case, config.device), 16 * case.kv_len
    inputs = inputs.replace_tensors(v=inputs.tensors["k"])
    permutations = torch.stack([calls.make_permutation(cache_len, seed) for seed in range(case.batch)])
    indices = permutations[:, : case.kv_len].to(config.device)

    def scatter_keys(keys: Tensor) -> Tensor:
        cache = make_uniform((case.batch, cache_len, *keys.shape[2:]), case.dtype, config.device, seed=9)
        cache[torch.arange(case.batch, device=config.device)[:, None], indices] = keys
        return cache

    sparse = calls.bind_kv_cache(inputs, scatter_keys, indices=indices[:, None].int())
    return measure_time_ratio(sparse, calls.bind_kv_cache(inputs), config)


def _measure_call_overhead(case: Case, config: BenchConfig) -> Measurement:
    ours = config.bind_function(make_inputs(case, config.device))
    same_dtype_calls = [call for call in baselines.bind_sdpa(ours.inputs) if call.operands[0].dtype == case.dtype]
    return _compare_with_sdpa(ours, lambda _: same_dtype_calls, config)


def _measure_thread_scaling(case: Case, config: BenchConfig) -> Measurement:
    ours, default_threads = config.bind_function(make_inputs(case, config.device)), torch.get_num_threads()

    def run_with_threads(num_threads: int) -> Tensor:
        torch.set_num_threads(num_threads)
        try:
            return ours.run()
        finally:
            torch.set_num_threads(default_threads)

    one_thread, two_threads = (ours._replace(run=partial(run_with_threads, count)) for count in (1, 2))
    return measure_time_ratio(one_thread, two_threads, config)


def _measure_kv_scaling(case: Case, config: BenchConfig) -> Measurement:
    long, short = (make_inputs(case._replace(kv_len=factor * case.kv_len), config.device) for factor in (10, 1))
    return measure_time_ratio(config.bind_function(long), config.bind_function(short), config)


def _measure_memory(case: Case, config: BenchConfig) -> Measurement:
    """Return the MiB that a call uses beyond its output. It needs a new process, with no scratch memory to reuse."""
    torch.set_num_threads(2)
    config.bind_function(make_inputs(case._replace(batch=1, q_len=1, kv_len=1), config.device)).run()  # warm-up
    ours = config.bind_function(make_inputs(case, config.device))
    output, peak_bytes = measure_peak_rss_growth(ours.run)
    passed = ReferenceSample(ours.inputs).check_output(ours._replace(run=lambda: output)).passed
    return Measurement(max(peak_bytes - output.nbytes, 0) / 2**20, passed)


def measure_peak_rss_growth(call: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """Return `call()` and the peak growth of the resident set size during it, in bytes. This needs Linux and glibc."""

    def read_peak_rss() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # otherwise `call` could reuse freed blocks that are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_rss = read_peak_rss()
    return call(), read_peak_rss() - initial_rss


def _make_mha(name: str, batch: int, q_len: int, kv_len: int, q_heads: int, kv_heads: int) -> Case:
    return Case(name, "mha", torch.float16, batch, q_len, kv_len, q_heads, kv_heads, 128, causal=True)


def _make_mla(name: str, batch: int, q_len: int, kv_len: int) -> Case:
    return Case(name, "mla", torch.bfloat16, batch, q_len, kv_len, 128, 1, 512, 64, causal=True)


_MEMORY_CASES = [
    _make_mha("mha-prefill", 1, 2048, 40_960, 2, 2),
    _make_mha("mha-decode", 1, 1, 40_960, 16, 16),
    _make_mla("mla-prefill", 1, 16, 40_960),
    _make_mla("mla-decode", 4, 1, 40_960),
]
METRIC_SUITES = {
    "serving": [
        Metric(_make_mha("paged-mha", 16, 1, 1024, 32, 32), "pages of 16 / dense", _measure_paged),
        Metric(_make_mha("paged-gqa", 16, 1, 4096, 32, 8), "pages of 16 / dense", _measure_paged),
        Metric(_make_mha("paged-chunk", 2, 256, 2048, 32, 8), "pages of 16 / dense", _measure_paged),
        Metric(_make_mla("paged-mla", 16, 1, 2048), "pages of 16 / dense", _measure_paged),
        Metric(_make_mha("uneven", 1, 8192, 8192, 4, 4), "packed / its work when dense", _measure_varlen),
        Metric(_make_mha("window", 1, 8192, 8192, 4, 4), "window of 512 / causal", _measure_window),
        Metric(_make_mha("mask-documents", 1, 4096, 4096, 4, 4), "SDPA / ours", _measure_mask),
        Metric(_make_mha("mask-padding", 1, 4096, 4096, 4, 4)._replace(causal=False), "SDPA / ours", _measure_mask),
        Metric(_make_mha("fp8-mha", 16, 1, 2048, 32, 32), "fp8 cache / float16", _measure_float8_cache),
        Metric(_make_mha("fp8-gqa", 32, 1, 4096, 32, 8), "fp8 cache / float16", _measure_float8_cache),
        Metric(_make_mha("int8-mha", 16, 1, 2048, 32, 32), "int8 cache / float16", partial(_measure_quantized, INT8)),
        Metric(_make_mha("int8-gqa", 32, 1, 4096, 32, 8), "int8 cache / float16", partial(_measure_quantized, INT8)),
        Metric(_make_mha("int4-mha", 16, 1, 2048, 32, 32), "4-bit cache / float16", partial(_measure_quantized, INT4)),
        Metric(_make_mla("top-k", 8, 1, 2048), "2,048 of 32,768 / dense", _measure_topk),
    ],
    "scaling": [
        Metric(Case("tiny", "mha", torch.bfloat16, 1, 1, 16, 8, 8, 64), "ours / SDPA", _measure_call_overhead),
        Metric(_make_mha("threads-prefill", 1, 4096, 4096, 1, 1), "one thread / two", _measure_thread_scaling),
        Metric(_make_mla("threads-decode", 1, 1, 8192), "one thread / two", _measure_thread_scaling),
        Metric(_make_mha("keys", 1, 1, 8192, 32, 32), "ten times the keys / once", _measure_kv_scaling),
    ],
    "memory": [
        Metric(case, "MiB beyond the result", partial(run_in_subprocess, _measure_memory)) for case in _MEMORY_CASES
    ],
    "variants": VARIANT_METRICS,
}

"""Every timed implementation matches the reference, and the accuracy checks detect one that does not."""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cann_bench import reference
from cann_bench.accuracy import measure_accuracy
from cann_bench.bench import baselines, calls
from cann_bench.bench.inputs import make_inputs
from cann_bench.bench.runner import BenchConfig, run_case
from cann_bench.bench.verification import ReferenceSample
from cann_bench.bench.workloads import Case

CPU = torch.device("cpu")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CASES = [
    Case("cross", "mha", torch.float32, 2, 70, 33, 3, 3, 40, scale=0.7),
    Case("prefill", "mha", torch.bfloat16, 2, 75, 75, 6, 2, 32, causal=True, scale=0.7),
    Case("narrow-v", "mha", torch.float16, 1, 40, 90, 2, 2, 48, causal=True, scale=0.7, v_dim=32),
    Case("decode", "mha", torch.float16, 3, 1, 600, 4, 2, 64, causal=True, scale=0.7),
    Case("latent", "mla", torch.float16, 2, 3, 21, 24, 1, 64, 16, causal=True, layout="BNSD", scale=0.7),
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def assert_matches_reference(baseline, case):
    inputs = make_inputs(case, CPU)
    expected, _ = reference.attention(**inputs.tensors, causal=case.causal, softmax_scale=case.scale)
    errors = {call.label: measure_accuracy(call.unpack(call.run()), expected).l2 for call in baseline(inputs)}
    assert errors and all(error < 0.02 for error in errors.values()), errors


@parametrize_cases
@pytest.mark.parametrize("name", ["sdpa", "blas", pytest.param("flash", marks=pytest.mark.slow)])
def test_pytorch_baselines_match_reference(name, case):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # an unfused baseline would inflate our speed-up
        assert_matches_reference(baselines.PYTORCH_BASELINES[name], case)


@parametrize_cases
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.slow
def test_uncompiled_flex_matches_reference(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_matches_reference(baselines.bind_flex, case)


@parametrize_cases
@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")
@pytest.mark.slow
def test_openvino_matches_reference_and_imports_no_telemetry(case):
    assert_matches_reference(baselines.load_baseline(str(BENCHMARKS / "openvino_peer.py"))[1], case)
    assert not [name for name in sys.modules if name.startswith("openvino") and "telemetry" in name]


@parametrize_cases
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("zentorch"), reason="needs zentorch")
def test_zentorch_matches_reference(case):
    assert_matches_reference(baselines.load_baseline(str(BENCHMARKS / "zentorch_peer.py"))[1], case)


@parametrize_cases
@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])), reason="needs onnx, onnxruntime")
def test_onnxruntime_matches_reference_and_rejects_masks(case):
    _, baseline = baselines.load_baseline(str(BENCHMARKS / "onnxruntime_peer.py"))
    assert_matches_reference(baseline, case._replace(causal=False))
    result = run_case(case._replace(q_len=2, causal=True), BenchConfig(CPU, {"onnxruntime": baseline}, 1e-6))
    assert result.skipped == {"onnxruntime": "its fused kernel does not support masks"}


@parametrize_cases
@pytest.mark.skipif("GGML_LIBRARY" not in os.environ, reason="needs GGML_LIBRARY")
def test_ggml_matches_reference(case):
    assert_matches_reference(baselines.load_baseline(str(BENCHMARKS / "ggml_peer.py"))[1], case)


@parametrize_cases
@pytest.mark.parametrize("function", calls.FUNCTIONS)
def test_public_functions_match_reference(function, case):
    assert_matches_reference(lambda inputs: [calls.FUNCTIONS[function](inputs)], case)


@pytest.mark.parametrize("case", [CASES[1], CASES[4]], ids=lambda case: case.name)
@pytest.mark.parametrize("function", ["operator", "varlen", "sdpa"])
def test_gradients_are_checked_and_timed(function, case):
    config = BenchConfig(CPU, {"sdpa": baselines.bind_sdpa}, 1e-6, calls.FUNCTIONS[function], backward=True)
    result = run_case(case, config)
    assert result.passed and result.gradient_error > 0
    assert result.baseline_seconds["sdpa"] and not result.skipped


def bind_transformed(transform, inputs):
    ours = calls.bind_operator(inputs)
    return ours._replace(run=lambda: transform(ours.run()))


def test_wrong_gradient_fails_despite_correct_output():
    bind_doubled_gradient = partial(bind_transformed, lambda out: out + (out - out.detach()))
    result = run_case(CASES[1], BenchConfig(CPU, {}, 1e-6, bind_doubled_gradient, backward=True))
    assert result.accuracy.passed and not result.passed


def test_wrong_output_with_shared_kv_fails():
    def bind_function(inputs):
        return bind_transformed(lambda out: out * (1.01 if inputs.tensors["v"] is inputs.tensors["k"] else 1), inputs)

    result = run_case(CASES[4], BenchConfig(CPU, {}, 1e-6, bind_function))
    assert result.accuracy.passed and not result.passed


@pytest.mark.parametrize(("row", "value"), [((0, 0, 0), 9), ((-1, -1, -1), 9), ((1, 37, 4), torch.nan)])
def test_sample_detects_errors_in_first_and_last_rows_and_any_nan(row, value):
    def corrupt_row(output):
        output[row] = value
        return output

    inputs = make_inputs(CASES[1]._replace(batch=9), CPU)
    sample = ReferenceSample(inputs)
    assert sample.check_output(calls.bind_operator(inputs)).passed
    assert not sample.check_output(bind_transformed(corrupt_row, inputs)).passed


def test_baseline_error_ratio_uses_case_dtype():
    named_baselines = {
        "blas": baselines.bind_blocked_blas,
        "bfloat16": lambda inputs: [bind_transformed(Tensor.bfloat16, inputs)],
    }
    error_ratios = run_case(CASES[3], BenchConfig(CPU, named_baselines, 1e-6)).baseline_error_ratios
    assert error_ratios["blas"] == {"float32 folded": pytest.approx(1, abs=0.01)}
    assert error_ratios["bfloat16"] == {"attention": pytest.approx(8, rel=0.2)}  # 3 mantissa bits fewer than float16


def test_baseline_that_raises_keeps_its_earlier_implementations():
    def bind_then_raise(inputs):
        yield calls.bind_operator(inputs)
        raise NotImplementedError("no such layout\nand many details")

    result = run_case(CASES[0], BenchConfig(CPU, {"partial": bind_then_raise, "sdpa": baselines.bind_sdpa}, 1e-6))
    assert list(result.baseline_seconds) == ["partial", "sdpa"] and result.skipped == {"partial": "no such layout"}


def test_wrong_or_failing_baselines_are_skipped_with_reason():
    named_baselines = {"sdpa": baselines.bind_sdpa, "negated": lambda inputs: [bind_transformed(torch.neg, inputs)]}
    named_baselines["cudnn"] = baselines.PYTORCH_BASELINES["cudnn"]
    result = run_case(CASES[0], BenchConfig(CPU, named_baselines, 1e-6))
    assert list(result.baseline_seconds) == ["sdpa"]
    assert result.skipped.keys() == {"negated mha", "cudnn float32 folded"}
    assert result.skipped["negated mha"] == "wrong result"

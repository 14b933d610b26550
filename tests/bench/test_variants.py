import json

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import cann_bench
from cann_bench.bench import variant_baselines, variant_metrics
from cann_bench.bench.cli import main
from cann_bench.bench.inputs import Inputs, make_inputs
from cann_bench.bench.metric_suites import METRIC_SUITES
from cann_bench.bench.metrics import Measurement
from cann_bench.bench.runner import BenchConfig
from cann_bench.bench.variants import VARIANTS

CPU = torch.device("cpu")
CONFIG = BenchConfig(CPU, {}, 1e-6)
METRICS = {
    metric.case.name: metric._replace(case=metric.case._replace(q_len=160, kv_len=160, q_heads=2, kv_heads=2))
    for metric in METRIC_SUITES["variants"]
}
CASE = METRICS["forward-causal-2k"].case


@pytest.fixture(autouse=True)
def use_small_cases(monkeypatch):
    """Shrink the cases, and replace FlexAttention with SDPA because it takes many seconds to compile for each."""
    monkeypatch.setitem(METRIC_SUITES, "variants", list(METRICS.values()))
    monkeypatch.setattr(variant_metrics, "_DTYPE_TRIAL_CASE", CASE)
    monkeypatch.setattr(variant_metrics, "bind_compiled_flex", variant_baselines.bind_dense_sdpa)


def measure_metric(name):
    return METRICS[name].measure(METRICS[name].case, CONFIG)


@pytest.mark.parametrize(
    "name", [name for name in METRICS if name.startswith(("training", "option")) and name.endswith("2k")]
)
def test_metric_passes_check_and_equals_time_ratio(name):
    measurement = measure_metric(name)
    assert isinstance(measurement, Measurement) and measurement.passed
    assert measurement.value == pytest.approx(measurement.seconds[0] / measurement.seconds[1])


@pytest.mark.parametrize(("name", "ignored"), [("training-dilated-2k", "mask_mod"), ("option-alibi-2k", "score_mod")])
def test_ignored_mod_function_fails_check(name, ignored, monkeypatch):
    attention = cann_bench.attention
    monkeypatch.setattr(cann_bench, "attention", lambda **arguments: attention(**arguments | {ignored: None}))
    assert not measure_metric(name).passed


def test_wrong_parameter_gradient_fails_check(monkeypatch):
    attention = cann_bench.attention

    def attend_with_doubled_gradient(score_mod, **arguments):
        def doubled_score_mod(score, *indices):
            bias = score_mod(0.0, *indices)
            return score + (2 * bias - bias.detach())

        return attention(score_mod=doubled_score_mod, **arguments)

    monkeypatch.setattr(cann_bench, "attention", attend_with_doubled_gradient)
    assert not measure_metric("training-learned-2k").passed


def test_chunked_block_mask_equals_create_block_mask(monkeypatch):
    monkeypatch.setattr(variant_baselines, "_CHUNK_ROWS", 256)
    case = CASE._replace(q_len=700, kv_len=700)
    inputs = Inputs(case, make_inputs(case, CPU).tensors, variant=VARIANTS["prefix"](case))
    actual, expected = (
        variant_baselines.get_block_mask(inputs),
        create_block_mask(inputs.variant.mask_mod, 1, 1, 700, 700, CPU),
    )
    for actual_field, expected_field in zip(actual.as_tuple(), expected.as_tuple(), strict=True):
        assert (
            torch.equal(actual_field, expected_field)
            if isinstance(actual_field, torch.Tensor)
            else actual_field == expected_field
        )


def test_mean_excludes_metrics_without_baseline(tmp_path, monkeypatch, capsys):
    def bind_baseline(dtype, inputs):
        if "window" in inputs.case.name:
            raise RuntimeError("No working C++ compiler found\nand details")
        return variant_baselines.bind_dense_sdpa(dtype, inputs)

    monkeypatch.setattr(variant_metrics, "bind_compiled_flex", bind_baseline)
    names, path = [f"forward-{variant}-2k" for variant in ("causal", "window", "learned")], tmp_path / "variants.json"
    assert main(["bench", "variants", "-k", *names, "--budget", "1e-6", "--json", str(path)]) == 0
    assert "Skipped: the baseline (No working C++ compiler found) on forward-window-2k" in capsys.readouterr().out
    document = json.loads(path.read_text())
    causal, window, learned = document["figures"]
    assert window["passed"] and "value" not in window
    mean = (causal["value"] * learned["value"]) ** 0.5
    assert document["means"] == {"compiled FlexAttention / ours (2)": pytest.approx(mean)}


@pytest.mark.slow
def test_first_call_runs_in_subprocess_with_empty_cache(tmp_path):
    arguments = "documents", CASE, str(tmp_path), 1
    assert variant_metrics.run_in_subprocess(variant_metrics._time_first_call, *arguments).passed
    assert list(tmp_path.rglob("*.bin"))

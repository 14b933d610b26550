"""The `--json` files and the baseline file of release 0.1.0 still work. Never regenerate them."""

import json
from pathlib import Path

import pytest

from cann_bench.bench.cli import main

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")


def run_bench(tmp_path, *options):
    json_path = tmp_path / "now.json"
    assert main(["bench", "-k", "mha-01", "--budget", "1e-6", "--json", str(json_path), *map(str, options)]) == 0
    (result,) = json.loads(json_path.read_text())["results"]
    return result


def test_before_accepts_stored_case_results(tmp_path):
    stored_path = RELEASE_DIRECTORY / "bench_cases.json"
    result = run_bench(tmp_path, "--before", stored_path, "--peers")
    stored_result = json.loads(stored_path.read_text())["results"][0]
    assert result["ratios"]["before"] == stored_result["seconds"] / result["seconds"]


def test_json_keys_are_unchanged(tmp_path):
    result = run_bench(tmp_path, "--peers")
    stored_result = json.loads((RELEASE_DIRECTORY / "bench_cases.json").read_text())["results"][0]
    assert stored_result.keys() <= result.keys()
    assert stored_result["case"] == result["case"]
    assert result["floor"].keys() == {"flops", "traffic", "peak_rate", "streaming_rate", "bound"}


def test_before_rejects_stored_serving_results(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_bench(tmp_path, "--before", RELEASE_DIRECTORY / "bench_serving.json")
    assert "bench_serving.json must be the JSON of an earlier bench run over cases" in capsys.readouterr().err


def test_stored_baseline_file_runs(tmp_path):
    result = run_bench(tmp_path, "--peers", RELEASE_DIRECTORY / "plain_peer.py")
    assert list(result["variants"]["plain"]) == ["float16 folded", "float32 folded"]


def test_baseline_file_derived_from_bundled_files_runs(tmp_path):
    result = run_bench(tmp_path, "--peers", Path(__file__).with_name("derived_peer.py"))
    assert list(result["variants"]["derived"]) == ["float32 G=1", "float32 folded"]

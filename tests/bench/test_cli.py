import json
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import cann_bench
from cann_bench.bench import arguments, cli, machine, report, workloads
from cann_bench.bench.cli import main

SMALL_BENCH = "bench --shape 2 20 33 4 4 32 --causal --budget 1e-6"


def run_cli(command):
    return main(shlex.split(command.replace(os.sep, "/")))


@pytest.mark.slow
def test_run_prints_errors_and_times(capsys):
    assert run_cli("run") == 0
    stdout = capsys.readouterr().out
    assert all(
        text in stdout for text in ("MERE", "MARE", "PyTorch ms", machine.get_processor_name(torch.device("cpu")))
    )
    assert stdout.count(" ok") == 2


@pytest.mark.parametrize(
    "command", [pytest.param("run", marks=pytest.mark.slow), SMALL_BENCH, "bench scaling -k tiny --budget 1e-6"]
)
def test_wrong_result_exits_with_status_1(command, monkeypatch, capsys):
    mha = cann_bench.mha
    monkeypatch.setattr(cann_bench, "mha", lambda *args: mha(*args) * 1.02)
    monkeypatch.setattr(workloads, "EXAMPLES", workloads.EXAMPLES[:1])
    assert run_cli(command) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.slow
def test_bench_writes_json_and_chart_and_compares_with_previous_run(tmp_path):
    first, second, chart = (tmp_path / name for name in ("first.json", "second.json", "chart.svg"))
    assert run_cli(f"{SMALL_BENCH} --rope 8 --json {first} --chart {chart}") == 0
    assert run_cli(f"{SMALL_BENCH} --rope 8 --json {second} --before {first} --peers") == 0
    document = json.loads(first.read_text())
    (result,), (second_result,) = document["results"], json.loads(second.read_text())["results"]
    assert document["machine"]["processor"] in chart.read_text("utf-8")
    assert result["passed"] and result["function"] == "mla" and result["shared_seconds"] > 0
    assert result["ratios"]["fastest"] == min(result["ratios"][name] for name in ("sdpa", "blas"))
    assert result["ratios"]["floor"] == max(result["shares"].values())
    assert (
        second_result["variants"] == {}
        and second_result["ratios"]["before"] == result["seconds"] / second_result["seconds"]
    )


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.slow
def test_tables_fit_the_terminal(width, monkeypatch, capsys):
    monkeypatch.setattr(report, "_PIPED_WIDTH", width)
    assert run_cli("bench models -k 'llama1b-*' minicpm3-decode --budget 1e-6") == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= width
    assert sum(line.startswith("minicpm3-decode ") and line.endswith("ok") for line in lines) == 1
    assert any(line.startswith("All (3)") for line in lines)


def test_cases_after_time_limit_are_listed(capsys):
    assert run_cli("bench fresh --count 3 --budget 1e-6 --time-limit 1e-9 --peers") == 0
    assert "speculate-0.1 chunk-0.2" in capsys.readouterr().out.split("Not run")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info --device meta", "must be cpu, cuda"),
        ("run --device cuda:99", "finds no device cuda:99"),
        ("sweep --device cpu", "needs a GPU (cuda, cuda:1), got 'cpu'"),
        ("sweep --seconds 0", "must be positive"),
        ("bench -k mha-99", "no case matches 'mha-99'"),
        ("bench --peers unknown", "--peers takes sdpa, blas"),
        ("bench --budget 0", "must be positive"),
        ("bench --causal", "need --shape"),
        ("bench models --shape 1 1 1 1 1 1", "not both"),
        ("bench --shape 1 1 1 3 2 8", "multiple of H"),
        ("bench --shape 1 2 1 1 1 8 --causal", "at most T"),
        ("bench --shape 1 1 1 1 1 2000", "head size is 2000"),
        (f"bench --peers {__file__}", "must define contestants"),
        ("info --threads 99999999999", "Overflow"),
        ("bench --backward --function paged", "non-paged --function"),
        ("bench serving --backward", "takes no --backward"),
        ("bench --json no/such/directory.json", "directory that exists"),
        pytest.param("bench --chart chart.txt", "must end in", marks=pytest.mark.slow),
        (f"bench --before {__file__}", "JSON of an earlier"),
    ],
)
def test_invalid_arguments_are_rejected_before_timing(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_cli(command)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_memory_suite_requires_linux(platform, monkeypatch, capsys):
    monkeypatch.setattr(cli, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(SystemExit, match="2"):
        run_cli("bench memory")
    assert "the memory suite needs Linux" in capsys.readouterr().err


def test_sweep_requires_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        run_cli("sweep")
    assert f"the sweep needs a GPU, and PyTorch {torch.__version__} finds none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "device", "seconds"), [("", "cuda", 400), ("--seconds 2.5 --device cuda:1", "cuda:1", 2.5)]
)
def test_sweep_parses_device_and_time_limit(options, device, seconds, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    args = arguments.make_parser().parse_args(["sweep", *options.split()])
    assert (args.device, args.seconds) == (torch.device(device), seconds)


@pytest.mark.slow
def test_info_and_warmup(capsys):
    assert run_cli("warmup") == run_cli("info") == 0
    stdout = capsys.readouterr().out
    assert "back end: cpu" in stdout and f"threads: {torch.get_num_threads()}" in stdout


@pytest.mark.slow
def test_module_starts_without_numba_or_matplotlib():
    script = "import sys; sys.modules.update(numba=None, matplotlib=None); "
    script += "import runpy; runpy.run_module('cann_bench', run_name='__main__')"
    process = subprocess.run(
        [sys.executable, "-c", script, "bench", "--help"], capture_output=True, text=True, check=True
    )
    assert "--peers" in process.stdout


def test_processor_name_falls_back_to_platform_without_cpuinfo(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "Path", lambda _: tmp_path / "missing")
    monkeypatch.setattr(machine.platform, "processor", lambda: "arm")
    assert machine.get_processor_name(torch.device("cpu")) == "arm"

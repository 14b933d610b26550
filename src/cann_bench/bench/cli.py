"""This module implements the `cann-bench` commands. The exit status is 1 for a wrong result and 2 for bad arguments."""

import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any

import torch

from cann_bench.bench import arguments, baselines, calls, machine, report, workloads
from cann_bench.bench.inputs import make_inputs
from cann_bench.bench.metric_suites import METRIC_SUITES
from cann_bench.bench.runner import BenchConfig, run_case
from cann_bench.bench.workloads import Case

_ACCELERATOR_TIME_LIMIT = 420.0  # seconds; flex_attention recompiles for every case


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.make_parser()
    args = parser.parse_args(argv)
    args.budget = getattr(args, "budget", None) or (0.3 if args.device.type == "cpu" else 0.1)
    if args.device.index:
        torch.get_device_module(args.device).set_device(args.device)
    commands = {"run": _run_examples, "info": _print_info, "warmup": _compile_kernels, "sweep": _run_sweep}
    try:
        if args.threads:
            torch.set_num_threads(args.threads)
        command = _prepare_bench(args) if args.command == "bench" else commands[args.command]
    except (ValueError, ImportError, OSError, SyntaxError) as error:
        parser.error(str(error))
    return 0 if command(args) else 1


def _print_info(args: Namespace) -> bool:
    for name, value in machine.get_machine_info(args.device).items():
        report.print_line(f"{name}: {value}")
    return True


def _compile_kernels(args: Namespace) -> bool:
    start, processor = time.perf_counter(), machine.get_processor_name(args.device)
    if args.device.type == "cpu":
        import_module("cann_bench.backends.cpu.warmup").warmup()
    else:  # Triton specializes on head_dim and dtype, so only common values can be precompiled
        for case in report.track_progress(workloads.load_cases("cann")):
            calls.bind_operator(make_inputs(case, args.device)).run()
    report.print_line(f"Kernels for {processor} were ready in {time.perf_counter() - start:.1f} s")
    return True


def _run_sweep(args: Namespace) -> bool:
    import_module("cann_bench.bench.sweep").run_sweep(args.device, args.seconds)  # deferred, because it imports Triton
    return True


def _run_examples(args: Namespace) -> bool:
    report.print_line("Loading the kernels; their first use on a machine compiles them")
    report.print_line(report.format_machine(machine.get_machine_info(args.device)))
    config = BenchConfig(args.device, {"sdpa": baselines.bind_sdpa}, args.budget, check_all_rows=True)
    results = [run_case(case, config) for case in report.track_progress(workloads.EXAMPLES)]
    report.print_examples(results)
    return all(result.passed for result in results)


def _prepare_bench(args: Namespace) -> Callable[[Namespace], bool]:
    """Validate `args` and return the command to run, so that bad arguments raise before anything is timed."""
    custom_case = arguments.parse_custom_case(args)
    config = BenchConfig(args.device, {}, args.budget, calls.FUNCTIONS[args.function], args.backward)
    if custom_case:  # a minimal call lets the back end reject unsupported sizes
        config.bind_function(make_inputs(custom_case._replace(batch=1, q_len=1, kv_len=1), args.device)).run()
    if args.suite in METRIC_SUITES:
        if args.backward or args.chart or args.before or args.time_limit or args.peers is not None:
            raise ValueError(f"the {args.suite} suite takes no --backward, --chart, --before, --time-limit or --peers")
        if args.suite in ("serving", "variants") and args.function != "operator":
            raise ValueError(f"the {args.suite} suite takes no --function: each metric calls a fixed function")
        if args.suite != "serving" and args.device.type != "cpu":
            raise ValueError(f"the {args.suite} suite measures the CPU, got --device {args.device}")
        if args.suite == "memory" and sys.platform != "linux":
            raise ValueError("the memory suite needs Linux, where a process can reset its peak resident set size")
        cases = _filter_cases([metric.case for metric in METRIC_SUITES[args.suite]], args.cases)
        return partial(_run_metrics, cases, config)

    defaults = baselines.DEFAULTS.get(args.device.type, ["sdpa"])
    defaults = [name for name in defaults if name in baselines.DIFFERENTIABLE or not args.backward]
    sources = defaults if args.peers is None else args.peers
    if args.backward and (args.function.startswith("paged") or not set(sources) <= baselines.DIFFERENTIABLE):
        raise ValueError(f"--backward needs a non-paged --function and --peers in {sorted(baselines.DIFFERENTIABLE)}")
    if args.chart:
        import_module("cann_bench.bench.chart").check_format(args.chart)
    cases = _filter_cases([custom_case] if custom_case else _get_suite_cases(args), args.cases)
    previous_seconds = report.load_previous_seconds(args.before) if args.before else {}
    config = config._replace(baselines=dict(map(baselines.load_baseline, sources)))
    return partial(_run_cases, cases, config, previous_seconds)


def _get_suite_cases(args: Namespace) -> list[Case]:
    is_random = args.suite == "fresh"
    suite = workloads.iter_random_cases(args.seed) if is_random else workloads.load_cases(args.suite or "cann")
    cases = (case for case in suite if case.phase == "prefill" or not args.backward)
    return list(islice(cases, args.count if is_random else None))


def _filter_cases(cases: list[Case], patterns: list[str]) -> list[Case]:
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            raise ValueError(f"no case matches {pattern!r}; the names are {', '.join(case.name for case in cases)}")
    return [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]


def _run_cases(cases: list[Case], config: BenchConfig, previous_seconds: dict[str, float], args: Namespace) -> bool:
    time_limit = args.time_limit or (math.inf if config.device.type == "cpu" else _ACCELERATOR_TIME_LIMIT)
    deadline = time.monotonic() + time_limit
    machine_info, results = machine.get_machine_info(config.device), []
    for case in report.track_progress(cases):
        results.append(run_case(case, config))
        if time.monotonic() > deadline:
            break
    not_run = [case.name for case in cases[len(results) :]]

    suite_report = report.SuiteReport(results, list(config.baselines), config.backward, previous_seconds)
    report.print_line(title := report.format_machine(machine_info))
    suite_report.print_tables()
    if not_run:
        report.print_line(f"Not run within the time limit of {time_limit:g} s: {' '.join(not_run)}")
    _write_json(args, machine_info, suite_report.to_json() | {"not_run": not_run})
    if args.chart:
        import_module("cann_bench.bench.chart").draw_chart(suite_report, title, args.chart)
    return all(result.passed for result in results)


def _run_metrics(cases: list[Case], config: BenchConfig, args: Namespace) -> bool:
    machine_info = machine.get_machine_info(config.device)
    metrics = {metric.case: metric for metric in METRIC_SUITES[args.suite]}
    results = [(metrics[case], metrics[case].measure(case, config)) for case in report.track_progress(cases)]
    report.print_line(report.format_machine(machine_info))
    report.print_metrics(results)
    _write_json(args, machine_info, report.serialize_metrics(results))
    return all(result.passed for _, result in results)


def _write_json(args: Namespace, machine_info: dict[str, str], body: dict[str, Any]) -> None:
    if args.json:
        args.json.write_text(json.dumps({"machine": machine_info, "budget": args.budget} | body, indent=1) + "\n")

"""This module formats results as tables and JSON. Ratio names and JSON keys are a stored format."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from cann_bench.bench.baselines import PYTORCH_BASELINES
from cann_bench.bench.metrics import Measurement, Metric, MissingBaseline
from cann_bench.bench.runner import CaseResult
from cann_bench.bench.workloads import DTYPES, Case, get_dtype_name

TableRow = dict[str, str]
Ratios = dict[str, float | None]
MetricResults = list[tuple[Metric, Measurement | MissingBaseline]]

_PIPED_WIDTH = 320
_WORST_CASE_COUNT = 5
_LEFT_ALIGNED_COLUMNS = ("case", "cases", "shape", "metric")
_OPTIONAL_COLUMNS = ("GB/s", "GFLOP/s", "shape", "metric", "bound", "excess", "v is k")  # in the order of removal
_JSON_RESULT_KEYS = {
    "shared_kv_seconds": "shared_seconds",
    "baseline_seconds": "variants",
    "baseline_error_ratios": "excess",
    "skipped": "left_out",
    "roofline": "floor",
}
_JSON_ROOFLINE_KEYS = "flops", "traffic", "peak_rate", "streaming_rate", "bound"


def print_line(text: str) -> None:
    Console(highlight=False).print(text, markup=False, soft_wrap=True)


def _print_table(title: str, rows: list[TableRow]) -> None:
    """Print `rows` without empty columns, dropping optional columns until the table fits the terminal."""
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    for optional_column in _OPTIONAL_COLUMNS:
        if sum(2 + max(len(column), *(len(row[column]) for row in rows)) for column in columns) > console.width + 2:
            columns = [column for column in columns if column != optional_column]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(column, justify="left" if column in _LEFT_ALIGNED_COLUMNS else "right", overflow="fold")
    for row in rows:
        table.add_row(*(row[column] for column in columns), style="bold red" if row.get("check") == "WRONG" else None)
    print_line(f"\n{title}")
    console.print(table)


def track_progress(cases: Sequence[Case]) -> Iterator[Case]:
    """Yield `cases` with a progress bar on stderr. It has no refresh thread, which would disturb the timings."""
    console = Console(stderr=True, highlight=False)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for index, case in enumerate(cases):
            progress.update(task, completed=index, description=case.name, refresh=True)
            if not console.is_terminal:
                console.print(f"{index + 1}/{len(cases)} {case.name}")
            yield case


def format_machine(machine_info: dict[str, str]) -> str:
    threads = f", threads: {machine_info['threads']}" if "threads" in machine_info else ""
    return f"{machine_info['processor']}{threads}, torch {machine_info['torch']}"


def _format_number(value: float | None, template: str = "{:.2f}") -> str:
    return "" if value is None else template.format(value)


def _format_ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{4 if seconds < 1e-4 else 3 if seconds < 0.01 else 1}f}"


def _format_check(passed: bool) -> str:
    return "ok" if passed else "WRONG"


def _format_giga_range(rates: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{rate / 1e9:.1f}" for rate in (min(rates), max(rates))))


def _format_ratios(ratios: Ratios, error_ratios: Ratios) -> TableRow:
    cells = {"excess": _format_number(error_ratios["ours"])}
    for name, ratio in ratios.items():
        template = "{:.0%}" if name == "floor" else "{:.2f}"
        cells[name] = _format_number(ratio, template) + _format_number(error_ratios.get(name), " ({:.2f})")
    return cells


def _compute_geomean(values: Iterable[float | None]) -> float | None:
    """Return the geometric mean of the positive, finite `values`. An exact output's error ratio is zero or infinite."""
    valid_values = [value for value in values if value is not None and 0 < value < math.inf]
    return geometric_mean(valid_values) if valid_values else None


def _serialize_case(case: Case) -> dict[str, Any]:
    return case._asdict() | {"dtype": get_dtype_name(case.dtype)}


def _print_skipped(skipped: Iterable[tuple[str, str, Case]]) -> None:
    case_names: dict[str, list[str]] = {}
    for implementation, reason, case in skipped:
        case_names.setdefault(f"{implementation} ({reason})", []).append(case.name)
    for description, names in case_names.items():
        print_line(f"Skipped: {description} on {', '.join(names)}")


def print_examples(results: list[CaseResult]) -> None:
    error_rows, time_rows = [], []
    for result in results:
        print_line(f"{result.case.name}: {result.case}")
        label, accuracy, speedup = {"case": result.case.name}, result.accuracy, result.compute_speedup()
        errors = {"MERE": accuracy.mere, "MARE": accuracy.mare, "MARE with small values": accuracy.mare_all}
        cells = {column: f"{value:.1e}" for column, value in errors.items()}
        error_rows.append(label | cells | {"excess": f"{accuracy.excess:.3f}", "check": _format_check(result.passed)})
        cells = {"ms": _format_ms(result.seconds), "PyTorch ms": _format_ms(speedup and speedup * result.seconds)}
        time_rows.append(label | cells | {"speed-up": _format_number(speedup)})
    _print_table("Error of all elements against the float64 reference", error_rows)
    _print_table("Minimum time, against PyTorch's attention in its fastest layout and dtype", time_rows)


def print_metrics(results: MetricResults) -> None:
    rows = [
        {
            "case": metric.case.name,
            "shape": str(metric.case),
            "metric": metric.description,
            "ms": " / ".join(map(_format_ms, result.seconds)) if isinstance(result, Measurement) else "",
            "value": f"{result.value:.3f}" if isinstance(result, Measurement) else "no baseline",
            "check": _format_check(result.passed),
        }
        for metric, result in results
    ]
    _print_table("Metrics", rows)
    if means := _average_metrics(results):
        rows = [{"cases": name, "value": _format_number(mean, "{:.3f}")} for name, mean in means.items()]
        _print_table("Geometric means", rows)
    missing = [(metric, result) for metric, result in results if isinstance(result, MissingBaseline)]
    _print_skipped(("the baseline", result.reason, metric.case) for metric, result in missing)


def _average_metrics(results: MetricResults) -> Ratios:
    groups: dict[str, list[float]] = {}
    for metric, result in results:
        if metric.include_in_mean and isinstance(result, Measurement):
            groups.setdefault(metric.description, []).append(result.value)
    return {f"{description} ({len(values)})": _compute_geomean(values) for description, values in groups.items()}


def serialize_metrics(results: MetricResults) -> dict[str, Any]:
    rows = [_serialize_case(case) | {"figure": name} | result._asdict() for (case, name, *_), result in results]
    means = _average_metrics(results)
    return {"figures": rows} | ({"means": means} if means else {})


def load_previous_seconds(path: Path) -> dict[str, float]:
    """Return our time for each case name in the `--json` file at `path`."""
    try:
        return {result["case"]["name"]: result["seconds"] for result in json.loads(path.read_text())["results"]}
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} must be the JSON of an earlier bench run over cases") from error


def _get_utilization(result: CaseResult) -> Ratios:
    """Return the roofline fraction of `result` under the name of its bottleneck, and None under the other names."""
    peak_names = {dtype: f"peak {name}" for name, dtype in DTYPES.items()}
    bottleneck = peak_names[result.case.dtype] if result.roofline.bottleneck == "compute" else "streaming"
    return dict.fromkeys([*peak_names.values(), "streaming"]) | {bottleneck: result.roofline_fraction}


@dataclass
class SuiteReport:
    """A report presents `results` as ratios of times, in which higher is better."""

    results: list[CaseResult]
    baselines: list[str]
    backward: bool
    previous_seconds: dict[str, float] = field(default_factory=dict)  # from `--before`, indexed by case name

    def compute_ratios(self, result: CaseResult) -> Ratios:
        ratios = {baseline: result.compute_speedup([baseline]) for baseline in self.baselines}
        if len(self.baselines) > 1 and not set(self.baselines) <= set(PYTORCH_BASELINES):
            ratios["PyTorch"] = result.compute_speedup(PYTORCH_BASELINES)
        previous_seconds = self.previous_seconds.get(result.case.name)
        return ratios | {
            "fastest": result.compute_speedup(),
            "floor": result.roofline_fraction,
            "v is k": result.shared_kv_seconds and result.seconds / result.shared_kv_seconds,
            "before": previous_seconds and previous_seconds / result.seconds,
        }

    def get_error_ratios(self, result: CaseResult) -> Ratios:
        return {"ours": result.accuracy.excess} | {name: result.get_error_ratio(name) for name in self.baselines}

    def compute_means(self, get_ratios: Callable[[CaseResult], Ratios]) -> dict[str, Ratios]:
        """Return the geometric means of `get_ratios(result)` for each operator and phase, and for all results."""
        groups: dict[str, list[Ratios]] = {}
        for result in self.results:
            groups.setdefault(f"{result.case.op.upper()} {result.case.phase}", []).append(get_ratios(result))
        return {
            f"{name} ({len(rows)})": {key: _compute_geomean(row[key] for row in rows) for key in rows[0]}
            for name, rows in (*sorted(groups.items()), ("All", list(map(get_ratios, self.results))))
        }

    def find_worst_results(self) -> list[CaseResult]:
        ranked = sorted(self.results, key=lambda result: result.compute_speedup() or result.roofline_fraction)
        return ranked[:_WORST_CASE_COUNT]

    def print_tables(self) -> None:
        _, _, peak_rates, bandwidths = zip(*(result.roofline for result in self.results), strict=True)
        print_line(f"Roofline: {_format_giga_range(peak_rates)} GFLOP/s and {_format_giga_range(bandwidths)} GB/s")
        functions = ", ".join(dict.fromkeys(result.function for result in self.results))
        passes = "Forward and backward" if self.backward else "Forward"
        rows = list(map(self._format_row, self.results))
        _print_table(f"{passes} through {functions}: minimum time, speed-ups (L2 error ratio)", rows)
        if len(self.results) > 1:
            means, error_means = self.compute_means(self.compute_ratios), self.compute_means(self.get_error_ratios)
            rows = [{"cases": name} | _format_ratios(means[name], error_means[name]) for name in means]
            _print_table("Geometric means", rows)
            rows = [
                {"cases": name} | {key: _format_number(fraction, "{:.0%}") for key, fraction in fractions.items()}
                for name, fractions in self.compute_means(_get_utilization).items()
            ]
            _print_table("Roofline fraction by bottleneck", rows)
            columns = "case", "shape", "ms", "fastest", "floor", "bound"
            rows = [{key: row[key] for key in columns} for row in map(self._format_row, self.find_worst_results())]
            _print_table("Worst cases", rows)
        _print_skipped((*entry, result.case) for result in self.results for entry in result.skipped.items())

    def _format_row(self, result: CaseResult) -> TableRow:
        return {
            "case": result.case.name,
            "shape": str(result.case),
            "ms": _format_ms(result.seconds),
            "GFLOP/s": f"{result.roofline.flop_count / result.seconds / 1e9:.0f}",
            "GB/s": f"{result.roofline.byte_count / result.seconds / 1e9:.0f}",
            **_format_ratios(self.compute_ratios(result), self.get_error_ratios(result)),
            "bound": result.roofline.bottleneck,
            "check": _format_check(result.passed),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "backward": self.backward,
            "means": self.compute_means(lambda result: self.compute_ratios(result) | _get_utilization(result)),
            "mean_excess": self.compute_means(self.get_error_ratios),
            "worst": [result.case.name for result in self.find_worst_results()],
            "results": [self._serialize_result(result) for result in self.results],
        }

    def _serialize_result(self, result: CaseResult) -> dict[str, Any]:
        roofline, seconds = result.roofline, result.seconds
        return {_JSON_RESULT_KEYS.get(name, name): value for name, value in vars(result).items()} | {
            "case": _serialize_case(result.case),
            "accuracy": result.accuracy._asdict(),
            "floor": dict(zip(_JSON_ROOFLINE_KEYS, (*roofline, roofline.bottleneck), strict=True)),
            "shares": {"peak": roofline.compute_seconds / seconds, "streaming": roofline.memory_seconds / seconds},
            "ratios": self.compute_ratios(result),
        }

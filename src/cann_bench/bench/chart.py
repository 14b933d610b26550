"""This module plots a suite's speed-ups and roofline fractions."""

from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from cann_bench.bench.report import SuiteReport


def check_format(path: Path) -> None:
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart must end in .png, .svg or .pdf, got {path}")


def draw_chart(report: SuiteReport, title: str, path: Path) -> None:
    names = [result.case.name for result in report.results]
    ratios = [report.compute_ratios(result) for result in report.results]
    figure = Figure(figsize=(10, 2 + 0.2 * len(names)), layout="constrained")
    figure.suptitle(title)
    speedup_axes, roofline_axes = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))

    roofline_axes.barh(names, [row["floor"] for row in ratios], color="0.6")
    roofline_axes.xaxis.set_major_formatter(PercentFormatter(1))
    roofline_axes.set(xlabel="Fraction of the roofline", ylim=(len(names) - 0.5, -0.5))
    for baseline, marker in zip(report.baselines, cycle("osD^vP")):
        speedup_axes.plot([row[baseline] for row in ratios], names, marker, markersize=5, label=baseline)
    speedup_axes.set_xscale("log", base=2)
    speedup_axes.xaxis.set_major_formatter("{x:.3g}")
    speedup_axes.xaxis.set_minor_formatter(NullFormatter())
    speedup_axes.set_xlabel("Speed-up over each baseline")
    speedup_axes.grid(color="0.92")
    for axes in speedup_axes, roofline_axes:
        axes.axvline(1, color="black", linewidth=0.8)
    if report.baselines:
        figure.legend(loc="outside lower center", ncols=len(report.baselines), frameon=False)
    figure.savefig(path, dpi=120)

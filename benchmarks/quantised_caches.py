"""Time decoding from 8-bit and 4-bit caches against ggml's q8_0 and q4_0. Set GGML_LIBRARY, as for `ggml_peer.py`.

    python benchmarks/quantised_caches.py

ggml has a float16 scale per group of 32 columns. Ours is timed with that group size, and with one scale per row.
"""

import ggml_peer
import torch
from rich.console import Console
from rich.table import Table

from cann_bench.bench import calls
from cann_bench.bench.inputs import make_inputs
from cann_bench.bench.layouts import make_layout
from cann_bench.bench.machine import get_processor_name
from cann_bench.bench.metric_suites import METRIC_SUITES
from cann_bench.bench.timing import time_interleaved
from cann_bench.bench.verification import ReferenceSample
from cann_bench.spec.formats import INT4, INT8

CPU = torch.device("cpu")
FORMATS = {"int8": (INT8, "q8_0"), "int4": (INT4, "q4_0")}


def main() -> None:
    columns = "case", "shape", "ggml ms", "speed-up, groups of 32", "speed-up, per-row scales"
    table = Table(*columns, title=get_processor_name(CPU))
    for case in (metric.case for metric in METRIC_SUITES["serving"] if metric.case.name[:4] in FORMATS):
        (format, ggml_type), inputs = FORMATS[case.name[:4]], make_inputs(case, CPU)
        ours = [calls.bind_quantized_cache(inputs, format, scale_count) for scale_count in (case.head_dim // 32, 1)]
        layout = make_layout(ours[0].inputs, torch.float32)
        baseline, sample = ggml_peer.bind_layout(layout, layout.q, ggml_type), ReferenceSample(ours[0].inputs)
        if not all(sample.check_output(call).passed for call in ours) or not sample.check_output(baseline).l2 < 0.2:
            raise RuntimeError(f"an output of {case.name} failed the accuracy check")
        ggml_seconds, *times = time_interleaved([call.run for call in (baseline, *ours)], CPU, budget=0.5)
        speedups = (f"{ggml_seconds / seconds:.2f}" for seconds in times)
        table.add_row(case.name, str(case), f"{ggml_seconds * 1e3:.1f}", *speedups)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()

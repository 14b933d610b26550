"""This module defines and validates the command-line arguments."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch

from cann_bench.backends import get_backend_name
from cann_bench.bench.baselines import PYTORCH_BASELINES
from cann_bench.bench.calls import FUNCTIONS
from cann_bench.bench.metric_suites import METRIC_SUITES
from cann_bench.bench.workloads import DTYPES, Case

SUITES = ("cann", "models", "fresh", "gpu", *METRIC_SUITES)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cann-bench", description="Run, check and time cann_bench's attention.")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "run": "check and time mha and mla on the specification's examples",
        "bench": "check and time a suite of cases, against baselines and the roofline",
        "info": "print the processor, back end, instruction set and thread count",
        "warmup": "compile the kernels into their cache",
        "sweep": "time the Triton kernels' candidate tiles on a GPU",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == "sweep":
            command.add_argument("--device", type=_parse_gpu, default="cuda", help="cuda (default), cuda:1")
            command.add_argument("--seconds", type=_require_positive(float), default=400.0, help="limit (default: 400)")
        else:
            command.add_argument("--device", type=_parse_device, default="cpu", help="cpu (default), cuda, cuda:1, npu")
        command.add_argument("--threads", type=_require_positive(int), help="CPU threads (default: PyTorch's)")
    _add_bench_options(commands.choices["bench"])
    return parser


def _add_bench_options(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument_group("cases").add_argument
    add("suite", nargs="?", choices=SUITES, help="default: cann")
    add("-k", "--cases", nargs="+", default=["*"], metavar="GLOB", help="filter cases by name, as in 'mla-0*'")
    add("--seed", type=int, default=0, help="random seed of the fresh suite (default: 0)")
    add("--count", type=_require_positive(int), default=40, help="number of cases in the fresh suite (default: 40)")

    add = bench.add_argument_group("one shape, instead of a suite").add_argument
    shape_help = "batch, q_len, kv_len, q_heads, kv_heads, head_dim"
    add("--shape", type=_require_positive(int), nargs=6, metavar=tuple("BSTNHD"), help=shape_help)
    add("--rope", type=_require_positive(int), metavar="R", help="RoPE dimension; selects mla")
    add("--dtype", choices=DTYPES, help="default: float16")
    add("--layout", choices=("BSND", "BNSD"), help="default: BSND")
    add("--causal", action="store_true")

    add = bench.add_argument_group("method").add_argument
    add("--function", choices=FUNCTIONS, default="operator", help="the public function (default: mha or mla)")
    add("--backward", action="store_true", help="time forward plus backward, on a suite's prefill cases")
    add("--peers", nargs="*", metavar="PEER", help=f"zero or more baselines: {', '.join(PYTORCH_BASELINES)}, files")
    add("--budget", type=_require_positive(float), metavar="SECONDS", help="per timed call (default: 0.3; GPU: 0.1)")
    add("--time-limit", type=_require_positive(float), metavar="SECONDS", help="start no case later (GPU: 420)")

    add = bench.add_argument_group("output").add_argument
    add("--json", type=_parse_output_path, metavar="FILE")
    add("--chart", type=_parse_output_path, metavar="FILE", help="PNG, SVG or PDF; needs matplotlib")
    add("--before", type=Path, metavar="FILE", help="an earlier run's JSON, to show the speed-up over it")


def parse_custom_case(args: argparse.Namespace) -> Case | None:
    if args.shape is None:
        if args.rope or args.dtype or args.layout or args.causal:
            raise ValueError("--rope, --dtype, --layout and --causal need --shape")
        return None
    if args.suite:
        raise ValueError(f"specify --shape or the suite {args.suite}, not both")
    case = Case("shape", "mla" if args.rope else "mha", DTYPES[args.dtype or "float16"], *args.shape)
    if case.q_heads % case.kv_heads:
        raise ValueError(f"--shape needs N to be a multiple of H, got {case.q_heads} and {case.kv_heads}")
    if args.causal and case.q_len > case.kv_len:
        raise ValueError(f"--causal needs S to be at most T, got {case.q_len} and {case.kv_len}")
    return case._replace(rope_dim=args.rope or 0, causal=args.causal, layout=args.layout or "BSND")


def _require_positive(number_type: type) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        if not 0 < number_type(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return number_type(text)

    return parse_number


def _parse_device(text: str) -> torch.device:
    try:
        device = torch.device(text)
        get_backend_name(device)
    except (RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or (with torch_npu) npu, got {text!r}") from error
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise argparse.ArgumentTypeError(f"PyTorch {torch.__version__} finds no device {text}")
    return device


def _parse_gpu(text: str) -> torch.device:
    if text.partition(":")[0] != "cuda":
        raise argparse.ArgumentTypeError(f"the sweep needs a GPU (cuda, cuda:1), got {text!r}")
    if not torch.cuda.is_available():
        raise argparse.ArgumentTypeError(f"the sweep needs a GPU, and PyTorch {torch.__version__} finds none")
    return _parse_device(text)


def _parse_output_path(text: str) -> Path:
    """Return `text` as a path, validated now so that a bad one does not fail after minutes of timing."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a directory that exists, got {text}")
    return path

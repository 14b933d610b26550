"""This module runs one case: it checks each implementation, then times them interleaved with the roofline probes."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cann_bench.accuracy import Accuracy, get_gradient_tolerance
from cann_bench.bench import calls
from cann_bench.bench.baselines import Baseline
from cann_bench.bench.inputs import Implementation, Inputs, make_inputs, make_uniform
from cann_bench.bench.roofline import Roofline, make_roofline_probes
from cann_bench.bench.timing import TimedCall, time_interleaved
from cann_bench.bench.verification import ReferenceSample
from cann_bench.bench.workloads import Case

_PROBE_BUDGET_FRACTION = 1 / 3  # the roofline probes are short, so they still repeat many times


class BenchConfig(NamedTuple):
    device: torch.device
    baselines: dict[str, Baseline]
    budget: float  # seconds per implementation
    bind_function: Callable[[Inputs], Implementation] = calls.bind_operator
    backward: bool = False
    check_all_rows: bool = False


class BaselineCall(NamedTuple):
    """A baseline call is one of a baseline's implementations, whose output has passed the check."""

    baseline: str
    label: str
    run: TimedCall
    l2_error_ratio: float


@dataclass
class CaseResult:
    case: Case
    function: str
    accuracy: Accuracy
    gradient_error: float | None
    passed: bool
    seconds: float
    shared_kv_seconds: float | None  # with `v is k_nope`
    baseline_seconds: dict[str, dict[str, float]]  # indexed by baseline name, then by implementation label
    baseline_error_ratios: dict[str, dict[str, float]]  # indexed likewise
    skipped: dict[str, str]  # the reason for each implementation that raised or was wrong
    roofline: Roofline

    @property
    def roofline_fraction(self) -> float:
        return self.roofline.seconds / self.seconds

    def compute_speedup(self, baselines: Iterable[str] | None = None) -> float | None:
        """Return our speedup over the fastest of `baselines` (default: all), or None if none of them ran."""
        names = self.baseline_seconds if baselines is None else baselines
        times = [seconds for name in names for seconds in self.baseline_seconds.get(name, {}).values()]
        return min(times) / self.seconds if times else None

    def get_error_ratio(self, baseline: str) -> float | None:
        """Return the L2 error ratio of the fastest implementation of `baseline`."""
        times = self.baseline_seconds.get(baseline)
        return self.baseline_error_ratios[baseline][min(times, key=times.__getitem__)] if times else None


def run_case(case: Case, config: BenchConfig) -> CaseResult:
    inputs = make_inputs(case, config.device, config.backward)
    sample = ReferenceSample(inputs, config.check_all_rows)
    ours = [config.bind_function(inputs)]
    if case.op == "mla" and not config.backward:
        ours.append(config.bind_function(inputs.replace_tensors(v=inputs.tensors["k"])))
    accuracies = [sample.check_output(implementation) for implementation in ours]
    gradient_error = sample.measure_gradient_error(ours[0]) if config.backward else None
    gradients_passed = gradient_error is None or gradient_error <= get_gradient_tolerance(case.dtype)

    baseline_calls, skipped = validate_baselines(config.baselines, sample, config.backward)
    timed_calls = [make_timed_call(call, config.backward) for call in ours] + [call.run for call in baseline_calls]
    probes, make_roofline = make_roofline_probes(case, config.device, config.backward, config.budget)
    budgets = [config.budget] * len(timed_calls) + [config.budget * _PROBE_BUDGET_FRACTION] * len(probes)
    times = iter(time_interleaved([*timed_calls, *probes], config.device, budgets))
    seconds, shared_kv_seconds = next(times), next(times) if len(ours) > 1 else None
    baseline_seconds: dict[str, dict[str, float]] = {}
    baseline_error_ratios: dict[str, dict[str, float]] = {}
    for call in baseline_calls:
        baseline_seconds.setdefault(call.baseline, {})[call.label] = next(times)
        baseline_error_ratios.setdefault(call.baseline, {})[call.label] = call.l2_error_ratio
    return CaseResult(
        case=case,
        function=ours[0].label,
        accuracy=accuracies[0],
        gradient_error=gradient_error,
        passed=gradients_passed and all(accuracy.passed for accuracy in accuracies),
        seconds=seconds,
        shared_kv_seconds=shared_kv_seconds,
        baseline_seconds=baseline_seconds,
        baseline_error_ratios=baseline_error_ratios,
        skipped=skipped,
        roofline=make_roofline(*times),
    )


def validate_baselines(
    baselines: dict[str, Baseline], sample: ReferenceSample, backward: bool = False
) -> tuple[list[BaselineCall], dict[str, str]]:
    """Return the implementations of `baselines` that agree with `sample`, and the reason to skip each other one."""
    valid_calls, skipped = [], {}

    @contextmanager
    def skip_on_error(name: str) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # SDPA warns once per back end before it raises
                yield
        except Exception as error:  # compilers define their own exception types
            skipped[name] = str(error).strip().partition("\n")[0]

    for name, baseline in baselines.items():
        with skip_on_error(name):
            for call in baseline(sample.inputs):
                with skip_on_error(f"{name} {call.label}"):
                    if (error_ratio := sample.measure_error_ratio(call)) is None:
                        raise ValueError("wrong result")
                    valid_calls.append(BaselineCall(name, call.label, make_timed_call(call, backward), error_ratio))
    return valid_calls, skipped


def make_timed_call(implementation: Implementation, backward: bool) -> TimedCall:
    """Return a call of the forward pass of `implementation`, followed by its backward pass if `backward` is set."""
    if not backward:
        return implementation.run
    output = implementation.run()
    grad_out = torch.empty_like(output).copy_(make_uniform(output.shape, output.dtype, output.device, seed=9))
    torch.autograd.grad(output, implementation.operands, grad_out)  # warms up, or raises if there is no backward pass
    return lambda: torch.autograd.grad(implementation.run(), implementation.operands, grad_out)

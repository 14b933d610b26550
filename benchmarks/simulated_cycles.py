"""The tensor-core utilization of the GPU kernels on a simulated H100: `simulated_cycles.py [--json FILE] [CASE ...]`.

Utilization is a case's useful FLOPs over the peak of one SM in the simulated cycles. Each result is checked against
float64. See `cycle_simulator.py` for the set-up, and docs/devices.md for what the model leaves out.
"""

import argparse
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cycle_simulator import simulate_launches

import cann_bench
from cann_bench import accuracy, reference
from cann_bench.backends.triton.targets import KNOWN_TARGETS

_FLOPS_PER_CYCLE = 4096  # of one SM, in 16 bits


class Case(NamedTuple):
    seqlen_q: int = 512
    seqlen_k: int = 2048
    num_heads: int = 1  # of the queries; there is one KV head
    head_dim: int = 128
    rope_dim: int = 0
    causal: bool = False
    precise: bool = False
    v_is_k: bool = False
    page_size: int = 0
    topk: int = 0
    backward: bool = False  # only that pass is timed, and counted as 2.5 times the forward FLOPs
    dtype: torch.dtype = torch.bfloat16


_MLA = Case(seqlen_q=1, num_heads=128, head_dim=512, rope_dim=64)
_LATENT = _MLA._replace(v_is_k=True, page_size=64)
CASES = {
    "mla-latent": _LATENT,
    "mla-operator": _MLA._replace(precise=True),
    "mla-topk": _LATENT._replace(seqlen_k=8192, topk=2048),
    "mha-128": Case(),
    "mha-128-causal": Case(seqlen_q=2048, causal=True),
    "mha-64": Case(seqlen_q=768, head_dim=64),
    "mha-256": Case(head_dim=256),
    "mha-precise": Case(precise=True),
    "backward-128": Case(backward=True),
    "mla-latent-float16": _LATENT._replace(dtype=torch.float16),
    "mha-128-float16": Case(dtype=torch.float16),
    "mha-128-prompt-512": Case(seqlen_k=512, causal=True),
    # No tuning has used these three.
    "gqa-96-paged": Case(seqlen_q=100, seqlen_k=1504, num_heads=5, head_dim=96, page_size=16),
    "mha-128-rope-causal": Case(seqlen_q=500, seqlen_k=1300, rope_dim=64, causal=True),
    "mla-latent-2-tokens": _LATENT._replace(seqlen_q=2, seqlen_k=3008, num_heads=32, causal=True),
}


def make_inputs(case: Case) -> dict[str, torch.Tensor]:
    def draw_rows(seqlen: int, num_heads: int, width: int) -> torch.Tensor:
        return torch.randn(1, seqlen, num_heads, width).to(case.dtype).requires_grad_(case.backward)

    inputs = {
        "q": draw_rows(case.seqlen_q, case.num_heads, case.head_dim),
        "k": draw_rows(case.seqlen_k, 1, case.head_dim),
    }
    if case.rope_dim:
        inputs |= {
            "q_rope": draw_rows(case.seqlen_q, case.num_heads, case.rope_dim),
            "k_rope": draw_rows(case.seqlen_k, 1, case.rope_dim),
        }
    if case.page_size:
        inputs |= {
            name: inputs[name].view(-1, case.page_size, 1, inputs[name].shape[-1])
            for name in ("k", "k_rope")
            if name in inputs
        }
        inputs["cache_seqlens"] = torch.tensor([case.seqlen_k], dtype=torch.int32)
        inputs["block_table"] = torch.randperm(len(inputs["k"]), dtype=torch.int32)[None]
    if case.topk:
        inputs["indices"] = torch.rand(1, case.seqlen_q, case.seqlen_k).argsort()[..., : case.topk].int()
    return inputs | {"v": inputs["k"] if case.v_is_k else torch.randn_like(inputs["k"]).requires_grad_(case.backward)}


def call_attention(module: Any, case: Case, inputs: dict[str, torch.Tensor], **options: Any) -> Any:
    """Call the function for `case` in `module`, which is `cann_bench` or its reference."""
    others = {name: tensor for name, tensor in inputs.items() if name not in ("q", "k", "v")}
    function = module.paged_attention if case.page_size else module.attention
    return function(inputs["q"], inputs["k"], inputs["v"], **others, causal=case.causal, **options)


def run_case(name: str, case: Case) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = make_inputs(case)
    exact_inputs = {key: x.detach().double().requires_grad_() if x.requires_grad else x for key, x in inputs.items()}
    expected, _ = call_attention(reference, case, exact_inputs)
    with simulate_launches(KNOWN_TARGETS["sm_90"]._replace(num_sms=1)) as launches:
        out = call_attention(cann_bench, case, inputs, precise=case.precise)
        passed = accuracy.measure_accuracy(out, expected, is_p_rounded=not case.precise).passed
        if case.backward:
            launches.clear()
            grad_out = torch.randn_like(out)
            out.backward(grad_out)
            expected.backward(grad_out.double())
            errors = [accuracy.compute_gradient_error(x.grad, exact_inputs[key].grad) for key, x in inputs.items()]
            passed &= all(error <= accuracy.get_gradient_tolerance(case.dtype) for error in errors)

    num_scores = case.seqlen_q * (case.topk or case.seqlen_k) - case.causal * case.seqlen_q * (case.seqlen_q - 1) // 2
    flops = 2 * case.num_heads * num_scores * (2 * case.head_dim + case.rope_dim) * (2.5 if case.backward else 1)
    cycles = {launch.kernel.function.__name__: cycles for launch, cycles in launches}
    utilization = round(100 * flops / (sum(cycles.values()) * _FLOPS_PER_CYCLE), 1)
    return {"name": name, "utilization_percent": utilization, "cycles": cycles, "passed": passed}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], metavar="CASE", help=f"globs over {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if missing := [name for name in ("FLASHGPU_SIM_ROOT", "NVDISASM") if name not in os.environ]:
        parser.error(f"set {' and '.join(missing)}: see docs/devices.md")
    names = [name for name in CASES if any(fnmatchcase(name, pattern) for pattern in arguments.cases)]
    if not names:
        parser.error(f"no case matches {arguments.cases}; the names are {', '.join(CASES)}")
    results = []
    for name in names:
        results.append(result := run_case(name, CASES[name]))
        print(
            f"{name:24}{result['utilization_percent']:6}%  {'ok' if result['passed'] else 'WRONG'}  {result['cycles']}",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if all(result["passed"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Random calls with random score and mask functions, against float64 attention that runs those functions eagerly.

For a longer run, set the number of calls on each back end and the first function's seed:

    DIFFERENTIAL_CALLS=20000 DIFFERENTIAL_SEED=1000 pytest tests/conformance/test_differential.py -k cpu
"""

import os
import random
from functools import partial
from unittest import mock

import pytest
import torch
from conformance.cases import DTYPES, F16, F32, FP8, INT4, INT8, OPTIONS, Call, Case, compute_gradients
from conformance.eager import evaluate_on_grid
from conformance.random_functions import MAX_BATCH, RandomFunctions

from cann_bench import accuracy, reference

CALL_COUNT = int(os.environ.get("DIFFERENTIAL_CALLS", "0"))
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", "7"))  # the results of seeds 7, 9 and 11 depend on dtypes
CALLS_PER_FUNCTION = 50  # compiling a function takes as long as dozens of calls
DEFAULT_FUNCTION_COUNT = 5
MIN_KEYS_WITH_GRADIENT = 16  # with fewer, a gradient may be one sum that cancels, and its relative error means nothing

COMPILED_OPTIONS = "softcap", "alibi"  # these are compiled with the function, so all of its calls share them
OPTION_FAMILIES = {
    family: [name for name in OPTIONS if name.partition("_")[0] == family]
    for family in dict.fromkeys(name.partition("_")[0] for name in OPTIONS)
}


def draw_options(rng, families):
    return [rng.choice(OPTION_FAMILIES[family]) for family in families if rng.random() < 0.2]


def draw_case(rng, backend, shared_options):
    """Return a dense, varlen or paged call whose positions stay under `MAX_POSITION`."""
    layout, batch, kv_heads = rng.choice(["dense", "varlen", "paged"]), rng.randint(1, MAX_BATCH - 1), rng.randint(1, 2)
    is_varlen = layout == "varlen" or (layout == "paged" and rng.random() < 0.5)
    q_lens = tuple(rng.randint(1, rng.choice(backend.select_value([3, 20, 70], [3, 20]))) for _ in range(batch))
    kv_lens = tuple(rng.randint(1, rng.choice(backend.select_value([40, 140, 300], [70]))) for _ in range(batch))
    excluded = {*COMPILED_OPTIONS, *["mask"] * is_varlen}
    case = Case(
        q_len=q_lens if is_varlen else q_lens[0],
        kv_len=kv_lens[0] if layout == "dense" else kv_lens,
        options=shared_options + draw_options(rng, [family for family in OPTION_FAMILIES if family not in excluded]),
        dtype=rng.choice(list(DTYPES.values())),
        batch_size=batch,
        num_heads=kv_heads * rng.randint(1, backend.select_value(3, 2)),
        num_kv_heads=kv_heads,
        head_dim=rng.choice([8, 16, 24, 32]),
        head_dim_v=rng.choice([None, 16, 40]),
        rope_dim=rng.choice([0, 0, 8]),
        index_dtype=rng.choice([torch.int32, torch.int64]),
    )
    if layout != "paged":
        return case
    cache = rng.choice([{}, {}, {"is_fp8": True}, {"cache_dtypes": (rng.choice([FP8, INT8, INT4]),) * 2}])
    return case._replace(page_size=rng.choice([0, 1, 5, 16]), top_k=rng.choice([None, None, 30]), **cache)


def apply_eagerly(functions, recording, batch_idx, scores, positions):
    """Return the results of `functions` for the `scores` `[N,S,T]` of one sequence."""
    indices = torch.tensor([batch_idx]), torch.arange(len(scores)), positions, torch.arange(scores.shape[-1])
    return {
        mod_name: evaluate_on_grid(function, indices, scores[None] if mod_name == "score_mod" else None)[0]
        for mod_name, function in functions.items()
    }


class EagerCall(Call):
    """A call whose exact result comes from `eager_functions`. The reference gets no function to record."""

    def run_reference(self):
        arguments = {name: value for name, value in self.items() if name not in self.eager_functions}
        with mock.patch.object(reference, "_apply_user_mods", partial(apply_eagerly, self.eager_functions)):
            return Call(self.backend, arguments).run_reference()


def build_call(call, functions, variables, exact_variables):
    """Return `call` with `functions`, which read `variables` in the kernels and `exact_variables` in the oracle."""
    eager_call = EagerCall(call.backend, call | functions.bind(variables))
    eager_call.eager_functions = functions.bind(exact_variables)
    return eager_call


def check_gradients(rng, call, functions, variables, exact_variables):
    """Check the gradients of the inputs and the trainable captured tensors, under a random loss scale."""
    (actual_call, leaves), (exact_call, exact_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    learned = {name: variables[name].detach().requires_grad_() for name in functions.learned_names}
    exact_learned = {name: exact_variables[name].detach().double().requires_grad_() for name in learned}
    bindings = functions, variables | learned, exact_variables | exact_learned
    leaves, result_count = leaves | learned, rng.randint(1, 2)
    results = build_call(actual_call, *bindings).run()[:result_count]
    exact_results = build_call(exact_call, *bindings).run_reference()[:result_count]

    # Noise alone would often cancel in a sink's gradient, which is one sum over all rows.
    biases = exact_results[0].detach().sign(), -1
    grad_outputs = [(torch.randn(x.shape) + bias).to(x.dtype) for x, bias in zip(results, biases, strict=False)]
    has_float16 = any(leaf.dtype == F16 for leaf in leaves.values())
    loss_scale = 2.0 ** (rng.randint(0, 4) if has_float16 else rng.choice([0, rng.randint(-100, 70)]))
    grads = compute_gradients(results, [grad * loss_scale for grad in grad_outputs], leaves)
    exact_grads = compute_gradients(exact_results, grad_outputs, exact_leaves | exact_learned)

    is_well_conditioned = (exact_grads["k"].norm(dim=-1) > 1e-3).sum() >= MIN_KEYS_WITH_GRADIENT
    for name, grad in grads.items():
        assert grad.dtype == leaves[name].dtype and grad.isfinite().all(), f"{name}, loss scale {loss_scale}"
        dtypes = call["q"].dtype, F32 if grad.dtype == torch.float64 else grad.dtype
        error = accuracy.compute_gradient_error(grad.cpu().double() / loss_scale, exact_grads[name])
        if not exact_grads[name].any():  # as in a row with one key; the rounding error then has no relative size
            error = float((grad.cpu().double() / loss_scale).norm() / exact_grads["k"].norm())
        is_accurate = error <= max(map(accuracy.get_gradient_tolerance, dtypes))
        assert is_accurate or not is_well_conditioned, f"{name} has error {error:.3g}, loss scale {loss_scale}"


def check_call(rng, backend, case, functions):
    call, exact_variables = case.make_call(backend), functions.draw_variables()
    variables = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in exact_variables.items()}
    if case.page_size is None and rng.random() < 0.6:
        check_gradients(rng, call, functions, variables, exact_variables)
    else:
        build_call(call, functions, variables, exact_variables).check_outputs()


FUNCTION_COUNT = -(-CALL_COUNT // CALLS_PER_FUNCTION) or DEFAULT_FUNCTION_COUNT


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + FUNCTION_COUNT))
def test_random_calls_match_eager_functions(backend, seed):
    rng, failures = random.Random(seed), []
    functions, shared_options = RandomFunctions(rng), draw_options(rng, COMPILED_OPTIONS)
    for index in range(CALLS_PER_FUNCTION if CALL_COUNT else backend.select_value(CALLS_PER_FUNCTION, 2)):
        call_seed = seed * CALLS_PER_FUNCTION + index
        torch.manual_seed(call_seed)
        rng.seed(call_seed)
        case = draw_case(rng, backend, shared_options)
        try:
            check_call(rng, backend, case, functions)
        except AssertionError as error:
            failures.append(f"call {index}: {error}\n    {case}")
    if failures:
        pytest.fail("\n".join([f"{len(failures)} calls failed with {functions.sources}", *failures]), pytrace=False)

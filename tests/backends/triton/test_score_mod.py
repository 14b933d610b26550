"""Triton-specific behavior of `score_mod` and `mask_mod`: block sparsity, and values that a kernel cannot reject."""

from collections import Counter
from unittest import mock

import pytest
import torch
from backends.triton.calls import override_target
from conformance.cases import F32, Case, assert_gradients, parametrize_by_id

from cann_bench.backends.triton import partition
from cann_bench.backends.triton.portable import backward, forward
from cann_bench.backends.triton.steps import masking
from cann_bench.backends.triton.targets import INTERPRETER
from cann_bench.runtime import plan_cache
from cann_bench.spec.scores.expressions import MAX_INDEX

pytestmark = pytest.mark.backend("triton")

BLOCK = 64  # block_m and block_n in the interpreter's tile table


@pytest.fixture
def block_counts(backend, monkeypatch):
    """Count the blocks whose scores are computed and those that are masked, by label and `row_axis`."""
    if backend.device.type != "cpu":
        pytest.skip("only the interpreter's function calls can be counted")
    counts = Counter()

    def count_calls(module, name, label):
        original = getattr(module, name)

        def call_and_count(*arguments):
            counts[label, arguments[-1].row_axis] += 1
            return original(*arguments)

        monkeypatch.setattr(module, name, call_and_count)

    count_calls(forward, "compute_scores", "forward")
    count_calls(backward, "compute_scores", "backward")
    count_calls(masking, "apply_mask_mod", "masked")
    return counts


def _make_document_mask():
    document = torch.arange(4 * BLOCK) // (2 * BLOCK)
    return lambda b, h, q, kv: document[q] == document[kv]


def _make_block_mask():
    is_unmasked = torch.eye(4, dtype=torch.bool).roll(1, 0)
    return lambda b, h, q, kv: is_unmasked[q // BLOCK, kv // BLOCK]


@parametrize_by_id(
    "mask_mod,num_nonempty,num_partial",
    {
        "causal": (lambda b, h, q, kv: q >= kv, 10, 4),
        "band": (lambda b, h, q, kv: (q - kv).abs() < 10, 10, 10),
        "nothing": (lambda b, h, q, kv: kv < 0, 0, 0),
        "documents": (_make_document_mask(), 8, 0),
        "blocks": (_make_block_mask(), 4, 0),
    },
)
def test_empty_blocks_are_skipped_and_full_blocks_are_not_masked(
    backend, block_counts, mask_mod, num_nonempty, num_partial
):
    Case(4 * BLOCK, 4 * BLOCK, dtype=F32, batch_size=1, num_heads=1).make_call(
        backend, mask_mod=mask_mod
    ).check_gradients()
    expected = dict.fromkeys([("forward", 0), ("backward", 0), ("backward", 1)], num_nonempty)
    assert block_counts == Counter(expected | {("masked", 0): 2 * num_partial, ("masked", 1): num_partial})


@parametrize_by_id(
    "case,mask_mod",
    {
        "keys": (
            Case(3, 70 * BLOCK, batch_size=1, num_heads=6, num_kv_heads=6),
            lambda b, h, q, kv: kv // 50 % 20 == 0,
        ),
        "rows": (Case(12 * BLOCK, 5, batch_size=1, num_heads=3), lambda b, h, q, kv: (q // BLOCK + h) % 3 == 0),
    },
)
def test_more_blocks_than_one_bitmask(backend, case, mask_mod):
    with (
        mock.patch.object(partition, "_choose_num_splits", return_value=1),
        mock.patch.dict(plan_cache.cached_plans, clear=True),
    ):
        case._replace(dtype=F32).make_call(backend, mask_mod=mask_mod, q_offset=0).check_gradients()


@pytest.mark.parametrize("bias", ["mask_additive", "mask_per_head", "mask_per_key"])
def test_bias_gradient_with_mask_mod(backend, bias):
    call = Case(70, 200, [bias], F32).make_call(backend, mask_mod=lambda b, h, q, kv: (q - kv + h).abs() < 30)
    call.check_gradients()


@pytest.mark.parametrize("target_name", ["sm_90", "910B"])
def test_real_tables_under_the_interpreter(backend, target_name):
    if backend.device.type != "cpu":
        pytest.skip("a device runs its own table")
    call = Case(40, 150, batch_size=1, head_dim=256).make_call(
        backend, mask_mod=lambda b, h, q, kv: (q - kv + h).abs() < 30
    )
    with override_target(INTERPRETER._replace(name=target_name)):
        call.check_outputs()
        call.check_gradients()


@pytest.mark.parametrize("offset", [MAX_INDEX + 1, -MAX_INDEX - 1, 2**32])
def test_q_offset_beyond_max_index_gives_nan(backend, offset):
    call = Case().make_call(backend, mask_mod=lambda b, h, q, kv: q >= kv, q_offset=torch.tensor([MAX_INDEX, offset]))
    out, lse = call.run()
    assert out[0].isfinite().all() and out[1].isnan().all() and lse[1].isnan().all()


def _compute_gradients(backend, case, make_score_mod, **options):
    factors = torch.tensor([0.5, 2.0], device=backend.device, requires_grad=True)
    call, leaves = case.make_call(backend, score_mod=make_score_mod(factors), **options).make_leaves()
    return dict(enumerate(torch.autograd.grad(call.run(False).square().sum(), [factors, *leaves.values()])))


def test_score_mod_may_be_nan_for_masked_scores_and_invalid_rows(backend):
    def compute_gradients(root):
        torch.manual_seed(0)
        return _compute_gradients(
            backend,
            Case(19, 83, ["causal"], F32),
            lambda factors: lambda score, b, h, q, kv: score * factors[h] * root(q - kv) / root(83 - q),
        )

    expected = compute_gradients(lambda x: x.clamp(min=1e-30).sqrt())
    assert_gradients(compute_gradients(torch.sqrt), {index: x.double() for index, x in expected.items()}, F32)


def test_nonfinite_term_makes_only_its_captured_element_nan(backend):
    gradients = _compute_gradients(
        backend, Case(dtype=F32), lambda factors: lambda score, b, h, q, kv: score + (factors[kv % 2] - 0.5).sqrt()
    )
    assert gradients[0].isnan().tolist() == [True, False] and gradients[1].isfinite().all()


def test_nan_fallback_adds_captured_gradients_once(backend):
    def compute_gradients(padding):
        torch.manual_seed(0)
        v = torch.randn(2, 83, 1, 32).index_fill(1, torch.arange(70, 83), padding)
        options = {"mask_mod": lambda b, h, q, kv: kv < 70, "v": v, "k": v}
        return _compute_gradients(
            backend, Case(dtype=F32), lambda factors: lambda s, b, h, q, kv: s * factors[h], **options
        )

    assert torch.equal(compute_gradients(torch.nan)[0], compute_gradients(0.0)[0])

"""Tests that the dropout mask is random, and equals the reference's under the same seed."""

import pytest
import torch
from conformance.cases import F32, PATH_CASES, Case, assert_same_bits, compute_gradients, parametrize_by_id
from torch.utils.checkpoint import checkpoint

import cann_bench


def draw_keep_mask(backend, dropout_p):
    """Return the `[B,S,N,T]` keep mask. With zero scores and an identity `v`, the output equals the probabilities."""
    q = torch.zeros(2, 64, 4, 16, device=backend.device)
    k = torch.zeros(2, 128, 2, 16, device=backend.device)
    v = torch.eye(128, device=backend.device)[None, :, None].expand(2, 128, 2, 128)
    probs = cann_bench.attention(q, k, v, dropout_p=dropout_p).cpu()
    torch.testing.assert_close(probs, (probs != 0) / (128 * (1 - dropout_p)))
    return (probs != 0).double()


def assert_mean(samples, mean, std):
    assert abs(float(samples.mean()) - mean) < 5 * std / samples.numel() ** 0.5


@pytest.mark.parametrize("dropout_p", [0.01, 0.3, 0.9])
def test_keep_rate(backend, dropout_p):
    assert_mean(draw_keep_mask(backend, dropout_p), 1 - dropout_p, (dropout_p * (1 - dropout_p)) ** 0.5)


def test_mask_elements_are_uncorrelated(backend):
    signs, next_signs = (2 * draw_keep_mask(backend, 0.5) - 1 for _ in range(2))
    assert_mean(signs * next_signs, 0, 1)
    for axis, size in enumerate(signs.shape):
        for lag in {1, 2, 16, 32, 64}.intersection(range(size)):
            assert_mean(signs.narrow(axis, lag, size - lag) * signs.narrow(axis, 0, size - lag), 0, 1)
    square = signs[..., :64].transpose(1, 2)
    rows, columns = torch.triu_indices(64, 64, 1)
    assert_mean((square * square.mT)[..., rows, columns], 0, 1)


@parametrize_by_id("case", PATH_CASES)
@pytest.mark.parametrize("dropout_p", [1e-12, 0.5, 1.0])
def test_matches_the_reference(backend, case, dropout_p):
    case.make_call(backend, dropout_p=dropout_p).check_outputs()


def test_zero_dropout_does_not_advance_the_generator(backend):
    call = Case(3, 20).make_call(backend)
    torch.manual_seed(1)
    expected = torch.rand(4, device=backend.device)
    torch.manual_seed(1)
    cann_bench.attention(**call, dropout_p=0.0)
    assert_same_bits(torch.rand(4, device=backend.device), expected)


@parametrize_by_id("reentrant", {"reentrant": True, "hooks": False})
def test_activation_checkpointing(backend, reentrant):
    _, leaves = Case(20, 20, dtype=F32, num_kv_heads=2).make_call(backend).make_leaves()
    grad_out = torch.randn_like(leaves["q"])

    def run_two_layers(q, k, v):
        return cann_bench.attention(cann_bench.attention(q, k, v, dropout_p=0.4), k, v, dropout_p=0.4)

    torch.manual_seed(1)
    expected = compute_gradients([run_two_layers(**leaves)], [grad_out], leaves)
    torch.manual_seed(1)
    out = checkpoint(run_two_layers, *leaves.values(), use_reentrant=reentrant)
    torch.rand(9, device=backend.device)  # later layers advance the generator
    out.backward(grad_out)
    assert_same_bits({name: leaf.grad for name, leaf in leaves.items()}, expected)

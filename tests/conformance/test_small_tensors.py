"""Checks unrolled small tensors, and functions that capture many tensors, against eager PyTorch."""

import io
import math

import pytest
import torch
from conformance.cases import F32, assert_accurate, assert_gradients, parametrize_by_id
from conformance.eager import evaluate_on_grid
from torch.nn import functional

import cann_bench

TOKEN_COUNT = 12


def subtract_squared_distance(score, h, i, j, p, w):
    return [score - (p[i] - p[j]).square().sum(-1)]


def apply_reductions(score, h, i, j, p, w):
    d = p[i] - p[j]
    return [d.mean(), torch.prod(d + 0.5), d.logsumexp(0), d.softmax(-1)[1], d.count_nonzero() + (d > 0).sum(axis=0)]


def apply_extrema(score, h, i, j, p, w):
    d = p[i] + p[j]
    values, indices = d.max(0)
    return [
        d.amax(),
        torch.amin(d, -1),
        d.max() - d.min(),
        values * indices,
        d.min(-1).values,
        d[d.argmin()] * d.argmax(),
    ]


def apply_norms(score, h, i, j, p, w):
    d = p[i] - p[j]
    orders = [torch.linalg.vector_norm(d, ord=order) for order in (0, 1, 3, math.inf)]
    return [d.norm(), torch.linalg.norm(d) + torch.dist(p[j], w[0]), *orders]


def apply_products(score, h, i, j, p, w):
    return [
        torch.dot(p[i], p[j]),
        p[i] @ w.T @ (w @ p[j]) / 8,
        (w @ w.mT)[1, h % 2] * functional.linear(p[j], w)[0],
        functional.cosine_similarity(p[i] - 0.5, p[j] + 0.25, dim=0),
        torch.outer(p[i, :2], p[j]).sum(0)[2],
    ]


def apply_indexing(score, h, i, j, p, w):
    x, y, z = p[i] * p[j]
    buckets = (p[j] > 0).long()
    return [
        x - y * z,
        (p[i, 1:] * p[j][:-1]).sum() + p[::2, 0][j // 2],
        (p[i] - w)[..., None, ::2][1, 0, -h % 2 - 2],
        w[buckets, [2, 0, 1]].sum() + w[:, buckets].flatten()[4],
        (p[j] * score)[[2, 0]][0],
    ]


def apply_shape_ops(score, h, i, j, p, w):
    pair = torch.stack([score, i - j])
    grid = p[i].unsqueeze(0) * pair.view(2, 1)
    alias = grid[1]
    grid -= w
    return [
        alias[0] / 8,
        torch.cat([p[j].flip(0), pair]).reshape(-1, 1).squeeze(1)[2],
        grid.transpose(0, 1).sum(-1, keepdim=True).expand(-1, 2).unbind(1)[1][2] / 8,
        torch.where(p[i] > p[j], score, w[0]).clamp(min=p[j]).sum(),
        ((p[i] == p[j]).any() & ~(p[i] >= p[j]).all()) * score,
    ]


FUNCTIONS = {
    "squared_distance": subtract_squared_distance,
    "reductions": apply_reductions,
    "extrema": apply_extrema,
    "norms": apply_norms,
    "products": apply_products,
    "indexing": apply_indexing,
    "shape_ops": apply_shape_ops,
}


def compare_with_eager(backend, make_score_mod, captured, head_count=2, compiled=False):
    """Check the result and all gradients for the function `make_score_mod(*captured)`."""
    inputs = [*torch.randn(3, 1, head_count, TOKEN_COUNT, 16), *captured]
    leaves = [x.to(backend.device).requires_grad_() for x in inputs]
    exact_leaves = q, k, v, *_ = [x.detach().double().requires_grad_() for x in inputs]

    def run_attention(q, k, v, *captured):
        return cann_bench.flex_attention(q, k, v, make_score_mod(*captured))

    torch.compiler.reset()
    out = (torch.compile(run_attention, fullgraph=True, backend="aot_eager") if compiled else run_attention)(*leaves)
    indices = [torch.arange(size) for size in (1, head_count, TOKEN_COUNT, TOKEN_COUNT)]
    expected = evaluate_on_grid(make_score_mod(*exact_leaves[3:]), indices, q @ k.mT / 4).softmax(-1) @ v
    assert_accurate(out, expected)
    grad_out = torch.randn(out.shape)
    grads, exact_grads = (
        dict(enumerate(torch.autograd.grad(result, sources, grad_out.to(result), materialize_grads=True)))
        for result, sources in ((out, leaves), (expected, exact_leaves))
    )
    assert_gradients(grads, exact_grads, F32)


def check_function(backend, function, compiled):
    def make_score_mod(p, w):
        def score_mod(score, b, h, i, j):
            result = score
            for head, value in enumerate(function(score, h, i, j, p, w)):
                result = torch.where(h == head, score + value, result)
            return result

        return score_mod

    positions = torch.randint(-1, 2, (TOKEN_COUNT, 3)).float()  # so that there are ties, and distances of 0
    compare_with_eager(backend, make_score_mod, [positions, torch.randn(2, 3)], 6, compiled)


@parametrize_by_id("function", FUNCTIONS)
def test_small_tensors_match_eager(backend, function):
    check_function(backend, function, compiled=False)


@pytest.mark.backend("cpu")
@parametrize_by_id("function", FUNCTIONS)
def test_small_tensors_match_eager_under_compile(backend, function):
    check_function(backend, function, compiled=True)


@pytest.mark.backend("cpu")
def test_a_row_may_have_32_elements(backend):
    p = torch.randn(TOKEN_COUNT, 32) / 3
    compare_with_eager(backend, lambda: lambda s, b, h, i, j: s + p[i] @ p[j], [])


def test_a_mask_may_reduce_integer_coordinates(backend):
    q, coordinates = (
        torch.randn(1, 60, 1, 16, device=backend.device),
        torch.cartesian_prod(*map(torch.arange, (3, 4, 5))),
    )
    coordinates, radii = coordinates.to(backend.device), torch.tensor([1, 1, 2], device=backend.device)
    out = cann_bench.attention(
        q, q, q, mask_mod=lambda b, h, i, j: ((coordinates[i] - coordinates[j]).abs() <= radii).all()
    )
    mask = ((coordinates[:, None] - coordinates).abs() <= radii).all(-1)
    torch.testing.assert_close(out, cann_bench.attention(q, q, q, mask=mask))


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_may_use_small_tensors(backend, strict):
    class Model(torch.nn.Module):
        def forward(self, q, p):
            return cann_bench.flex_attention(q, q, q, lambda s, b, h, i, j: s - ((p[i] - p[j]) * s).norm())

    inputs, file = (torch.randn(1, 2, TOKEN_COUNT, 16), torch.randn(TOKEN_COUNT, 3)), io.BytesIO()
    program = torch.export.export(Model(), inputs, strict=strict)
    torch.export.save(program, file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), Model()(*inputs))


def make_many_scalars(weights):
    def score_mod(score, b, h, i, j):
        for index in range(len(weights)):
            score = score + torch.where(i - j + 8 == index, weights[index], 0.0)
        return score

    return score_mod


def make_many_views(weights):
    def score_mod(score, b, h, i, j):
        for index in range(len(weights)):
            view = weights[index, :, index:]
            score = score + (view[h, j - i] * 0.25 if index % 2 else view[-1, j] * (i % 3 == 0))
        return score

    return score_mod


@pytest.mark.parametrize("compiled", [False, True])
@parametrize_by_id(
    "make_score_mod,shape", {"scalars": (make_many_scalars, [17]), "views": (make_many_views, [20, 2, 32])}
)
def test_a_function_may_read_any_number_of_tensors(backend, make_score_mod, shape, compiled):
    compare_with_eager(backend, make_score_mod, [torch.randn(shape)], compiled=compiled)

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

from cann_bench.plot import plot_variant


def plot_image(*functions, **options):
    ax = Figure().subplots()
    assert plot_variant(*functions, ax=ax, **options) is ax
    (image,) = ax.images
    return image


def test_short_variant_has_one_cell_per_pair_at_the_query_positions():
    table = torch.randn(2, 3, 7, requires_grad=True)
    image = plot_image(
        lambda score, b, h, q_idx, kv_idx: score * table[b, h, q_idx - kv_idx],
        lambda b, h, q_idx, kv_idx: kv_idx <= q_idx,
        q_len=4, kv_len=7, b=1, h=2, score=2.0,
    )  # fmt: skip
    distance = torch.arange(3, 7)[:, None] - torch.arange(7)
    expected = (2 * table[1, 2, distance]).where(distance >= 0, torch.nan).detach()
    np.testing.assert_array_equal(image.get_array().filled(np.nan), expected.numpy())
    assert list(image.get_extent()) == [-0.5, 6.5, 6.5, 2.5]
    assert image.colorbar is not None


def test_score_of_minus_infinity_is_masked():
    image = plot_image(lambda score, b, h, q_idx, kv_idx: torch.where(kv_idx <= q_idx, score, -torch.inf), q_len=5)
    np.testing.assert_array_equal(image.get_alpha(), np.tri(5))


def test_a_long_mask_keeps_its_diagonal_and_its_density():
    diagonal = plot_image(None, lambda b, h, q_idx, kv_idx: q_idx == kv_idx, q_len=1 << 24)
    np.testing.assert_array_equal(diagonal.get_alpha(), np.eye(256))
    dilated = plot_image(None, lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 4 == 0, q_len=1 << 24)
    assert dilated.get_alpha().mean() == pytest.approx(0.25, abs=0.02)


def test_figure_is_created_when_ax_is_none():
    pyplot.switch_backend("agg")
    ax = plot_variant(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx <= q_idx, q_len=3)
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


def test_error_names_the_invalid_length():
    with pytest.raises(ValueError, match="kv_len must be at least 1"):
        plot_variant(q_len=3, kv_len=0)

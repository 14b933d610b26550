"""Plots a `score_mod` or `mask_mod` over the score matrix. It needs matplotlib, which the `plot` extra installs."""

import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from cann_bench.api.options import MaskMod, ScoreMod
from cann_bench.spec.arguments import check_float, check_int
from cann_bench.spec.scores.expressions import MAX_INDEX
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.scores.replay import evaluate_broadcast

_MAX_CELLS = 256  # per axis; a plot has more pixels than this, so resampling drops no cell
_NUM_SAMPLES = 16  # per cell


def plot_variant(
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    *,
    q_len: int,
    kv_len: int | None = None,
    q_offset: int | None = None,
    b: int = 0,
    h: int = 0,
    score: float = 0.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw queries as rows and keys as columns. Masked pairs are blank, and the others are colored by `score_mod`.

    Beyond 256 queries or keys, a cell shows the mean of 16 sampled pairs, and its opacity is the unmasked fraction.

    Args:
        score_mod: As in `attention`.
        mask_mod: As in `attention`.
        q_len: The number of queries.
        kv_len: The number of keys. None is `q_len`.
        q_offset: The first query's position. None is `kv_len - q_len`, as in `attention`; `flex_attention` has 0.
        b: The batch index to plot.
        h: The query head to plot.
        score: The score that is passed to `score_mod` for every pair. With 0, the colors show the additive bias.
        ax: The axes to draw on. None creates a figure.
    """
    q_len = check_int("q_len", q_len, 1, MAX_INDEX)
    kv_len = q_len if kv_len is None else check_int("kv_len", kv_len, 1, MAX_INDEX)
    q_offset = kv_len - q_len if q_offset is None else check_int("q_offset", q_offset, -MAX_INDEX, MAX_INDEX)
    b, h, score = check_int("b", b, 0), check_int("h", h, 0), check_float("score", score)
    q_idx, kv_idx = q_offset + _sample_positions(q_len), _sample_positions(kv_len)
    scores, opacity = _evaluate_cells(score_mod, mask_mod, score, b, h, q_idx, kv_idx)

    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    extent = -0.5, kv_len - 0.5, q_offset + q_len - 0.5, q_offset - 0.5
    image = ax.imshow(scores.numpy(), alpha=opacity.numpy(), extent=extent, aspect="auto", interpolation="nearest")
    if score_mod is None:
        image.set_clim(score, score + 1)  # draws every unmasked cell in the darkest color
    else:
        ax.figure.colorbar(image, ax=ax, label=f"score_mod of a score of {score:g}")
    ax.set(xlabel="kv_idx", ylabel="q_idx")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return ax


def _sample_positions(length: int) -> Tensor:
    """Return random positions in each cell, `[samples, cells]`. A fixed stride would alias with a dilated mask.

    The seed is fixed, so axes of equal length get equal positions and even a narrow window shows its diagonal.
    """
    num_cells = min(length, _MAX_CELLS)
    edges = torch.arange(num_cells + 1, device="cpu") * length // num_cells
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randint(1 << 62, (_NUM_SAMPLES, num_cells), generator=generator, device="cpu")
    return edges[:-1] + offsets % edges.diff()


def _evaluate_cells(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, score: float, b: int, h: int, q_idx: Tensor, kv_idx: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each cell's mean score over its unmasked samples, or NaN if it has none, and its unmasked fraction."""
    recording = Recording(kv_idx.device, score_mod, mask_mod)
    captured = [tensor.detach().cpu() for tensor in recording.captured]
    scores = torch.full((_NUM_SAMPLES, q_idx.shape[1], kv_idx.shape[1]), score, dtype=torch.float32, device="cpu")
    inputs = scores, kv_idx.new_tensor(b), kv_idx.new_tensor(h), q_idx[:, :, None], kv_idx[:, None]
    results = evaluate_broadcast(recording.text, recording.integers, recording.floats, captured, inputs)
    scores = results.get("score_mod", scores).expand_as(scores)
    is_unmasked = (scores != -torch.inf) & results.get("mask_mod", True)
    return scores.double().where(is_unmasked, 0).sum(0) / is_unmasked.sum(0), is_unmasked.float().mean(0)

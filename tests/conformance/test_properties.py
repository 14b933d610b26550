"""Tests random combinations of sizes, dtypes, caches and options with Hypothesis."""

from itertools import groupby

import pytest
import torch
from conformance.cases import DTYPES, OPTIONS, Case

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

OPTIONS_BY_FAMILY = {family: list(names) for family, names in groupby(OPTIONS, lambda name: name.split("_")[0])}
# With these options, every row of a call may attend to a single key.
SINGLE_KEY_OPTIONS = ("window_single", "offset_per_batch", "offset_negative")


def draw_near(*sizes):
    return st.builds(int.__add__, st.sampled_from(sizes), st.integers(-1, 1))


@st.composite
def draw_case(draw, backend, kind, is_training):
    """Draw a `Case` of `kind`. If `is_training`, avoid one-key rows, whose zero gradient has no relative error."""
    q_tile_sizes = backend.select_value((1, 4, 8, 16, 32, 48, 64, 130), (1, 4, 16, 32))
    kv_tile_sizes = backend.select_value((1, 16, 64, 128, 256, 400, 512, 1100), (1, 16, 64, 130))
    q_len, kv_len = draw_near(*q_tile_sizes[is_training:]), draw_near(*kv_tile_sizes[is_training:])
    head_dims = st.one_of(draw_near(*backend.select_value((16, 32, 64, 128, 192), (16, 64))), st.integers(8, 80))
    batch, kv_heads = draw(st.integers(1, backend.select_value(4, 2))), draw(st.integers(1, 2))
    has_cache = kind in ("cache", "top_k")
    is_varlen = draw(st.booleans()) if has_cache else kind == "varlen"
    if kind == "top_k":
        q_len = st.integers(0, 4)

    families = [family for family in OPTIONS_BY_FAMILY if not (is_varlen and family == "mask")]
    options = [draw(st.sampled_from(OPTIONS_BY_FAMILY[family])) for family in families if draw(st.booleans())]
    case = Case(
        q_len=draw(st.tuples(*[q_len] * batch) if is_varlen else q_len),
        kv_len=draw(kv_len if kind == "dense" else st.tuples(*[kv_len] * batch)),
        options=[name for name in options if not (is_training and name in SINGLE_KEY_OPTIONS)],
        dtype=draw(st.sampled_from(list(DTYPES.values()))),
        batch_size=batch,
        num_heads=kv_heads * draw(st.sampled_from(backend.select_value((2, 1, 3, 4, 8, 17), (2, 1, 3)))),
        num_kv_heads=kv_heads,
        head_dim=draw(head_dims),
        head_dim_v=draw(st.none() | head_dims),
        rope_dim=draw(st.sampled_from([0, 5, 16, 64])),
        is_latent=not is_training and draw(st.booleans()),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
    )
    if has_cache:
        case = case._replace(page_size=draw(st.sampled_from([16, 0, 1, 5, 64, 100])), is_fp8=draw(st.booleans()))
    return case._replace(top_k=draw(kv_len)) if kind == "top_k" else case


def check_drawn_cases(strategy, example_count, check):
    @hypothesis.settings(max_examples=example_count, phases=[hypothesis.Phase.generate])  # shrinking takes minutes
    @hypothesis.given(strategy)
    def run(case):
        torch.manual_seed(0)
        check(case)

    run()


@pytest.mark.parametrize("kind", ["dense", "varlen", "cache", "top_k"])
def test_results(backend, kind):
    check_drawn_cases(
        draw_case(backend, kind, False),
        backend.select_value(80, 15),
        lambda case: case.make_call(backend).check_outputs(),
    )


@pytest.mark.parametrize("kind", ["dense", "varlen"])
def test_gradients(backend, kind):
    check_drawn_cases(
        draw_case(backend, kind, True),
        backend.select_value(50, 10),
        lambda case: case.make_call(backend).check_gradients(through_lse=True),
    )

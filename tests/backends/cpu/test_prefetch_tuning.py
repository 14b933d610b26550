"""Tests that prefetch tuning is cached, runs only when needed, and changes no result."""

import pytest
import torch
from conformance.cases import BF16, PATH_CASES, Case, parametrize_by_id

from cann_bench.backends.cpu import backend as cpu
from cann_bench.backends.cpu import prefetch_tuning, probes
from cann_bench.backends.cpu.prefetch_tuning import CANDIDATE_CONFIGS, DEFAULT_CONFIG, find_fastest_config
from cann_bench.runtime import plan_cache

pytestmark = pytest.mark.backend("cpu")
needs_eviction = pytest.mark.skipif(not probes.CAN_EVICT, reason="this processor cannot empty its caches")


@parametrize_by_id(
    "case",
    {
        "paged": PATH_CASES["paged"],
        "adjacent_heads": Case(1, 1301, num_heads=6, num_kv_heads=6, head_dim=136),
        "one_head": Case(2, 701, ["window_left"], BF16, num_heads=1, head_dim=72, rope_dim=8),
        "many_heads": Case(1, 257, ["mask_rows"], batch_size=1, num_heads=70, num_kv_heads=70, head_dim=80),
        "grouped": Case(1, 515, num_heads=14, num_kv_heads=2, head_dim=96),
    },
)
def test_no_bit_depends_on_the_prefetch_config(backend, case, monkeypatch):
    call = case.make_call(backend)
    expected = call.run()
    for config in CANDIDATE_CONFIGS[1:]:
        monkeypatch.setattr(plan_cache, "cached_plans", {})
        monkeypatch.setattr(cpu, "select_prefetch_config", lambda *_, config=config: config)
        torch.testing.assert_close(call.run(), expected, rtol=0, atol=0)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    find_fastest_config.cache_clear()
    yield
    find_fastest_config.cache_clear()


@needs_eviction
@pytest.mark.usefixtures("backend", "empty_cache")
def test_a_clearly_faster_config_is_selected_and_cached(monkeypatch):
    times = [[1.0, 0.99, 2.0, 2.0, 2.0], [1.0, 0.9, 0.7, 2.0, 2.0]]
    monkeypatch.setattr(prefetch_tuning, "_time_configs", lambda _: times.pop())
    for _process in range(2):
        assert find_fastest_config(heads_first=True) is CANDIDATE_CONFIGS[2]
        assert find_fastest_config(heads_first=False) is DEFAULT_CONFIG
        find_fastest_config.cache_clear()


@needs_eviction
@pytest.mark.usefixtures("empty_cache")
def test_only_a_long_decode_call_triggers_tuning(backend, monkeypatch):
    timed_layouts, time_configs = [], prefetch_tuning._time_configs
    monkeypatch.setattr(
        prefetch_tuning, "_time_configs", lambda layout: timed_layouts.append(layout) or time_configs(layout)
    )
    monkeypatch.setattr(plan_cache, "cached_plans", {})
    for seqlen_q, seqlen_k in (1, 100), (16, 8192):
        Case(seqlen_q, seqlen_k, batch_size=1, num_heads=4, num_kv_heads=4, head_dim=128).make_call(backend).run()
    assert timed_layouts == []
    Case(1, 8192, batch_size=1, num_heads=4, num_kv_heads=4, head_dim=128).make_call(backend).check_outputs()
    assert timed_layouts == [False]

"""Models and caches that were pickled by a release still load. Never regenerate these files."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("file", ["llama-0.1.0.pt", "deepseek_v3-0.1.0.pt"])
def test_a_stored_model_continues_from_its_cache(file, saved_again, monkeypatch):
    monkeypatch.setattr("cann_bench.integrations.transformers.growing_cache._MIN_ELEMENTS", 1)
    stored = torch.load(Path(__file__).with_name(file), weights_only=False)
    if saved_again:
        torch.save(stored, buffer := io.BytesIO())
        stored = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    model, cache = stored["model"], stored["cache"]
    assert model.config._attn_implementation == "cann_bench"
    assert cache.get_seq_length() == stored["prompt"].shape[1] - 1

    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(stored["prompt"], cache=cache, **options)
    assert torch.equal(result.sequences, stored["tokens"])
    torch.testing.assert_close(torch.stack(result.logits), stored["logits"], rtol=1e-4, atol=1e-4)


def test_a_stored_cache_releases_its_reserved_capacity():
    (layer,) = torch.load(Path(__file__).with_name("llama-0.1.0.pt"), weights_only=False)["cache"].layers
    assert type(layer).__name__ == "DynamicLayer"
    assert layer.keys.untyped_storage().nbytes() == layer.keys.nbytes


@torch.no_grad()
def test_a_stored_model_continues_from_its_quantized_cache():
    cases = torch.load(Path(__file__).with_name("quantised_caches-1.pt"), weights_only=False)
    assert [case["cache"].layers[0].kv_cache for case in cases] == ["int8", "int4", "int4"]
    for case in cases:
        assert all(layer.quantized is not None for layer in case["cache"].layers)
        logits = case["model"](**case["inputs"], cache=case["cache"]).logits
        torch.testing.assert_close(logits, case["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_removed_module_resolves_before_the_integration_is_imported():
    script = "import pkgutil; pkgutil.resolve_name('cann_bench.integrations.transformers.quantised_cache:_open_caches')"
    subprocess.run([sys.executable, "-c", script], check=True)

"""An enabled model can be subclassed and deleted like any other, and survives a re-import of the integration."""

import copy
import gc
import importlib
import pickle
import sys
import weakref

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import assert_close, build_model, build_model_pair, make_inputs
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache, continuous_api

from cann_bench.integrations.transformers import enable

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("copy_function", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gemma4"])
def test_deleting_frees_a_model_and_its_cache_at_once(name, copy_function):
    model = copy_function(enable(enable(build_model(name))))
    model(**make_inputs())  # the first call of a process imports and compiles, which leaves cycles of frames
    gc.disable()
    try:
        cache = model.generate(**make_inputs(), max_new_tokens=3, return_dict_in_generate=True).cache
        model(make_inputs(length=4)["input_ids"], cache=cache)
        references = [weakref.ref(item) for item in (*model.modules(), *model.parameters(), *cache.layers)]
        del model, cache
        assert not any(item() is not None for item in references)
    finally:
        gc.enable()


def define_notebook_class(base, **attributes):
    return type("Mine", (base,), {"__module__": "a_cell_without_a_file", **attributes})


@pytest.fixture
def clear_support_cache(monkeypatch):
    """Clear Transformers' cached result of inspecting a class, which subclasses inherit."""
    for model_class in hf.LlamaForCausalLM, hf.LlamaPreTrainedModel:
        monkeypatch.setattr(model_class, "_can_set_attn_implementation_cached_value", None, raising=False)


@pytest.mark.usefixtures("clear_support_cache")
@pytest.mark.parametrize("by_name", [False, True])
def test_a_subclass_defined_in_a_notebook_is_supported(by_name, tmp_path):
    eager = build_model("llama")
    eager.save_pretrained(tmp_path)
    model_class = define_notebook_class(hf.LlamaForCausalLM)
    model = model_class.from_pretrained(tmp_path, attn_implementation="cann_bench" if by_name else "sdpa")
    model = model if by_name else enable(model)
    assert model.config._attn_implementation == "cann_bench"
    assert_close(model(**make_inputs()).logits, eager(**make_inputs()).logits)
    model.set_attn_implementation("sdpa")
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.usefixtures("clear_support_cache")
def test_a_new_head_defined_in_a_notebook_is_supported():
    model = define_notebook_class(hf.LlamaPreTrainedModel)(build_model("llama").config)
    model.model = hf.LlamaModel(model.config)
    assert enable(model).model.config._attn_implementation == "cann_bench"


def test_a_subclass_of_an_unsupported_model_is_rejected():
    with pytest.raises(ValueError, match=r"does not support Mine: .* its attention layers"):
        enable(define_notebook_class(hf.BloomModel)(build_model("bloom").config))


def test_a_whole_model_from_a_notebook_must_declare_its_interface():
    with pytest.raises(ValueError, match="source cannot be read"):
        enable(define_notebook_class(hf.PreTrainedModel)(hf.PreTrainedConfig()))
    model = define_notebook_class(hf.PreTrainedModel, _supports_attention_backend=True)(hf.PreTrainedConfig())
    assert enable(model).config._attn_implementation == "cann_bench"


PATCHED_METHODS = [
    (hf.GenerationMixin, "generate"),
    (hf.DynamicLayer, "crop"),
    (hf.PreTrainedModel, "get_correct_attn_implementation"),
    (ContinuousBatchingManager, "switch_to_cb_friendly_attn"),
    (PagedAttentionCache, "__init__"),
    (hf.PreTrainedModel, "post_init"),
    (continuous_api, "resolve_continuous_batching_config"),
]


@pytest.fixture
def reimport_integration(monkeypatch):
    """Return a function that re-imports the integration. The original modules are restored after the test."""
    package = "cann_bench.integrations.transformers"
    monkeypatch.setattr(sys.modules["cann_bench.integrations"], "transformers", sys.modules[package])
    for owner, name in PATCHED_METHODS:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for interface in hf.AttentionInterface, hf.AttentionMaskInterface:
        monkeypatch.setitem(interface._global_mapping, "cann_bench", interface._global_mapping["cann_bench"])

    def reimport():
        for name in [name for name in sys.modules if name.startswith(package)]:
            monkeypatch.delitem(sys.modules, name)
        return importlib.import_module(package)

    return reimport


def test_reimport_replaces_the_patches(reimport_integration):
    def get_patched_methods():
        return [getattr(owner, name) for owner, name in PATCHED_METHODS]

    before = get_patched_methods()
    reimport_integration()
    for old, new in zip(before, get_patched_methods(), strict=True):
        assert new is not old
        assert new.__wrapped__ is old.__wrapped__


def test_a_model_enabled_by_an_earlier_import_works_and_pickles(reimport_integration):
    enabled, eager = build_model_pair("deepseek_v3")
    options = {**make_inputs(), "max_new_tokens": 4, "do_sample": False}
    integration = reimport_integration()
    for model in enabled, pickle.loads(pickle.dumps(enabled)):
        assert torch.equal(model.generate(**options), eager.generate(**options))
        integration.enable(model)
        assert len(model._forward_pre_hooks) == len(model._forward_hooks) == 1

"""`disable` restores a module's state, and an `enable` that raises leaves it unchanged."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import build_model, make_inputs
from torch import nn

from cann_bench.integrations.transformers import disable, enable

pytestmark = pytest.mark.usefixtures("no_grad")

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def snapshot_state(module):
    """Return a summary of every attribute of `module` that `enable` could change."""

    def summarize_value(value):
        if isinstance(value, hf.PreTrainedConfig):
            return {
                name: summarize_value(field) if name in value.sub_configs else field
                for name, field in vars(value).items()
            }
        return len(value) if isinstance(value, dict) else type(value)

    return {
        path: (type(submodule), {name: summarize_value(value) for name, value in vars(submodule).items()})
        for path, submodule in module.named_modules()
    }


def build_llava(implementation):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = hf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4), hf.LlamaConfig(**sizes, vocab_size=8)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, attn_implementation=implementation)
    return hf.LlavaForConditionalGeneration(config)


MODULE_BUILDERS = {
    "eager": lambda: build_model("llama"),
    "sdpa": lambda: build_model("bert", "sdpa"),
    "latent": lambda: build_model("deepseek_v3"),
    "copied configs": lambda: build_model("t5"),
    "mixed sub-configs": lambda: build_llava({"": "sdpa", "vision_config": "eager", "text_config": "sdpa"}),
    "two models": lambda: nn.ModuleList([build_model("llama", "sdpa"), build_model("llama")]),
}
TRANSFORMS = {
    "none": lambda module: module,
    "twice": lambda module: enable(enable(disable(disable(module)))),
    "deep copy": copy.deepcopy,
    "pickle": lambda module: enable(pickle.loads(pickle.dumps(module))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", MODULE_BUILDERS)
def test_disable_restores_the_original_state(name, transform):
    module = TRANSFORMS[transform](enable(MODULE_BUILDERS[name]()))
    models = [submodule for submodule in module.modules() if isinstance(submodule, hf.PreTrainedModel)]
    assert {model.config._attn_implementation for model in models} == {"cann_bench"}
    assert disable(module) is module
    assert snapshot_state(module) == snapshot_state(MODULE_BUILDERS[name]())
    assert b"cann_bench" not in pickle.dumps(module)


@pytest.mark.parametrize("also_enabled", [False, True])
@pytest.mark.parametrize("name", ["llama", "t5", "gpt_oss", "llava"])
def test_a_model_loaded_by_name_gets_the_default(name, also_enabled):
    """gpt-oss has no sdpa."""
    model, reference = (
        build_llava(choice) if name == "llava" else build_model(name, choice) for choice in ("cann_bench", None)
    )
    assert snapshot_state(disable(enable(model) if also_enabled else model)) == snapshot_state(reference)


@pytest.mark.parametrize("order", [1, -1])
def test_models_that_share_a_config(order):
    first = build_model("llama")
    models = [first, type(first)(first.config).eval()]
    for model in models:
        enable(model)
    for model in models[::order]:
        disable(model)
    assert snapshot_state(models[0]) == snapshot_state(models[1]) == snapshot_state(build_model("llama"))


def test_a_submodel_switches_independently():
    model = build_llava("eager")
    enable(model.model.language_model)
    disable(enable(model).model.vision_tower)
    assert model.config.vision_config._attn_implementation == "eager"
    assert model.config.text_config._attn_implementation == "cann_bench"
    assert snapshot_state(disable(model)) == snapshot_state(build_llava("eager"))


def test_disable_keeps_user_changes():
    model, events = build_model("deepseek_v3"), []
    layer = model.model.layers[0].self_attn
    user_expand_kv = layer.expand_kv = lambda *cache: events.append("expansion") or type(layer).expand_kv(layer, *cache)
    enable(model).register_forward_hook(lambda *_: events.append("hook"))
    model(**make_inputs())
    model.set_attn_implementation("sdpa")
    disable(model)(**make_inputs())
    assert model.config._attn_implementation == "sdpa" and layer.expand_kv is user_expand_kv
    assert events == ["expansion", "hook"] * 2


def test_a_rejection_changes_nothing_and_names_supported_submodules():
    module = nn.ModuleDict({"draft": build_model("deepseek_v3"), "target": build_model("bloom")})
    before = snapshot_state(module)
    with pytest.raises(ValueError, match=r"BloomForCausalLM at target: .* enabled separately: draft$"):
        enable(module)
    assert snapshot_state(module) == before


def test_a_models_own_rejection_changes_nothing(monkeypatch):
    def raise_error(*args, **kwargs):
        raise ValueError("only eager")

    module = nn.ModuleList([build_model("llama"), build_model("bert")])
    before = snapshot_state(module)
    monkeypatch.setattr(hf.BertForMaskedLM, "_check_and_adjust_attn_implementation", raise_error)
    with pytest.raises(ValueError, match="only eager"):
        enable(module)
    assert snapshot_state(module) == before


@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_model_stored_by_a_release(name, is_called):
    model = torch.load(STORED_DIRECTORY / f"{name}-0.1.0.pt", weights_only=False)["model"]
    if is_called:  # its first call adds the current hooks
        model(**make_inputs())
    assert b"cann_bench" not in pickle.dumps(disable(model))
    assert model.config._attn_implementation == "sdpa"
    assert not any(
        size for _, fields in snapshot_state(model).values() for key, size in fields.items() if "hooks" in key
    )


SCRIPT_WITHOUT_CANN_BENCH = """
import sys, torch
sys.modules["cann_bench"] = None  # importing it now fails
for model, ids, logits in torch.load(sys.argv[1], weights_only=False):
    torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.slow
def test_a_disabled_model_loads_without_cann_bench(tmp_path):
    ids, cases = make_inputs()["input_ids"], []
    for model in (
        enable(build_model("deepseek_v3")),
        torch.load(STORED_DIRECTORY / "llama-0.1.0.pt", weights_only=False)["model"],
    ):
        model.generate(ids, max_new_tokens=2)
        logits = model(ids).logits
        cases.append((disable(model), ids, logits))
    torch.save(cases, tmp_path / "models.pt")
    subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_CANN_BENCH, tmp_path / "models.pt"], check=True)

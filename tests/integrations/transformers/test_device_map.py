"""DeepSeek decodes from its latent cache when Accelerate has dispatched it by a `device_map`."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_submodules
from integrations.transformers.small_models import assert_close, build_model, build_model_pair, make_inputs
from integrations.transformers.test_transformers import generate_logits

from cann_bench.integrations.transformers import enable, latent

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:kv_b_proj")]


def dispatch_layers(model, layer_device, offload_directory):
    """Return `model` with Accelerate's hooks, its decoder layers on `layer_device` and the rest on the CPU."""
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    device_map |= {f"model.layers.{index}": layer_device for index in range(2)}
    model = dispatch_model(model, device_map, main_device="cpu", offload_dir=offload_directory, force_hooks=True)
    projection = model.model.layers[0].self_attn.kv_b_proj
    assert hasattr(projection, "_hf_hook") and projection.weight.is_meta == (layer_device == "disk")
    return model


@pytest.mark.parametrize("enable_first", [False, True])
@pytest.mark.parametrize("layer_device", ["cpu", "disk"])
def test_decoding_reads_the_latent(layer_device, enable_first, tmp_path, calls):
    eager = build_model("deepseek_v3")
    enabled = dispatch_layers(
        enable(copy.deepcopy(eager)) if enable_first else copy.deepcopy(eager), layer_device, tmp_path
    )
    assert_close(
        generate_logits(enabled if enable_first else enable(enabled), make_inputs()),
        generate_logits(eager, make_inputs()),
    )
    assert calls[-1][0]["v"] is calls[-1][0]["k"]
    assert enabled.model.layers[0].self_attn.kv_b_proj.weight.is_meta == (layer_device == "disk")


@pytest.mark.parametrize("layer_device", ["cpu", "disk"])
def test_a_quantized_latent_cache(layer_device, tmp_path):
    undispatched = enable(build_model("deepseek_v3"), kv_cache="int8")
    enabled = enable(dispatch_layers(build_model("deepseek_v3"), layer_device, tmp_path), kv_cache="int8")
    inputs = make_inputs(length=70)
    assert_close(generate_logits(enabled, inputs), generate_logits(undispatched, inputs))


def test_removed_hooks_leave_latent_decoding(tmp_path, calls):
    enabled = enable(dispatch_layers(build_model("deepseek_v3"), "cpu", tmp_path))
    remove_hook_from_submodules(enabled)
    generate_logits(enabled, make_inputs())
    assert calls[-1][0]["v"] is calls[-1][0]["k"]


class DoublingHook(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


@pytest.mark.parametrize("change", ["hook", "inner forward", "outer forward"])
def test_a_changed_projection_is_not_absorbed(change, tmp_path):
    def double_output(projection):
        forward = projection.forward
        projection.forward = lambda inputs: 2 * forward(inputs)

    enabled, eager = build_model_pair("deepseek_v3")
    projection = enabled.model.layers[0].self_attn.kv_b_proj
    double_output(eager.model.layers[0].self_attn.kv_b_proj)
    if change == "inner forward":
        double_output(projection)
    dispatch_layers(enabled, "cpu", tmp_path)
    if change == "hook":
        add_hook_to_module(projection, DoublingHook(), append=True)
    elif change == "outer forward":
        double_output(projection)
    with pytest.warns(UserWarning, match="expand the whole cache"):
        assert_close(generate_logits(enabled, make_inputs()), generate_logits(eager, make_inputs()))


def test_the_check_of_a_hook_breaks_no_graph(tmp_path):
    enabled = enable(dispatch_layers(build_model("deepseek_v3"), "cpu", tmp_path))
    projection = enabled.model.layers[0].self_attn.kv_b_proj
    check = torch.compile(lambda x: x + latent.can_absorb(projection), fullgraph=True, backend="eager")
    assert check(torch.zeros(())) == 1

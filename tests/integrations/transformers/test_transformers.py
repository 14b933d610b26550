"""Small random models give eager attention's logits."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import (
    DECODERS,
    ENCODERS,
    WINDOW,
    assert_close,
    build_model,
    build_model_pair,
    make_inputs,
    mark_slow_except,
)

from cann_bench.integrations.transformers import attention, enable
from cann_bench.spec.window import CAUSAL, Window

pytestmark = pytest.mark.usefixtures("no_grad")


def generate_logits(model, inputs, **options):
    result = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(result.logits)


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_logits(name, padding, calls):
    enabled, eager = build_model_pair(name)
    inputs = make_inputs(padding)
    is_real = inputs["attention_mask"].bool()
    assert_close(enabled(**inputs).logits[is_real], eager(**inputs).logits[is_real])
    assert len(calls) == enabled.config.num_hidden_layers


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "length"), [(None, 12), ("left", 12), (None, WINDOW - 2)])
@pytest.mark.parametrize("name", mark_slow_except(["gemma2", "deepseek_v3"], [*DECODERS, "t5"]))
def test_generation(name, padding, length, cache):
    inputs = make_inputs(padding, length)
    assert_close(*(generate_logits(model, inputs, cache_implementation=cache) for model in build_model_pair(name)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss", "deepseek_v3"])
def test_a_prompt_in_chunks_without_a_mask(name, cache):
    enabled, eager = build_model_pair(name)
    ids = make_inputs()["input_ids"]
    kv_cache = hf.StaticCache(enabled.config, 20) if cache == "static" else hf.DynamicCache(config=enabled.config)
    chunks = [enabled(chunk, cache=kv_cache).logits for chunk in ids.split([3, 4, 1, 4], 1)]
    assert_close(torch.cat(chunks, 1), eager(ids).logits)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "t5"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 5}], ids=["beams", "chunks"])
def test_other_ways_to_generate(name, options):
    if name == "t5" and "prefill_chunk_size" in options:
        options = {"use_cache": False}
    assert_close(*(generate_logits(model, make_inputs("left"), **options) for model in build_model_pair(name)))


@pytest.mark.parametrize("padding", [None, "right"])
def test_t5_logits(padding):
    inputs = make_inputs(padding) | {f"decoder_{name}": value for name, value in make_inputs(padding, 7).items()}
    assert_close(*(model(**inputs).logits for model in build_model_pair("t5")))


def test_vit_logits():
    images = torch.randn(2, 3, 24, 24)
    assert_close(*(model(images).logits for model in build_model_pair("vit")))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences_do_not_attend_to_each_other(name):
    inputs = {"input_ids": make_inputs()["input_ids"], "position_ids": torch.tensor([[*range(8), *range(4)]])}
    enabled, eager = build_model_pair(name)
    assert_close(enabled(**inputs, use_cache=False).logits[:, 8:], eager(inputs["input_ids"][:, 8:]).logits)


def test_a_custom_4d_mask():
    inputs = {"input_ids": make_inputs()["input_ids"], "attention_mask": torch.randn(3, 1, 12, 12)}
    assert_close(*(model(**inputs).logits for model in build_model_pair("llama")))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_decoder_made_bidirectional(name):
    assert_close(*(model(**make_inputs()).logits for model in build_model_pair(name, is_causal=False)))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_causality_and_windows_are_options_not_masks(padding, cache, calls):
    enable(build_model("gemma2")).generate(**make_inputs(padding), max_new_tokens=1, cache_implementation=cache)
    assert [settings.window for _, settings in calls] == [Window(WINDOW - 1, 0), CAUSAL]
    assert all(tensors["k"].shape[1] == 2 for tensors, _ in calls)
    masks = [tensors["mask"] for tensors, _ in calls if "mask" in tensors]
    assert all(mask.dtype == torch.bool and mask.shape[1:3] == (1, 1) for mask in masks)
    assert padding or cache or not masks


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize(
    "mask_builder_name",
    ["create_causal_mask", "create_sliding_window_causal_mask", "create_bidirectional_sliding_window_mask"],
)
def test_mask_elements_match_eager(mask_builder_name, padding):
    arguments = {"inputs_embeds": torch.empty(3, 12, 0), "attention_mask": make_inputs(padding)["attention_mask"]}
    enabled, eager = (
        getattr(hf.masking_utils, mask_builder_name)(m.config, **arguments, cache=None)
        for m in build_model_pair("mistral")
    )
    assert torch.equal(enabled, eager)
    assert torch.equal(torch.cat([enabled[:, :, 1:], enabled + 1], 2), torch.cat([eager[:, :, 1:], eager + 1], 2))


def test_a_write_to_a_mask_takes_effect():
    def compute_logits(model):
        mask = hf.masking_utils.create_causal_mask(model.config, torch.empty(3, 12, 0), None, None)
        mask[..., :4] = 0.0
        return model(make_inputs()["input_ids"], attention_mask=mask).logits

    assert_close(*map(compute_logits, build_model_pair("llama")))


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_deepseek_expands_a_prompt_and_decodes_from_the_latent(name, calls):
    enable(build_model(name)).generate(**make_inputs(), max_new_tokens=2)
    (prefill, _), (decode, _) = calls[0], calls[-1]
    assert prefill["k"].shape == (3, 4, 12, 16)
    assert decode["k"].shape == (3, 1, 13, 32)
    assert decode["v"] is decode["k"]


def test_deepseek_keeps_an_adapter_on_its_up_projection():
    enabled, eager = build_model_pair("deepseek_v3")
    for model in enabled, eager:
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
    with pytest.warns(UserWarning, match="expand the whole cache"):
        assert_close(generate_logits(enabled, make_inputs()), generate_logits(eager, make_inputs()))


def test_an_enabled_model_can_be_copied_and_switched_back(calls):
    enabled, eager = build_model_pair("deepseek_v3")
    expected = generate_logits(eager, make_inputs())
    copies = copy.deepcopy(enabled), pickle.loads(pickle.dumps(enabled))
    enabled.set_attn_implementation("eager")
    assert torch.equal(generate_logits(enabled, make_inputs()), expected)
    assert not calls
    for model in copies:
        assert_close(generate_logits(model, make_inputs()), expected)


def test_loading_by_name(tmp_path, calls):
    eager = build_model("mistral")
    eager.save_pretrained(tmp_path)
    enabled = hf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="cann_bench")
    assert_close(enabled(**make_inputs()).logits, eager(**make_inputs()).logits)
    assert calls


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_autocast(name):
    enabled, eager = build_model_pair(name)
    expected = eager(**make_inputs()).logits
    with torch.autocast("cpu"):
        errors = [(model(**make_inputs()).logits - expected).norm() for model in (enabled, eager)]
        assert generate_logits(enabled, make_inputs()).isfinite().all()
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers"), [("gemma2", 2), ("deepseek_v3", 1), ("bert", 1)])
def test_a_model_compiles_with_fullgraph(name, layers):
    """Gemma's layers are of two types."""
    enabled, eager = build_model_pair(name, num_hidden_layers=layers)
    compiled = torch.compile(enabled, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = make_inputs("right")
    assert_close(compiled(**inputs).logits[0], eager(**inputs).logits[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_generation_compiles_its_static_steps(name):
    enabled, eager = build_model_pair(name)
    config = hf.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    logits = generate_logits(enabled, make_inputs("left"), cache_implementation="static", compile_config=config)
    assert_close(logits, generate_logits(eager, make_inputs("left")))


@pytest.mark.parametrize(("name", "graph_count"), [("llama", 1), pytest.param("mistral", 2, marks=pytest.mark.slow)])
def test_padded_and_unpadded_batches_share_decoding_graphs(name, graph_count):
    """Transformers' static sliding layer counts its tokens in an int, whose first change costs a second graph."""
    enabled, eager = build_model_pair(name, num_hidden_layers=1)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    config = hf.CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    config._compile_all_devices = True
    for padding in None, "left":
        logits = generate_logits(enabled, make_inputs(padding), cache_implementation="static", compile_config=config)
        assert_close(logits, generate_logits(eager, make_inputs(padding)))
        assert len(graphs) == graph_count


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_exports(strict):
    enabled, eager = build_model_pair("mistral", use_cache=False)
    program = torch.export.export(enabled, (), make_inputs(), strict=strict)
    inputs = make_inputs("left")
    is_real = inputs["attention_mask"].bool()
    assert_close(program.module()(**inputs).logits[is_real], eager(**inputs).logits[is_real])


def test_a_model_with_attention_of_its_own_is_rejected():
    model = build_model("bloom")
    with pytest.raises(ValueError, match="does not support BloomForCausalLM"):
        enable(model)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(ValueError, match="does not support BloomForCausalLM"):
        build_model("bloom", "cann_bench")
    with pytest.raises(TypeError, match="PreTrainedModel, got Linear"):
        enable(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_attention_weights_are_rejected(name):
    with pytest.raises(ValueError, match="does not support output_attentions"):
        enable(build_model(name))(**make_inputs(), output_attentions=True)
    with pytest.raises(ValueError, match="does not support output_attentions"):
        enable(build_model(name, output_attentions=True))


def test_a_model_that_reads_its_mask_as_bool_matches_sdpa():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "subsampling_conv_channels": 8, "num_hidden_layers": 1}
    model = hf.NemotronAsrStreamingEncoder(hf.NemotronAsrStreamingEncoderConfig(**sizes, initializer_range=0.2)).eval()
    features = torch.randn(1, 400, model.config.num_mel_bins)
    expected = model(features).last_hidden_state
    assert_close(enable(model)(features).last_hidden_state, expected)


@pytest.mark.parametrize("option", ["sinks", "block_indices"])
def test_unsupported_options_are_rejected(option):
    q = torch.zeros(1, 1, 2, 8)
    with pytest.raises(ValueError, match=f"does not support {option}"):
        attention.attention_forward(torch.nn.Module(), q, q, q, None, **{option: torch.zeros(1, 2, 1)})

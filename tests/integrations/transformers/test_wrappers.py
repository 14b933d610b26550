"""`enable` and `disable` reach the models inside any module."""

import pickle

import peft
import pytest
import sentence_transformers
import torch
import transformers as hf
from integrations.transformers.small_models import assert_close, build_model, make_inputs
from torch import nn

from cann_bench.integrations.transformers import disable, enable

GREEDY = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def generate_logits(model):
    return torch.stack(model.generate(**make_inputs("left"), **GREEDY).logits)


def add_lora_adapter(model, targets):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.filterwarnings("ignore:kv_b_proj is not a plain")
@pytest.mark.parametrize("enabled_first", [False, True])
@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj", "v_proj"]), ("deepseek_v3", ["kv_b_proj"])])
def test_a_peft_model_generates_trains_and_merges(name, targets, enabled_first, calls):
    enabled = (
        add_lora_adapter(enable(build_model(name)), targets)
        if enabled_first
        else enable(add_lora_adapter(build_model(name), targets))
    )
    eager = add_lora_adapter(build_model(name), targets)
    assert_close(generate_logits(enabled), generate_logits(eager))
    assert len(calls) == 6

    def compute_gradients(model):
        model.train()(**make_inputs(), labels=make_inputs()["input_ids"]).loss.backward()
        return [weight.grad for weight in model.eval().parameters() if weight.requires_grad]

    assert_close(compute_gradients(enabled), compute_gradients(eager))
    enabled, eager = enabled.merge_and_unload(), eager.merge_and_unload()
    calls.clear()
    assert_close(generate_logits(enabled), generate_logits(eager))
    assert len(calls) == 6
    assert torch.equal(generate_logits(disable(enabled)), generate_logits(eager))
    assert b"cann_bench" not in pickle.dumps(enabled)


def test_saved_peft_files_do_not_refer_to_cann_bench(tmp_path):
    enabled = enable(add_lora_adapter(build_model("llama"), ["q_proj"]))
    expected = generate_logits(enabled)
    enabled.save_pretrained(tmp_path / "adapter")
    enabled.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not any(b"cann_bench" in file.read_bytes() for file in tmp_path.glob("*/*"))
    assert_close(generate_logits(peft.PeftModel.from_pretrained(build_model("llama"), tmp_path / "adapter")), expected)
    assert_close(generate_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.slow
def test_a_model_that_was_compiled_follows_each_switch():
    used_cann_bench = []

    def record_backend(graph, inputs):
        return lambda *tensors: used_cann_bench.append("cann_bench" in graph.code) or graph(*tensors)

    model = build_model("llama", num_hidden_layers=1)
    expected = model(**make_inputs()).logits
    compiled = torch.compile(model, backend=record_backend, fullgraph=True)
    for switch in disable, enable, disable:
        assert switch(compiled) is compiled
        assert_close(compiled(**make_inputs()).logits, expected)
    assert used_cann_bench == [False, True, False]


SENTENCES = ["The lighthouse keeper collects old maps.", "Why is the sky blue?", "Maps."]


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "name", "method", "inputs"),
    [
        ("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2", "encode", SENTENCES),
        ("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2", "predict", [("Who has maps?", s) for s in SENTENCES]),
    ],
    ids=["embeddings", "reranking"],
)
def test_sentence_transformers(class_name, name, method, inputs, calls, tmp_path):
    model_class = getattr(sentence_transformers, class_name)
    model = model_class(name, device="cpu")
    expected = getattr(model, method)(inputs)
    assert enable(model) is model
    assert_close(getattr(model, method)(inputs), expected)
    assert len(calls) == 6

    model.save(str(tmp_path), create_model_card=False)
    assert_close(getattr(model_class(str(tmp_path), device="cpu"), method)(inputs), expected)
    assert (getattr(disable(model), method)(inputs) == expected).all()
    assert len(calls) == 6
    assert b"cann_bench" not in pickle.dumps(model)


@pytest.mark.parametrize("switch", [enable, disable])
def test_type_errors_name_the_expected_argument(switch):
    pipeline = hf.pipeline("image-classification", build_model("vit"), image_processor=hf.ViTImageProcessorPil())
    with pytest.raises(TypeError, match=r"got ImageClassificationPipeline: pass its \.model$"):
        switch(pipeline)
    with pytest.raises(TypeError, match="got str: pass the model itself"):
        switch("gpt2")
    with pytest.raises(TypeError, match=r"got TransformerEncoderLayer.* cann_bench\.activate\(\)"):
        switch(nn.TransformerEncoderLayer(8, 2, 8))


def test_activate_is_suggested_only_for_a_model_that_calls_pytorchs_attention():
    config = hf.Data2VecVisionConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(ValueError, match=r"does not support Data2VecVisionModel: .* cann_bench\.activate\(\)"):
        enable(hf.Data2VecVisionModel(config))
    with pytest.raises(ValueError, match=r"does not support BloomForCausalLM: .* so keep that$"):
        enable(build_model("bloom"))

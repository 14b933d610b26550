"""Each document of a packed batch gets the logits and gradients that it has alone."""

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import VOCAB_SIZE, assert_close, build_model, build_model_pair, make_inputs

from cann_bench.integrations.transformers import attention, disable, enable

LENGTHS = 13, 1, 8
CU_SEQ_LENS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
BOUNDARY_KEYWORDS = {
    "both": ("position_ids", *CU_SEQ_LENS),
    "position_ids": ("position_ids",),
    "cu_seq_lens": CU_SEQ_LENS,
    "seq_idx": ("seq_idx",),
}


def pack_documents(boundaries="both", lengths=LENGTHS):
    """Return the collator's batch of random documents of `lengths`, with only the keywords of `boundaries`."""
    generator = torch.Generator().manual_seed(0)
    features = [{"input_ids": torch.randint(3, VOCAB_SIZE, (length,), generator=generator)} for length in lengths]
    batch = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(features)
    return {name: batch[name] for name in ("input_ids", *BOUNDARY_KEYWORDS[boundaries])}


def build_without_hook(name, **overrides):
    """Return a model switched by `set_attn_implementation`, which adds no hook, and an eager copy."""
    enabled = build_model(name, **overrides)
    enabled.set_attn_implementation("cann_bench")
    return enabled, build_model(name, **overrides)


def run_each_document(model, batch, lengths=LENGTHS):
    return torch.cat([model(input_ids).logits for input_ids in batch["input_ids"].split(lengths, 1)], 1)


def compute_gradients(model, logits):
    loss = logits.log_softmax(-1)[..., 3].mean()
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True, materialize_grads=True)


def assert_documents_are_separate(models, batch, lengths=LENGTHS, **options):
    enabled, eager = models
    actual, expected = enabled(**batch, **options).logits, run_each_document(eager, batch, lengths)
    assert_close(actual, expected)
    if torch.is_grad_enabled():
        assert_close(compute_gradients(enabled, actual), compute_gradients(eager, expected))


def assert_all_varlen(calls):
    assert calls and all("cu_seqlens_q" in tensors and "mask" not in tensors for tensors, _ in calls)


def test_the_collators_batch_in_training(calls):
    models = [model.train() for model in build_model_pair("llama")]
    assert_documents_are_separate(models, pack_documents(lengths=(100, 50)), (100, 50))
    assert_all_varlen(calls)
    assert calls[0][0]["cu_seqlens_q"].tolist() == [0, 100, 150]


@pytest.mark.parametrize("boundaries", BOUNDARY_KEYWORDS)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "modernbert"])
def test_every_form_of_boundaries_uses_varlen(name, boundaries, calls):
    """Rotary embeddings are relative, so these models need no `position_ids`."""
    models, batch = build_model_pair(name), pack_documents(boundaries)
    all_ones = {"attention_mask": torch.ones_like(batch["input_ids"])}
    for options in {"use_cache": True}, {"use_cache": False}, all_ones:
        assert_documents_are_separate(models, batch, **options)
    assert_all_varlen(calls)


@pytest.mark.parametrize("boundaries", ["both", "position_ids"])
@pytest.mark.parametrize(
    ("name", "overrides"), [("bert", {}), ("mistral", {"is_causal": False}), ("llama4", {}), ("gemma4", {})]
)
def test_encoders_chunks_and_shared_keys(name, overrides, boundaries):
    models, batch = build_model_pair(name, **overrides), pack_documents(boundaries)
    for options in {}, {"use_cache": False}, {"attention_mask": torch.ones_like(batch["input_ids"])}:
        assert_documents_are_separate(models, batch, **options)


@pytest.mark.parametrize("name", ["llama", "modernbert", "llama4"])
def test_a_model_loaded_without_hook(name):
    models, batch = (build_model(name, "cann_bench"), build_model(name)), pack_documents("position_ids")
    assert_documents_are_separate(models, batch)
    assert_documents_are_separate(models, batch, attention_mask=torch.ones_like(batch["input_ids"]))


def test_positional_arguments(no_grad):
    (enabled, eager), batch = build_model_pair("modernbert"), pack_documents("position_ids")
    hidden_states = enabled.model(batch["input_ids"], None, batch["position_ids"]).last_hidden_state
    assert_close(hidden_states[:, -8:], eager.model(batch["input_ids"][:, -8:]).last_hidden_state)


@pytest.mark.parametrize("without_hook", [False, True])
@pytest.mark.parametrize("has_gap", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_padded_rows_of_documents(name, has_gap, without_hook, calls, no_grad):
    enabled, eager = build_without_hook(name) if without_hook else build_model_pair(name)
    document_ids = torch.tensor([[0, 0, 1, 1, 1, 2, 2, 2], [3, 3, 3, 4, 4, 0, 0, 0], [5, 5, 5, 5, 5, 5, 6, 6]])
    position_ids = torch.tensor([[0, 0, 0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 1, 1, 1, 1], [0, 1, 2, 3, 4, 5, 0, 1]])
    if has_gap:
        document_ids[2, 2], position_ids[2, :6] = 0, torch.tensor([0, 1, 0, 2, 3, 4])
    input_ids = make_inputs(length=8)["input_ids"]
    logits = enabled(input_ids, attention_mask=document_ids > 0, position_ids=position_ids).logits
    for document_id in range(1, 7):
        selected = document_ids == document_id
        assert_close(logits[selected], eager(input_ids[selected][None]).logits[0])
    assert all(("cu_seqlens_q" in tensors) != has_gap for tensors, _ in calls)


def test_cu_seq_lens_with_right_padding(calls, no_grad):
    (enabled, eager), batch = build_model_pair("llama"), pack_documents("cu_seq_lens")
    padded = batch | {"input_ids": torch.nn.functional.pad(batch["input_ids"], (0, 2))}
    for attention_mask in None, padded["input_ids"] > 0:
        assert_close(enabled(**padded, attention_mask=attention_mask).logits[:, :-2], run_each_document(eager, batch))
    assert_all_varlen(calls)


@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("cache_class", [hf.DynamicCache, hf.StaticCache])
@pytest.mark.parametrize("name", ["gemma2", "llama4"])
def test_cached_tokens_belong_to_the_first_document(name, cache_class, boundaries, no_grad):
    (enabled, eager), batch = build_model_pair(name), pack_documents("position_ids")
    cache = cache_class(config=enabled.config, **({"max_cache_len": 30} if cache_class is hf.StaticCache else {}))
    enabled(batch["input_ids"][:, :7], cache=cache)
    remainder = {name: tensor[:, 7:] for name, tensor in batch.items()}
    if boundaries == "cu_seq_lens":
        remainder = pack_documents("cu_seq_lens", (6, 1, 8)) | {"input_ids": remainder["input_ids"]}
    assert_close(enabled(**remainder, cache=cache).logits, run_each_document(eager, batch)[:, 7:])


@pytest.mark.parametrize("boundaries", ["both", "position_ids"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_layers_that_keep_only_the_last_queries(use_cache, boundaries, no_grad):
    (enabled, eager), batch = build_model_pair("gemma4"), pack_documents(boundaries)
    expected = run_each_document(eager, batch)
    for count in 1, 11:
        assert_close(enabled(**batch, use_cache=use_cache, logits_to_keep=count).logits, expected[:, -count:])


def test_keys_with_boundaries_of_their_own():
    q, k, v = torch.randn(1, 2, 5, 8), *torch.randn(2, 1, 2, 9, 8)
    boundaries = {"cu_seq_lens_q": torch.tensor([0, 2, 5]), "cu_seq_lens_k": torch.tensor([0, 6, 9])}
    is_unmasked = (torch.arange(5)[:, None] < 2) == (torch.arange(9) < 6)
    actual, _ = attention.attention_forward(torch.nn.Module(), q, k, v, None, **boundaries)
    assert_close(actual.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, is_unmasked))


@pytest.mark.slow
def test_an_exported_model_reads_its_position_ids(no_grad):
    (enabled, eager), batch = (
        build_model_pair("llama", num_hidden_layers=1, use_cache=False),
        pack_documents("position_ids"),
    )
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    dynamic_shapes = {name: {1: torch.export.Dim.DYNAMIC} for name in batch}
    program = torch.export.export(enabled, (), batch, dynamic_shapes=dynamic_shapes)
    batch = pack_documents("position_ids", (3, 6)) | {"attention_mask": torch.ones(1, 9, dtype=torch.long)}
    assert_close(program.module()(**batch).logits, run_each_document(eager, batch, (3, 6)))


def test_a_mask_as_long_as_a_static_cache(no_grad):
    models, batch = build_model_pair("llama"), pack_documents("position_ids")
    cache, attention_mask = hf.StaticCache(models[0].config, 40), torch.arange(40)[None] < sum(LENGTHS)
    assert_documents_are_separate(models, batch, cache=cache, attention_mask=attention_mask)


@pytest.mark.parametrize("boundaries", ["both", "position_ids"])
def test_top_k_keys_are_chosen_within_each_document(boundaries, no_grad):
    models, batch = build_model_pair("deepseek_v32"), pack_documents(boundaries)
    for options in {}, {"use_cache": False}, {"attention_mask": torch.ones_like(batch["input_ids"])}:
        assert_documents_are_separate(models, batch, **options)


def test_a_quantized_cache(no_grad):
    lengths = 70, 9
    (enabled, eager), batch = build_model_pair("llama"), pack_documents("position_ids", lengths)
    enable(enabled, kv_cache="int8")
    assert_documents_are_separate((enabled, eager), batch, lengths, cache=hf.DynamicCache(config=enabled.config))


def test_a_position_bias(no_grad):
    (enabled, eager), batch = build_model_pair("t5"), pack_documents("cu_seq_lens")
    expected = eager.encoder(batch["input_ids"][:, -8:]).last_hidden_state
    assert_close(enabled.encoder(**batch).last_hidden_state[:, -8:], expected)


def test_position_ids_do_not_split_cross_attention(no_grad):
    enabled, eager = build_model_pair("bert", is_decoder=True, add_cross_attention=True)
    batch, token_count = pack_documents("position_ids"), sum(LENGTHS)
    encoder = {
        "encoder_hidden_states": torch.randn(1, token_count, 32),
        "encoder_attention_mask": torch.ones(1, token_count),
    }
    expected = eager.bert(batch["input_ids"][:, -8:], **encoder).last_hidden_state
    assert_close(enabled.bert(**batch, **encoder).last_hidden_state[:, -8:], expected)


@pytest.mark.parametrize("without_hook", [False, True])
def test_a_tree_mask_overrides_repeated_positions(without_hook, no_grad):
    enabled, eager = build_without_hook("llama") if without_hook else build_model_pair("llama")
    inputs = {"input_ids": make_inputs(length=4)["input_ids"], "position_ids": torch.tensor([[0, 1, 0, 1]])}
    mask = torch.randn(3, 1, 4, 4)
    assert_close(enabled(**inputs, attention_mask=mask).logits, eager(**inputs, attention_mask=mask).logits)


def test_packed_mask_elements_match_eager():
    arguments = torch.empty(1, sum(LENGTHS), 0), None, None, pack_documents()["position_ids"]
    enabled, eager = (
        hf.masking_utils.create_sliding_window_causal_mask(m.config, *arguments) for m in build_model_pair("mistral")
    )
    assert torch.equal(enabled[:, :, 11:16, 9:], eager[:, :, 11:16, 9:])
    assert torch.equal(enabled, eager)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens"])
def test_gradient_checkpointing(boundaries, reentrant, calls):
    (enabled, eager), batch = (model.train() for model in build_model_pair("mistral")), pack_documents(boundaries)
    enabled.gradient_checkpointing_enable({"use_reentrant": reentrant})
    enabled(**batch).logits.square().mean().backward()
    run_each_document(eager, batch).square().mean().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (enabled, eager)))
    assert_all_varlen(calls)


@pytest.mark.parametrize(
    ("boundaries", "use_cache", "without_hook"),
    [
        ("both", False, False),
        ("position_ids", True, False),
        pytest.param("position_ids", True, True, marks=pytest.mark.slow),
    ],
)
def test_one_compiled_graph_handles_any_boundaries(boundaries, use_cache, without_hook):
    enabled, eager = build_without_hook("llama", num_hidden_layers=1)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(enabled if without_hook else enable(enabled), fullgraph=True, backend=record_graph)
    for lengths in LENGTHS, (4, 5, 13):
        assert_documents_are_separate(
            (compiled, eager), pack_documents(boundaries, lengths), lengths, use_cache=use_cache
        )
    assert len(graphs) == 1
    if boundaries == "both":  # only the dense mask needs each token's document
        assert "searchsorted" not in graphs[0].code


@pytest.mark.parametrize("boundaries", [[0, 13, 23], [1, 13, 22], [0, 14, 13, 22]])
def test_invalid_cu_seq_lens_are_rejected(boundaries):
    batch = pack_documents("cu_seq_lens") | {"cu_seq_lens_q": torch.tensor(boundaries)}
    with pytest.raises(ValueError, match="cu_seq_lens_q must increase from 0 to the layer's 22 tokens"):
        enable(build_model("llama"))(**batch)


def test_disable_restores_transformers_behavior(no_grad):
    (enabled, eager), batch = build_model_pair("llama"), pack_documents()
    assert torch.equal(disable(enabled)(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("q_length", [1, 9])
def test_sliding_window_applies_without_a_mask(q_length):
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    distance = torch.arange(9)[:, None] - torch.arange(9)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 3))
    options = {"is_causal": True, "sliding_window": 3}
    actual, _ = attention.attention_forward(torch.nn.Module(), q[:, :, -q_length:], k, v, None, **options)
    assert_close(actual.transpose(1, 2), expected[:, :, -q_length:])

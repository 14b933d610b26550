"""Continuous batching gives the same results on an enabled model as on Transformers' own attention."""

import copy
import gc
import pickle
import threading

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import VOCAB_SIZE, build_model
from integrations.transformers.test_disable import snapshot_state

from cann_bench.integrations.transformers import disable, enable, paged

PAGE_SIZE = 4
NEW_TOKENS = 7


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    """A manager collects garbage when it stops, which takes longer than these models do."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@pytest.fixture
def block_tables(monkeypatch):
    """Return a list that receives each request's page indices for each call of `paged_attention`."""
    recorded, paged_attention = [], paged.paged_attention

    def record_call(q, keys, values, lengths, block_table, **options):
        counts = (lengths / keys.shape[1]).ceil().long()
        recorded.append([row[:count].tolist() for row, count in zip(block_table, counts, strict=True)])
        return paged_attention(q, keys, values, lengths, block_table, **options)

    monkeypatch.setattr(paged, "paged_attention", record_call)
    return recorded


def build_batching_pair(name, **overrides):
    """Return an enabled model and its reference, which is eager if `sdpa` lacks its sinks or soft cap."""
    reference = build_model(name, "eager" if name in ("gpt_oss", "gemma2") else "sdpa", **overrides)
    return enable(copy.deepcopy(reference)), reference


def make_prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCAB_SIZE, (length,), generator=generator).tolist() for length in lengths]


UNEVEN_PROMPTS = make_prompts(23, 1, 8, 14, 3)


def make_configs(generation=(), **batching):
    batching = {"page_size": PAGE_SIZE, "num_blocks": 64, "max_batch_tokens": 64, "return_logprobs": True} | batching
    generation = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1} | dict(generation)
    return {
        "generation_config": hf.GenerationConfig(**generation),
        "continuous_batching_config": hf.ContinuousBatchingConfig(**batching),
    }


def generate_batch(model, inputs=UNEVEN_PROMPTS, generation=(), persistent=False, **batching):
    return list(
        model.generate_batch(inputs, **make_configs(generation, **batching), persistent_manager=persistent).values()
    )


def assert_same_results(enabled, reference):
    assert len(enabled) == len(reference) > 0
    for actual, expected in zip(enabled, reference, strict=True):
        assert actual.error is None and len(actual.generated_tokens) == NEW_TOKENS
        assert actual.generated_tokens == expected.generated_tokens
        torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=1e-4, atol=1e-4)


def assert_logprobs_match(results, model, tolerance=1e-4):
    """Assert that each token in `results` has the log probability that one forward pass of `model` gives it."""
    assert results
    for result in results:
        assert result.error is None and len(result.generated_tokens) == NEW_TOKENS
        ids = torch.tensor([result.prompt_ids + result.generated_tokens])
        with torch.no_grad():
            logprobs = model(ids).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(-1)
        expected = logprobs[range(NEW_TOKENS), result.generated_tokens].tolist()
        torch.testing.assert_close(result.logprobs, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("max_batch_tokens", [64, 7])
@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "gpt_oss", "deepseek_v2", "deepseek_v3"])
def test_greedy_tokens_match_the_reference(name, max_batch_tokens, block_tables):
    enabled, reference = build_batching_pair(name)
    assert_same_results(
        generate_batch(enabled, max_batch_tokens=max_batch_tokens),
        generate_batch(reference, max_batch_tokens=max_batch_tokens),
    )
    assert block_tables


@pytest.mark.parametrize("max_batch_tokens", [64, 3])
def test_a_soft_cap_and_mixed_layers(max_batch_tokens):
    """Transformers' batched eager attention omits the soft cap."""
    eager = build_model("gemma2")
    assert_logprobs_match(generate_batch(enable(copy.deepcopy(eager)), max_batch_tokens=max_batch_tokens), eager)


@pytest.mark.parametrize("window", [1, 2, 8, 100])
def test_sliding_window_sizes(window):
    enabled, reference = build_batching_pair("mistral", sliding_window=window)
    assert_logprobs_match(generate_batch(enabled, max_batch_tokens=11), reference)


@pytest.mark.parametrize("name", ["llama", "mistral", "deepseek_v3"])
def test_float16(name):
    enabled, reference = build_batching_pair(name)
    assert_logprobs_match(generate_batch(enabled.half(), max_batch_tokens=7), reference.half().float(), tolerance=2e-2)


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
def test_no_mask_is_built_and_no_page_is_gathered(name, monkeypatch):
    gathers, index_select = [], torch.index_select
    monkeypatch.setattr(torch, "index_select", lambda *arguments: gathers.append(1) or index_select(*arguments))
    for model, expected in zip(build_batching_pair(name), (False, True), strict=True):
        with model.continuous_batching_context_manager(**make_configs(max_batch_tokens=7)) as manager:
            manager.add_request(UNEVEN_PROMPTS[0])
            assert manager.get_result(timeout=60).error is None
            assert (manager.batch_processor.inputs_and_outputs.attention_mask is not None) == expected
        assert bool(gathers) == expected


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_requests_share_prefix_pages(name, block_tables):
    enabled, reference = build_batching_pair(name)
    inputs = [UNEVEN_PROMPTS[0] + suffix for suffix in UNEVEN_PROMPTS[1:]]
    assert_same_results(
        generate_batch(enabled, inputs, max_batch_tokens=16),
        generate_batch(reference, inputs, allow_block_sharing=False),
    )
    assert any(len(rows) == len(inputs) and len({row[0] for row in rows}) == 1 for rows in block_tables)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_several_samples(name):
    enabled, reference = build_batching_pair(name)
    results = generate_batch(enabled, generation={"do_sample": True, "top_k": 0, "num_return_sequences": 3}, seed=0)
    assert len({tuple(result.generated_tokens) for result in results}) == 3 * len(UNEVEN_PROMPTS)
    assert_logprobs_match(results, reference)


def test_a_cache_too_small_for_all_requests():
    enabled, reference = build_batching_pair("llama")
    assert_same_results(generate_batch(enabled, num_blocks=9), generate_batch(reference))


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v3"])
def test_steps_padded_for_a_compiler(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    enabled, reference = build_batching_pair(name)
    padded = {"default_compile_level": 1, "q_padding_interval_size": 16, "kv_padding_interval_size": 32}
    assert_same_results(generate_batch(enabled, max_batch_tokens=32, **padded), generate_batch(reference))


def test_an_explicit_manager_streams_tokens():
    enabled, reference = build_batching_pair("llama")
    manager = enabled.init_continuous_batching(**make_configs())
    manager.start()
    try:
        streamed = list(manager.request_id_iter(manager.add_request(UNEVEN_PROMPTS[0], streaming=True)))
    finally:
        manager.stop()
    assert len(streamed) == NEW_TOKENS
    assert_same_results(streamed[-1:], generate_batch(reference, UNEVEN_PROMPTS[:1]))


def test_a_latent_that_cannot_be_absorbed():
    enabled, reference = build_batching_pair("deepseek_v3")
    for model in enabled, reference:
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, __, output: output * 2)
    with pytest.warns(UserWarning, match="must expand the whole cache"):
        assert_same_results(generate_batch(enabled, max_batch_tokens=7), generate_batch(reference))


@pytest.mark.parametrize("persistent", [False, True])
def test_batching_leaves_the_model_unchanged(persistent):
    enabled, reference = build_batching_pair("deepseek_v3")
    before, reference_state, expected = snapshot_state(enabled), snapshot_state(reference), generate_batch(reference)
    for _ in range(2):
        assert_same_results(generate_batch(enabled, persistent=persistent), expected)
    assert persistent or snapshot_state(enabled) == before
    assert snapshot_state(disable(enabled)) == reference_state and b"cann_bench" not in pickle.dumps(enabled)
    assert_same_results(generate_batch(enabled), expected)


@pytest.mark.parametrize("first, second", [("sdpa", "cann_bench"), ("cann_bench", "sdpa")])
def test_a_persistent_manager_of_another_implementation_is_rejected(first, second):
    model = build_model("llama", first)
    expected = generate_batch(model, persistent=True)
    model.set_attn_implementation(second)
    with pytest.raises(ValueError, match="destroy_cached_continuous_batching_manager"):
        generate_batch(model)
    model.destroy_cached_continuous_batching_manager()
    assert_same_results(generate_batch(model), expected)


def test_a_persistent_manager_rejects_a_model_that_has_changed():
    enabled, reference = build_batching_pair("llama")
    generate_batch(enabled, persistent=True)
    with pytest.raises(ValueError, match="cannot quantize generate_batch"):
        generate_batch(enable(enabled, kv_cache="int8"))
    assert_logprobs_match(generate_batch(enable(enabled)), reference)


def test_a_running_manager_reports_a_switched_model():
    model = enable(build_model("llama"))
    with model.continuous_batching_context_manager(**make_configs()) as manager:
        manager.add_request(UNEVEN_PROMPTS[1])
        assert manager.get_result(timeout=60).error is None
        disable(model)
        manager.add_request(UNEVEN_PROMPTS[1])
        assert "now uses 'eager': stop a manager before" in manager.get_result(timeout=60).error


@pytest.mark.parametrize(
    "name, reason",
    [
        ("doge", "DogeForCausalLM: it reads its cache outside attention"),
        ("gemma4", r"its layers \[0, 1, 2, 3\] do not attend exactly once to pages of their own"),
        ("llama4", "Invalid layer type: chunked_attention"),
    ],
)
def test_a_rejection_comes_before_any_thread_and_changes_nothing(name, reason):
    model, threads = enable(build_model(name)).train(), threading.active_count()
    before = snapshot_state(model)
    with pytest.raises(ValueError, match=reason):
        generate_batch(model)
    assert threading.active_count() == threads and snapshot_state(model) == before
    assert all(module.training for module in model.modules())


def test_deepseek_loaded_by_name_requires_enable():
    with pytest.raises(ValueError, match=r"DeepSeek needs enable\(model\)"):
        generate_batch(build_model("deepseek_v3", "cann_bench"))


def test_a_layers_own_mask_is_rejected():
    model = enable(build_model("llama"))
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": torch.zeros(1, 1, 1, 1)}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="LlamaAttention: it has a mask or a position bias of its own"):
        generate_batch(model)


def test_an_error_in_a_step_fails_the_requests(monkeypatch):
    def raise_error(*arguments, **options):
        raise ValueError("out of memory")

    monkeypatch.setattr(paged, "paged_attention", raise_error)
    assert {result.error for result in generate_batch(enable(build_model("llama")))} == {"out of memory"}

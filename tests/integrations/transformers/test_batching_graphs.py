"""Continuous batching gets what Transformers gives flash-attn: block tables, and steps that a graph can replay."""

import copy
import gc

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import build_model
from integrations.transformers.test_batching import (
    UNEVEN_PROMPTS,
    assert_logprobs_match,
    assert_same_results,
    build_batching_pair,
    generate_batch,
    make_prompts,
)
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.generation.continuous_batching import PagedAttentionCache, continuous_api, initialization
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.utils import WorkloadHints

from cann_bench.integrations.transformers import enable


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    """A manager collects garbage when it stops, which takes longer than these models do."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Make the resolution of a config find CUDA graphs and flash-attn's cache kernel."""
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    monkeypatch.setattr(initialization, "lazy_import_flash_attention", lambda name: [[print] * 3])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def resolve_config(config, implementation, device, hints=None, **options):
    config = copy.deepcopy(config)
    config._attn_implementation_internal = implementation
    resolved = continuous_api.resolve_continuous_batching_config(
        config=config,
        cb_config=hf.ContinuousBatchingConfig(**options),
        workload_hints=hints,
        device=torch.device(device),
    )
    assert config._attn_implementation == implementation
    return resolved


@pytest.mark.usefixtures("mock_gpu")
@pytest.mark.parametrize("config_class", [hf.LlamaConfig, hf.Gemma2Config, hf.DeepseekV3Config])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cuda_graph": False},
        {"max_blocks_per_request": 0},
        {"max_blocks_per_request": 3},
        {"default_compile_level": 1},
    ],
    ids=str,
)
def test_gpu_config_matches_flash_attn(options, config_class):
    for hints in None, WorkloadHints(max_prompt_length=900, max_generated_length=50, num_requests=5):
        enabled, flash = (
            resolve_config(config_class(), name, "cuda", hints, **options)
            for name in ("cann_bench", "flash_attention_2")
        )
        assert enabled == flash


@pytest.mark.usefixtures("mock_gpu")
@pytest.mark.parametrize(
    ("implementation", "device", "has_graphs", "has_block_table"),
    [("cann_bench", "cuda", True, True), ("cann_bench", "cpu", False, True), ("sdpa", "cuda", False, False)],
)
def test_default_graphs_and_block_tables(implementation, device, has_graphs, has_block_table):
    resolved = resolve_config(hf.LlamaConfig(), implementation, device)
    assert resolved.use_cuda_graph == (has_graphs, has_graphs) and resolved.use_async_batching == has_graphs
    assert (resolved.max_blocks_per_request > 0) == has_block_table


@pytest.mark.parametrize("max_blocks_per_request", [None, 7])
def test_decoding_lists_no_slots(max_blocks_per_request, monkeypatch):
    """Seven pages hold 28 tokens, so the longest request outgrows that block table for its last step."""
    enabled, reference = build_batching_pair("llama")
    expected, past_lengths = generate_batch(reference), []
    list_slots = PagedAttentionCache.extend_read_and_write_indices

    def record_listing(cache, request_id, past_length, *arguments):
        past_lengths.append(past_length)
        list_slots(cache, request_id, past_length, *arguments)

    monkeypatch.setattr(PagedAttentionCache, "extend_read_and_write_indices", record_listing)
    assert_same_results(generate_batch(enabled, max_blocks_per_request=max_blocks_per_request), expected)
    assert max(past_lengths) == (0 if max_blocks_per_request is None else 28)


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
def test_a_traced_step_replays_on_new_inputs(name, monkeypatch):
    """As a CUDA graph does, a trace runs every step with its key, and reads new inputs only from the static buffers.

    `make_fx` raises an error if Python reads a traced tensor's value.
    """
    graphs, replayed_keys = {}, []

    def replay_step(runner, model, batch, *buffers):
        key = runner.inputs_and_outputs._get_graph_key()
        if key in graphs:
            replayed_keys.append(key)
            graphs[key]()
        else:
            graphs[key] = make_fx(lambda: run_step(runner, model, batch, *buffers))()

    run_step = ModelRunner._forward_process_and_sample
    monkeypatch.setattr(ModelRunner, "_forward_process_and_sample", replay_step)
    monkeypatch.setattr(ModelRunner, "warmup", lambda runner, model: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # a compile level makes the steps padded
    eager = build_model(name, num_hidden_layers=2 if name == "gemma2" else 1)
    padding = {"default_compile_level": 1, "q_padding_interval_size": 16, "kv_padding_interval_size": 256}
    assert_logprobs_match(
        generate_batch(enable(copy.deepcopy(eager)), make_prompts(50, 3, 6), max_batch_tokens=16, **padding), eager
    )
    assert {key[1] > 1 for key in replayed_keys} == {False, True}  # decoding and prefill steps


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
def test_cuda_graphs_on_a_gpu(name, request, monkeypatch):
    if request.config.getoption("device") != "cuda":
        pytest.skip("needs --device cuda")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    eager = build_model(name)
    assert_logprobs_match(
        generate_batch(enable(copy.deepcopy(eager).cuda()), UNEVEN_PROMPTS, max_batch_tokens=16), eager, tolerance=1e-3
    )
    assert replays

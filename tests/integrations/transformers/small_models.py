"""Builds small random Transformers models and their inputs."""

import copy

import pytest
import torch
import transformers as hf

from cann_bench.integrations.transformers import enable

VOCAB_SIZE = 96
WINDOW = 5
# Weights large enough for attention to be far from uniform, so that a wrong scale or mask is detected.
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
_TEXT = _ENCODER | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_DEEPSEEK = _TEXT | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 2,
    "max_position_embeddings": 256,
    # YaRN changes the softmax scale.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 8,
}

DECODERS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": WINDOW}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    ),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | _EXPERTS | {"sliding_window": WINDOW}),
    "deepseek_v2": ("DeepseekV2ForCausalLM", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DEEPSEEK | {"q_lora_rank": 24}),
    # Chunked attention needs a dense mask.
    "llama4": (
        "Llama4ForCausalLM",
        _DECODER | _EXPERTS | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 48},
    ),
    # Its last layers reuse earlier keys, and it slices its masks for them.
    "gemma4": ("Gemma4ForCausalLM", _DECODER | _GEMMA4),
    # Its layers compute with the mask's elements.
    "doge": ("DogeForCausalLM", _TEXT | {"num_key_value_heads": 2}),
}
ENCODERS = {
    "bert": ("BertForMaskedLM", _TEXT),
    "modernbert": ("ModernBertForMaskedLM", _TEXT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}),
}
_T5 = {"vocab_size": VOCAB_SIZE, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_DORY = {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "recurrent_kv_cache_mode": "last_loop"}
_MODELS = {
    **DECODERS,
    **ENCODERS,
    # With few indexer heads, the ReLU makes ties that top-k breaks differently at each length.
    "deepseek_v32": (
        "DeepseekV32ForCausalLM",
        _DEEPSEEK | {"q_lora_rank": 24, "index_topk": 4, "index_head_dim": 16, "index_n_heads": 16},
    ),
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0, "eos_token_id": None}),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 24, "patch_size": 4}),
    "dory": ("DoryForCausalLM", _DECODER | _DORY | {"layer_types": ["full_attention"] * 3}),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "n_layer": 1, "n_head": 4}),
}


def mark_slow_except(quick_names, names):
    """Return `names` as test parameters, marked slow unless they are in `quick_names`."""
    return [pytest.param(name, marks=() if name in quick_names else pytest.mark.slow) for name in names]


def build_model(name, attn_implementation="eager", **overrides):
    class_name, config_options = _MODELS[name]
    model_class = getattr(hf, class_name)
    torch.manual_seed(0)
    config = model_class.config_class(
        **copy.deepcopy(config_options | overrides), attn_implementation=attn_implementation
    )
    return model_class(config).eval()


def build_model_pair(name, **overrides):
    """Return an enabled model and a copy with eager attention."""
    eager = build_model(name, **overrides)
    return enable(copy.deepcopy(eager)), eager


def make_inputs(padding=None, length=12):
    """Return three sequences and their attention mask. `padding` is "left", "right" or None."""
    ids = torch.randint(3, VOCAB_SIZE, (3, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < torch.tensor([length, length - 3, 2] if padding else [length] * 3)[:, None]
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

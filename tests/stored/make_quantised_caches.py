"""Stores models with quantized caches, as the installed cann_bench pickles them. Run it once for each format version.

PYTHONPATH=src:tests python tests/stored/make_quantized_caches.py
"""

import copy
from pathlib import Path

import torch
from integrations.transformers.small_models import build_model, make_inputs

from cann_bench.integrations.transformers import enable, quantised_layer

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
OVERRIDES = {"gemma2": {"head_dim": 8}, "deepseek_v3": {"num_hidden_layers": 1, "kv_lora_rank": 8}}


@torch.no_grad()
def make_case(name, kv_cache):
    """Return a model whose cache is longer than the unquantized tail. Gemma 2 has a sliding layer and a full one."""
    model = enable(build_model(name, **SIZES | OVERRIDES[name]), kv_cache=kv_cache)
    ids, mask = (tensor[1:2] for tensor in make_inputs("left", length=160).values())
    cache = model(ids[:, :-3], attention_mask=mask[:, :-3]).cache
    model(ids[:, -3:-2], attention_mask=mask[:, :-2], cache=cache)
    inputs = {"input_ids": ids[:, -2:].clone(), "attention_mask": mask.clone()}
    return {
        "model": model,
        "cache": cache,
        "inputs": inputs,
        "logits": model(**inputs, cache=copy.deepcopy(cache)).logits,
    }


if __name__ == "__main__":
    cases = [make_case("gemma2", "int8"), make_case("gemma2", "int4"), make_case("deepseek_v3", "int4")]
    with Path(__file__).with_name(f"quantised_caches-{quantised_layer._FORMAT_VERSION}.pt").open("xb") as file:
        torch.save(cases, file)

"""Stores enabled models with their caches, as the installed cann_bench pickles them. Run it once for a release.

PYTHONPATH=src:tests python tests/stored/make_models.py
"""

from importlib.metadata import version
from pathlib import Path

import torch
from integrations.transformers.small_models import build_model, make_inputs

from cann_bench.integrations.transformers import enable, growing_cache

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
OPTIONS = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def store_model(name):
    model = enable(build_model(name, **SIZES))
    partial_result = model.generate(make_inputs()["input_ids"][:1], **OPTIONS)
    for layer in partial_result.cache.layers:
        for tensor in layer.keys, layer.values:  # version 0.1.0 leaves its reserved capacity uninitialized
            values = tensor.clone()
            tensor.untyped_storage().fill_(0)
            tensor.copy_(values)
    full_result = model.generate(make_inputs()["input_ids"][:1], **OPTIONS | {"max_new_tokens": 8})
    stored = {"model": model, "cache": partial_result.cache, "prompt": partial_result.sequences}
    expected = {"tokens": full_result.sequences, "logits": torch.stack(full_result.logits[4:])}
    with Path(__file__).with_name(f"{name}-{version('cann_bench')}.pt").open("xb") as file:
        torch.save(stored | expected, file)


if __name__ == "__main__":
    growing_cache._MIN_ELEMENTS = 1
    store_model("llama")
    store_model("deepseek_v3")

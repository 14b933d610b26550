"""Measure how a quantized KV cache changes a model's float32 predictions, and how much memory it takes.

    python benchmarks/cache_quality.py
    python benchmarks/cache_quality.py --model openai-community/gpt2 --tokens 1024

The prose is Python's own help topics, and the code is its `argparse`, so results vary slightly with Python's version.
Each text is fed in small chunks, because a call may read its own tokens unquantized. The KL divergence is the mean over
the 512 tokens before each length. Bytes include reserved capacity, and are relative to a 16-bit cache without any.
"""

import argparse
import inspect
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch
import transformers as hf
from rich.console import Console
from rich.table import Table
from torch import Tensor

from cann_bench.integrations.transformers import enable

TEXTS = {
    "prose": "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types")),
    "code": inspect.getsource(argparse),
}
SCORED_TOKENS = 512
SCORED_CHUNK_SIZE, PREFILL_CHUNK_SIZE = 16, 128


def iter_predictions(
    model: hf.PreTrainedModel, ids: Tensor, lengths: Sequence[int]
) -> Iterator[tuple[Tensor, hf.Cache]]:
    """Yield the log-probabilities of the `SCORED_TOKENS` tokens before each of `lengths`, and the cache."""
    cache = hf.DynamicCache(config=model.config)
    for length in lengths:
        while (cached := cache.get_seq_length()) < length - SCORED_TOKENS:
            end = min(cached + PREFILL_CHUNK_SIZE, length - SCORED_TOKENS)
            model(ids[:, cached:end], cache=cache, logits_to_keep=1)
        logits = [model(chunk, cache=cache).logits[0] for chunk in ids[:, cached:length].split(SCORED_CHUNK_SIZE, 1)]
        yield torch.cat(logits).log_softmax(-1), cache


def count_16_bit_bytes(cache: hf.Cache) -> int:
    return sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096], help="the lengths to report")
    arguments = parser.parse_args()
    lengths = sorted(set(arguments.tokens))
    model = hf.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)

    table = Table("text", "kv_cache", "tokens", "KL divergence", "same top token", "bytes", title=arguments.model)
    for name, text in TEXTS.items():
        ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=lengths[-1]).input_ids
        if ids.shape[1] < lengths[-1]:
            parser.error(f"the {name} has only {ids.shape[1]} tokens")
        results = iter_predictions(enable(model), ids, lengths)
        references = [(expected, count_16_bit_bytes(cache)) for expected, cache in results]
        for kv_cache in "int8", "int4":
            results = iter_predictions(enable(model, kv_cache=kv_cache), ids, lengths)
            for length, (expected, reference_bytes), (actual, cache) in zip(lengths, references, results, strict=True):
                divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
                top1_agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
                size_ratio = sum(layer.nbytes for layer in cache.layers) / reference_bytes
                cells = f"{divergence:.5f}", f"{top1_agreement:.1%}", f"{size_ratio:.3f}"
                table.add_row(name, kv_cache, str(length), *cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    main()

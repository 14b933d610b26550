"""Time Transformers' `generate_batch` on SmolLM2-135M in float32, with cann_bench and with `sdpa`.

    python benchmarks/continuous_batching.py                # 16 requests of 32 to 2,000 tokens
    python benchmarks/continuous_batching.py --longest 100  # a quick check

Prompt lengths are spaced geometrically, so most are short. Both models share their weights and settings, and must
generate the same greedy tokens. A call is so slow that each is timed once, after a small warm-up call.
Its time includes allocating the cache, which is just large enough for all the requests.
"""

import argparse
import math
import time

import torch
import transformers as hf
from model_timing import format_title
from rich.console import Console
from rich.table import Table
from transformers_models import SMOL_LM, load_model_pair

NUM_REQUESTS, MIN_PROMPT_LEN = 16, 32


def make_prompts(max_len: int) -> list[list[int]]:
    lengths = torch.linspace(math.log(MIN_PROMPT_LEN), math.log(max_len), NUM_REQUESTS).exp().round().int().tolist()
    return [torch.randint(100, 40_000, (length,)).tolist() for length in lengths]


def generate_tokens(
    model: hf.PreTrainedModel, prompts: list[list[int]], new_tokens: int, batch_tokens: int | None
) -> tuple[list[list[int]], float]:
    """Return the tokens generated for each of `prompts`, and the total seconds."""
    batching = hf.ContinuousBatchingConfig(max_batch_tokens=batch_tokens, safety_margin=0.0)
    batching.num_blocks = sum(math.ceil((len(prompt) + new_tokens) / batching.page_size) for prompt in prompts)
    greedy = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = model.generate_batch(prompts, greedy, batching)
    elapsed = time.perf_counter() - start
    tokens = [result.generated_tokens for result in results.values()]
    if [len(row) for row in tokens] != [new_tokens] * len(prompts):
        raise RuntimeError(f"a request failed: it generated fewer than {new_tokens} tokens")
    return tokens, elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--longest", type=int, default=2000, help="tokens in the longest prompt")
    parser.add_argument("--new-tokens", type=int, default=32, help="tokens to generate for each request")
    parser.add_argument("--batch-tokens", type=int, help="maximum tokens per step (default: Transformers')")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    prompts, models = make_prompts(arguments.longest), load_model_pair(SMOL_LM, torch.float32)
    for model in models:
        generate_tokens(model, prompts[:2], 2, MIN_PROMPT_LEN)
    (expected, sdpa_seconds), (actual, our_seconds) = (
        generate_tokens(model, prompts, arguments.new_tokens, arguments.batch_tokens) for model in models
    )
    if actual != expected:
        raise RuntimeError("cann_bench and sdpa generated different tokens")

    token_count = NUM_REQUESTS * arguments.new_tokens
    columns = "prompt tokens", "new tokens", "sdpa new tokens/s", "cann_bench new tokens/s", "speed-up"
    table = Table(*columns, title=format_title(["transformers"]), caption="The tokens agree")
    values = token_count / sdpa_seconds, token_count / our_seconds, sdpa_seconds / our_seconds
    table.add_row(str(sum(map(len, prompts))), str(token_count), *(f"{value:.2f}" for value in values))
    Console(width=120).print(table)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    main()

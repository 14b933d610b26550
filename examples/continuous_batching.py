"""Run continuous batching over a paged latent cache, with one attention layer of DeepSeek-V3's sizes.

Requests join and leave a running batch. Each step writes every request's new tokens with one `append_kv`, and
attends with one `paged_attention`, in which prompts and single decoded tokens are packed together.
Random tensors replace the model's projections.

    python examples/continuous_batching.py
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.nn.utils.rnn import pad_sequence

import cann_bench

NUM_HEADS, LATENT_DIM, ROPE_DIM = 16, 512, 64  # one of 8 tensor-parallel shards of the model's 128 heads
NUM_PAGES, PAGE_SIZE, MAX_BATCH_SIZE, PREFILL_CHUNK = 32, 16, 3, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The default, 1/sqrt(576), would be wrong: the model was trained with heads of 128 + 64 columns, and with YaRN.
SOFTMAX_SCALE = (0.1 * math.log(40) + 1) ** 2 / math.sqrt(192)


@dataclass
class Request:
    name: str
    prompt_len: int
    output_len: int
    cached_len: int = 0
    pages: list[int] = field(default_factory=list)


def to_int32(values) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def run_step(batch: list[Request], cache: torch.Tensor, free_pages: list[int]) -> None:
    q_lens = [min(max(request.prompt_len - request.cached_len, 1), PREFILL_CHUNK) for request in batch]
    write_offsets = to_int32(request.cached_len for request in batch)
    for request, q_len in zip(batch, q_lens, strict=True):
        request.cached_len += q_len
        while len(request.pages) * PAGE_SIZE < request.cached_len:
            request.pages.append(free_pages.pop())
    cache_seqlens = to_int32(request.cached_len for request in batch)
    block_table = pad_sequence([to_int32(request.pages) for request in batch], batch_first=True, padding_value=-1)
    cu_seqlens = to_int32(accumulate(q_lens, initial=0))

    q = torch.randn(sum(q_lens), NUM_HEADS, LATENT_DIM + ROPE_DIM, dtype=cache.dtype, device=DEVICE)
    new_tokens = torch.randn(sum(q_lens), 1, LATENT_DIM + ROPE_DIM, dtype=cache.dtype, device=DEVICE)
    cann_bench.append_kv(cache, None, new_tokens, None, write_offsets, block_table, cu_seqlens=cu_seqlens)
    out = cann_bench.paged_attention(
        q,
        cache,
        cache[..., :LATENT_DIM],
        cache_seqlens,
        block_table,
        cu_seqlens_q=cu_seqlens,
        causal=True,
        softmax_scale=SOFTMAX_SCALE,
    )

    # Not part of serving: check the last request's newest token against the reference formula.
    keys = cache[batch[-1].pages].flatten(0, 2)[: batch[-1].cached_len].float()
    expected = (q[-1].float() @ keys.T * SOFTMAX_SCALE).softmax(-1) @ keys[:, :LATENT_DIM]
    torch.testing.assert_close(out[-1].float(), expected, rtol=0.01, atol=0.01)


def main() -> None:
    torch.manual_seed(0)
    # Pages are never cleared, because unused slots do not affect the output.
    cache = torch.empty(NUM_PAGES, PAGE_SIZE, 1, LATENT_DIM + ROPE_DIM, dtype=torch.bfloat16, device=DEVICE)
    free_pages = list(range(NUM_PAGES))
    waiting = deque(map(Request, "abcde", (100, 7, 150, 33, 64), (6, 3, 9, 12, 2)))
    batch: list[Request] = []
    while waiting or batch:
        while waiting and len(batch) < MAX_BATCH_SIZE:
            batch.append(waiting.popleft())
        run_step(batch, cache, free_pages)
        for request in [request for request in batch if request.cached_len == request.prompt_len + request.output_len]:
            print(f"request {request.name} finished: {request.cached_len} tokens in pages {request.pages}")
            free_pages += request.pages
            batch.remove(request)


if __name__ == "__main__":
    main()

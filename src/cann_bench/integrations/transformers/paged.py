"""Runs one layer's attention in a step of Transformers' continuous batching, reading its paged cache in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cann_bench.api.cache import append_kv
from cann_bench.api.general import paged_attention, varlen_attention
from cann_bench.api.merge import merge_states
from cann_bench.integrations.transformers import internals, latent


@dataclass(frozen=True)
class PagedStep:
    """Replaces the keys and values that the cache's `update` returns. The new tokens are not yet written.

    It is not a tensor, so a layer that computes with it fails instead of mistaking the new tokens for all tokens.
    """

    allocator: Any  # Transformers' `CacheAllocator` for this layer type
    layer_idx: int
    keys: Tensor  # [tokens,H,D]: the new tokens of all requests, concatenated
    values: Tensor  # [tokens,H,E]
    write_slots: Tensor  # [tokens]
    read_slots: Tensor  # the slots of all requests' keys, concatenated. Empty if no request has cached tokens
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    decode_block_table: Tensor | None  # [requests,pages]. A step that has one lists no slots, and `max_seqlen_k` is 1

    @property
    def has_past(self) -> bool:
        return self.decode_block_table is not None or self.read_slots.numel() > 0

    def write_tokens(self, gather: bool = False) -> tuple[Tensor, Tensor]:
        """Write the new keys and values, and return them. With `gather`, the result includes the cached ones."""
        read_slots = self.read_slots if gather else self.read_slots[:0]
        return self.allocator.update(self.keys, self.values, self.layer_idx, read_slots, self.write_slots)

    def view_pages(self, page_size: int) -> tuple[Tensor, Tensor]:
        """Return the layer's slots as `[pages,page_size,H,D]` views, in which other layers' pages are interleaved."""
        keys, values = internals.get_slot_views(self.allocator, self.layer_idx)
        return keys[: len(values)].unflatten(0, (-1, page_size)), values.unflatten(0, (-1, page_size))

    def build_block_table(self, page_size: int, max_seqlen: int) -> Tensor:
        """Return the block table of `read_slots`. Entries beyond a request's length are arbitrary and never read."""
        indices = self.cu_seqlens_k[:-1, None] + torch.arange(0, max_seqlen, page_size, device=self.read_slots.device)
        return self.read_slots[indices.clamp_(max=len(self.read_slots) - 1)] // page_size


def make_batching_error(module: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"cann_bench does not support continuous batching for {type(module).__name__}: {reason}. "
        "Use generate, or try Transformers' own attention after disable(model)"
    )


@torch.compiler.disable  # as is Transformers' own `update`: every layer's pages are views of one byte tensor
def attend_to_pages(layer: Any, query: Tensor, step: PagedStep, is_latent: bool, options: dict[str, Any]) -> Tensor:
    """Write the new tokens of `step`, and return the `[1,tokens,N,E]` output for a `[1,N,tokens,D]` `query`."""
    window = getattr(step.allocator, "sliding_window", None)
    options |= {"causal": True, "window_size": (-1, -1) if window is None else (window - 1, 0)}
    if is_latent:
        return _attend_to_latent(layer, query, step, options)
    q = to_varlen_layout(query)
    if not step.has_past:
        return varlen_attention(q, *step.write_tokens(), step.cu_seqlens_q, step.cu_seqlens_k, **options)[None]
    if window is not None:
        return _attend_to_ring_buffer(q, step, window, options)[None]
    return _write_and_attend(q, *step.view_pages(step.allocator.tokens_per_page), step, options)[None]


def _write_and_attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, step: PagedStep, options: dict[str, Any]) -> Tensor:
    seqlens, block_table = step.cu_seqlens_k.diff(), step.decode_block_table
    if block_table is None:
        step.write_tokens()
        block_table = step.build_block_table(k_cache.shape[1], step.max_seqlen_k)
    else:  # the requests that pad a step have no tokens and no pages, so they write nothing
        past_seqlens = seqlens - step.cu_seqlens_q.diff()
        append_kv(k_cache, v_cache, step.keys, step.values, past_seqlens, block_table, cu_seqlens=step.cu_seqlens_q)
    if step.max_seqlen_q != 1 or len(step.keys) != len(seqlens):
        return paged_attention(q, k_cache, v_cache, seqlens, block_table, cu_seqlens_q=step.cu_seqlens_q, **options)
    # With one query per request, a dense batch saves the kernels a search of `cu_seqlens_q`.
    if "q_rope" in options:
        options["q_rope"] = options["q_rope"][:, None]
    return paged_attention(q[:, None], k_cache, v_cache, seqlens, block_table, **options)[:, 0]


def _attend_to_ring_buffer(q: Tensor, step: PagedStep, window: int, options: dict[str, Any]) -> Tensor:
    """Attend to a sliding-window layer's ring buffer and to the new tokens separately, and merge the results.

    The write comes last, since it overwrites keys that the first queries need. The oldest key may be anywhere in a
    page, so the page size is 1.
    """
    cu_seqlens, past_seqlens = step.cu_seqlens_q, step.cu_seqlens_k.diff() - step.cu_seqlens_q.diff()
    block_table = step.build_block_table(1, min(step.max_seqlen_k, window))
    options |= {"out_dtype": torch.float32, "return_lse": True}
    new_state = varlen_attention(q, step.keys, step.values, cu_seqlens, cu_seqlens, **options)
    options |= {"sinks": None, "cu_seqlens_q": cu_seqlens, "q_offset": past_seqlens}  # the sinks count only once
    past_state = paged_attention(q, *step.view_pages(1), past_seqlens, block_table, **options)
    step.write_tokens()
    return merge_states(*zip(past_state, new_state, strict=True))[0].to(q.dtype)


def _attend_to_latent(layer: Any, query: Tensor, step: PagedStep, options: dict[str, Any]) -> Tensor:
    """Read the pages in the absorbed form if `step` has cached tokens and `layer` allows it, or else gather them."""
    value_weight: Tensor | None
    if step.has_past and latent.can_absorb(layer.kv_b_proj, warn=True):
        latent_pages, rope_pages = step.view_pages(step.allocator.tokens_per_page)
        q, q_rope, value_weight = latent.absorb_key_weight(layer, query)
        options |= {"q_rope": to_varlen_layout(q_rope), "k_rope": rope_pages}
        out = _write_and_attend(to_varlen_layout(q), latent_pages, latent_pages, step, options)
    else:
        tensors, value_weight = latent.build_operands(layer, query, *map(_to_dense_layout, step.write_tokens(True)))
        options |= {name: to_varlen_layout(tensor) for name, tensor in tensors.items()}
        out = varlen_attention(cu_seqlens_q=step.cu_seqlens_q, cu_seqlens_k=step.cu_seqlens_k, **options)
    if value_weight is None:
        return out[None]
    return latent.project_values(_to_dense_layout(out), value_weight).transpose(1, 2).contiguous()


def to_varlen_layout(states: Tensor) -> Tensor:
    return states.squeeze(0).transpose(0, 1)  # [1,N,tokens,X] to [tokens,N,X]


def _to_dense_layout(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]  # [tokens,N,X] to [1,N,tokens,X]

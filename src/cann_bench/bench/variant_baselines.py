"""This module defines the variants' baselines: compiled FlexAttention, and SDPA with a dense mask or bias."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import make_layout

_CHUNK_ROWS = 1024  # on all rows of a long sequence, each intermediate of a `score_mod` would take gigabytes


def get_block_mask(inputs: Inputs) -> Any:
    """Return the variant's `BlockMask`, built in chunks of rows and cached, or None if it has no `mask_mod`."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    case, mask_mod = inputs.case, inputs.variant.mask_mod

    def create_chunk(q_start: int) -> BlockMask:
        shape = None, None, min(_CHUNK_ROWS, case.q_len - q_start), case.kv_len
        return create_block_mask(lambda b, h, q, kv: mask_mod(b, h, q + q_start, kv), *shape, inputs.device)

    if mask_mod and BlockMask not in inputs.layout_cache:
        chunks = [create_chunk(q_start) for q_start in range(0, case.q_len, _CHUNK_ROWS)]
        names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
        tensors: dict[str, Any] = {name: torch.cat([getattr(chunk, name) for chunk in chunks], 2) for name in names}
        seq_lengths = case.q_len, case.kv_len
        inputs.layout_cache[BlockMask] = BlockMask.from_kv_blocks(**tensors, mask_mod=mask_mod, seq_lengths=seq_lengths)
    return inputs.layout_cache.get(BlockMask)


def bind_compiled_flex(dtype: torch.dtype, inputs: Inputs) -> Iterator[Implementation]:
    from torch.nn.attention.flex_attention import flex_attention

    layout, score_mod, block_mask = make_layout(inputs, dtype), inputs.variant.score_mod, get_block_mask(inputs)
    attend = torch.compile(flex_attention, dynamic=False)
    yield layout.make_implementation(partial(attend, layout.q, layout.k, layout.v, score_mod, block_mask))


def bind_dense_sdpa(dtype: torch.dtype, inputs: Inputs) -> Iterator[Implementation]:
    """Yield SDPA for a variant that only adds a bias. A learned bias is rebuilt in each call, to get its gradient."""
    layout, variant = make_layout(inputs, dtype), inputs.variant
    attend = partial(scaled_dot_product_attention, layout.q, layout.k, layout.v)
    if variant.parameters:
        implementation = layout.make_implementation(lambda: attend(_make_toeplitz_bias(inputs, dtype)))
        yield implementation._replace(operands=implementation.operands + variant.parameters)
    elif variant.builtin_options and list(variant.builtin_options) == ["causal"]:
        yield layout.make_implementation(partial(attend, is_causal=True))
    else:
        yield layout.make_implementation(partial(attend, _make_dense_bias(inputs, dtype)))


def _evaluate_bias(inputs: Inputs, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Return the bias that the variant adds to the scores, as `[q_heads or 1, len(q_idx), len(kv_idx)]`."""
    variant, bias = inputs.variant, torch.zeros(1, len(q_idx), len(kv_idx))
    indices = 0, torch.arange(inputs.case.q_heads)[:, None, None], q_idx[:, None], kv_idx
    bias = variant.score_mod(bias, *indices) if variant.score_mod else bias
    return bias.where(variant.mask_mod(*indices), -torch.inf) if variant.mask_mod else bias


def _make_dense_bias(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    case = inputs.case
    bias = torch.empty(1, case.q_heads if inputs.variant.score_mod else 1, case.q_len, case.kv_len, dtype=dtype)
    for q_idx in torch.arange(case.q_len).split(_CHUNK_ROWS):
        bias[0, :, q_idx] = _evaluate_bias(inputs, q_idx, torch.arange(case.kv_len)).to(dtype)
    return bias


def _make_toeplitz_bias(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """Return a relative-position bias from one value per diagonal, which avoids a gather per (query, key) pair."""
    case = inputs.case
    diagonals = _evaluate_bias(inputs, torch.tensor([case.q_len - 1]), torch.arange(case.q_len + case.kv_len - 1))[:, 0]
    return diagonals.unfold(-1, case.kv_len, 1).flip(-2).to(dtype)[None]

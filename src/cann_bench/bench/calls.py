"""This module binds a case's inputs to each of the package's public functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cann_bench
from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.spec.formats import Format

_partial: Callable[..., Callable[[], Tensor]] = partial  # mypy cannot match arguments unpacked from collections
_transpose_heads = partial(torch.transpose, dim0=1, dim1=2)


def _get_options(inputs: Inputs) -> dict[str, Any]:
    return {"causal": inputs.case.causal, "softmax_scale": inputs.case.softmax_scale}


def bind_operator(inputs: Inputs) -> Implementation:
    """Bind `inputs` to `mha` or `mla`, or to `attention` if neither supports their shapes."""
    case = inputs.case
    if case.op == "mha":
        if case.q_heads_per_kv_head > 1 or case.value_dim != case.head_dim:
            return bind_attention(inputs)
        tensors = tuple(inputs.tensors[name] for name in "qkv")
        run = _partial(cann_bench.mha, *tensors, case.scale, case.causal)
        return Implementation("mha", inputs, run, operands=tensors)
    convert_layout = _transpose_heads if case.layout == "BNSD" else lambda tensor: tensor
    tensors = tuple(convert_layout(inputs.tensors[name]) for name in ("q", "q_rope", "k", "k_rope", "v"))
    run = _partial(cann_bench.mla, *tensors, case.kv_heads, case.scale, case.layout, case.causal)
    return Implementation("mla", inputs, run, convert_layout, tensors)


def bind_attention(inputs: Inputs, /, **options: Any) -> Implementation:
    run = _partial(cann_bench.attention, **(inputs.tensors | _get_options(inputs) | options))
    return Implementation("attention", inputs, run, operands=tuple(inputs.tensors.values()))


def bind_varlen(inputs: Inputs, cu_seqlens: Tensor | None = None) -> Implementation:
    """Bind `inputs` to `varlen_attention`. Without `cu_seqlens`, each batch element is one sequence."""
    case = inputs.case
    tensors = {name: tensor.flatten(0, 1) for name, tensor in inputs.tensors.items()}
    arguments = _get_options(inputs) | tensors
    for suffix, seqlen in ("q", case.q_len), ("k", case.kv_len):
        offsets = torch.arange(case.batch + 1) * seqlen if cu_seqlens is None else cu_seqlens
        arguments[f"cu_seqlens_{suffix}"] = offsets.to(inputs.device, torch.int32)
        arguments[f"max_seqlen_{suffix}"] = int(offsets.diff().max())
    unpack = partial(torch.unflatten, dim=0, sizes=(case.batch, case.q_len))
    run = _partial(cann_bench.varlen_attention, **arguments)
    return Implementation("varlen_attention", inputs, run, unpack, tuple(tensors.values()))


def bind_kv_cache(inputs: Inputs, to_cache: Callable = lambda x: x, /, **options: Any) -> Implementation:
    """Bind `paged_attention` to `to_cache(k)` and `to_cache(v)`, or to one latent cache if `v is k`."""
    case, v = inputs.case, inputs.tensors["v"]
    k_cache = to_cache(inputs.concat_rope("k"))
    v_cache = k_cache[..., : case.head_dim] if v is inputs.tensors["k"] else to_cache(v)
    seqlen = case.kv_len if "block_table" in options else k_cache.shape[1]
    cache_seqlens = torch.full((case.batch,), seqlen, dtype=torch.int32, device=inputs.device)
    arguments = inputs.concat_rope("q"), k_cache, v_cache, cache_seqlens
    run = _partial(cann_bench.paged_attention, *arguments, **(_get_options(inputs) | options))
    return Implementation("paged_attention", inputs, run)


def bind_quantized_cache(inputs: Inputs, format: Format, scales_per_row: int = 1) -> Implementation:
    """Bind `paged_attention` to caches in `format`. The result's `inputs` hold the dequantized keys and values."""
    scale = 2.0 ** math.ceil(math.log2(inputs.case.amplitude / format.max_value))
    dequantized = {name: (inputs.tensors[name] / scale).round_() * scale for name in "kv"}

    def quantize_rows(rows: Tensor) -> Tensor:
        if format.pack_factor == 1:
            return (rows / scale).to(format.dtype)
        codes = (rows / scale - format.min_value).to(format.dtype)
        return codes[..., ::2] | codes[..., 1::2] << format.bits

    scales = {f"{name}_scale": x.new_full((*x.shape[:-1], scales_per_row), scale) for name, x in dequantized.items()}
    return bind_kv_cache(inputs.replace_tensors(**dequantized), quantize_rows, **scales)


def bind_paged_cache(inputs: Inputs, page_size: int = 16) -> Implementation:
    """Bind `paged_attention` to caches whose pages of `page_size` tokens are in random order."""
    case = inputs.case
    num_pages = case.batch * math.ceil(case.kv_len / page_size)
    block_table = make_permutation(num_pages).view(case.batch, -1).to(inputs.device)
    positions = torch.arange(case.kv_len, device=inputs.device)

    def scatter_tokens(tokens: Tensor) -> Tensor:
        cache = tokens.new_zeros(num_pages, page_size, *tokens.shape[2:])
        cache[block_table[:, positions // page_size], positions % page_size] = tokens
        return cache

    return bind_kv_cache(inputs, scatter_tokens, block_table=block_table.int())


def bind_sdpa(inputs: Inputs) -> Implementation:
    """Bind our SDPA as a model calls PyTorch's: on transposed views, with a mask if `is_causal` cannot express it."""
    tensors = tuple(_transpose_heads(inputs.concat_rope(name)) for name in "qkv")
    run = _partial(
        cann_bench.scaled_dot_product_attention,
        *tensors,
        attn_mask=inputs.make_mask() if inputs.needs_mask and not inputs.use_causal_flag else None,
        is_causal=inputs.use_causal_flag,
        scale=inputs.case.softmax_scale,
        enable_gqa=inputs.case.q_heads_per_kv_head > 1,
    )
    return Implementation("scaled_dot_product_attention", inputs, run, _transpose_heads, tensors)


def make_permutation(size: int, seed: int = 0) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


FUNCTIONS: dict[str, Callable[[Inputs], Implementation]] = {
    "operator": bind_operator,
    "attention": bind_attention,
    "varlen": bind_varlen,
    "paged": bind_paged_cache,
    "paged64": partial(bind_paged_cache, page_size=64),
    "sdpa": bind_sdpa,
}

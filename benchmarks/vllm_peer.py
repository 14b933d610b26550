"""This file makes vLLM's CPU attention kernels a baseline for `cann-bench bench --peers`.

VLLM_LIBRARY names the library in vLLM's CPU build that suits this processor: `_C`, `_C_AVX512` or `_C_AVX2`.
"""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.workloads import Case, get_dtype_name

_LIBRARY = Path(os.environ.get("VLLM_LIBRARY", ""))
if not _LIBRARY.is_file():
    raise ValueError("the vLLM baseline needs VLLM_LIBRARY, the path of a _C library in vLLM's CPU build")

_X86_FEATURES = {"_C": "avx512_bf16", "_C_AVX512": "avx512_f", "_C_AVX2": "avx2"}  # required by each library
_HEAD_DIMS = 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512  # the general kernel's instantiations
_MLA_KEY_DIM, _MLA_VALUE_DIM, _MLA_PAGE_SIZE = 576, 512, 16  # the only sizes of the MLA kernel
_MIN_ROWS_TO_UPCAST = 16  # per KV head; fewer are memory-bound, and float32 doubles the bytes read
_NO_WINDOW = -1


class _KernelConfig(NamedTuple):
    """A config selects an instantiation of the general kernel. Each `isa` has its own page layout."""

    isa: str
    head_dim_multiple: int
    page_size: int


class _Requests(NamedTuple):
    """A batch of requests divides the query tokens equally, in order."""

    block_table: Tensor  # [requests, pages]
    seqlens: Tensor  # [requests], the number of keys
    causal: bool = False


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    _load_library()
    case = inputs.case
    upcast = case.q_len * case.q_heads_per_kv_head >= _MIN_ROWS_TO_UPCAST
    for dtype in dict.fromkeys([case.dtype, torch.float32 if upcast else case.dtype]):
        if max(case.key_dim, case.value_dim) <= max(_HEAD_DIMS):
            for config in _iter_kernel_configs(dtype):
                yield from _bind_general_kernel(inputs, dtype, config)
        elif case.op == "mla" and case.kv_heads == 1 and _is_supported_mla(case):
            yield _bind_mla_kernel(inputs, dtype)
        else:
            raise NotImplementedError("it supports head dimensions up to 512, or MLA up to 512 + 64 with one KV head")


def _load_library() -> None:
    """Load `_LIBRARY`, or raise if this processor lacks its instructions, which would crash the process."""
    name, capabilities = _LIBRARY.name.partition(".")[0], torch.cpu.get_capabilities()
    if capabilities["architecture"] == "x86_64" and name in _X86_FEATURES and not capabilities[_X86_FEATURES[name]]:
        raise NotImplementedError(f"{_LIBRARY.name} needs a processor with {_X86_FEATURES[name]}")
    torch.ops.load_library(str(_LIBRARY))


def _iter_kernel_configs(dtype: torch.dtype) -> Iterator[_KernelConfig]:
    yield _KernelConfig("vec", 32, page_size=32)
    yield _KernelConfig("vec", 32, page_size=128)
    yield _KernelConfig("vec16", 16, page_size=128)
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        matrix = torch.ones(64, 64, dtype=dtype)
        torch.mm(matrix, matrix)  # makes oneDNN request AMX permission from Linux; vLLM's kernel does not
        yield _KernelConfig("amx", 32, page_size=128)


def _bind_general_kernel(inputs: Inputs, dtype: torch.dtype, config: _KernelConfig) -> Iterator[Implementation]:
    """Yield the kernel with and without GQA packing, since it shares keys among heads only in one-token decoding."""
    case, ops = inputs.case, torch.ops._C
    group_size, min_head_dim = case.q_heads_per_kv_head, max(case.key_dim, case.value_dim)
    head_dim = min(dim for dim in _HEAD_DIMS if dim >= min_head_dim and dim % config.head_dim_multiple == 0)
    q, k, v = (_pad_head_dim(inputs.concat_rope(name), head_dim, dtype).flatten(0, 1) for name in "qkv")
    block_table = _make_block_table(case, config.page_size)
    caches = k.new_zeros(block_table.numel(), case.kv_heads, 2 * config.page_size, head_dim).chunk(2, dim=2)
    slots = block_table[:, :1].long() * config.page_size + torch.arange(case.kv_len)
    ops.cpu_attn_reshape_and_cache(k, v, *caches, slots.flatten(), config.isa)

    def bind_requests(
        packing: str, q: Tensor, requests: _Requests, unpack: Callable[[Tensor], Tensor]
    ) -> Implementation:
        num_requests, out = len(requests.seqlens), torch.empty_like(q)
        cu_seqlens_q = torch.arange(num_requests + 1, dtype=torch.int32) * (len(q) // num_requests)
        sizes = num_requests, q.shape[1], case.kv_heads, head_dim, requests.seqlens, dtype, cu_seqlens_q
        schedule = ops.get_scheduler_metadata(
            *sizes, requests.causal, _NO_WINDOW, config.isa, enable_kv_split=True, dynamic_causal=None
        )
        alibi_slopes, softcap, sinks, dynamic_causal = None, 0.0, None, None
        arguments = q, *caches, out, cu_seqlens_q, requests.seqlens, case.softmax_scale, requests.causal
        arguments += alibi_slopes, _NO_WINDOW, requests.block_table, softcap, schedule, sinks, dynamic_causal
        attend = ops.cpu_attention_with_kv_cache.default
        label = f"{get_dtype_name(dtype)} {packing} {config.isa} pages of {config.page_size}"
        return Implementation(label, inputs, lambda: attend(*arguments), lambda _: _unpack_output(unpack(out), case))

    yield bind_requests("unfolded", q, _make_sequence_requests(inputs, block_table), lambda out: out)
    if group_size > 1:
        packed_q = q.unflatten(1, (case.kv_heads, group_size)).transpose(1, 2).flatten(0, 1).contiguous()
        requests = (_make_token_requests if inputs.needs_mask else _make_sequence_requests)(inputs, block_table)
        yield bind_requests(
            "folded", packed_q, requests, lambda out: out.unflatten(0, (-1, group_size)).transpose(1, 2)
        )


def _is_supported_mla(case: Case) -> bool:
    return case.key_dim <= _MLA_KEY_DIM and case.value_dim <= _MLA_VALUE_DIM


def _bind_mla_kernel(inputs: Inputs, dtype: torch.dtype) -> Implementation:
    """Bind the MLA kernel, which decodes one token per request and reads V from the leading columns of K."""
    case = inputs.case
    q, k = (_pad_head_dim(inputs.concat_rope(name), _MLA_KEY_DIM, dtype) for name in "qk")
    block_table = _make_block_table(case, _MLA_PAGE_SIZE)
    cache = k.new_zeros(*block_table.shape, _MLA_PAGE_SIZE, _MLA_KEY_DIM)
    cache.flatten(1, 2)[:, : case.kv_len] = k[:, :, 0]
    out = q.new_empty(case.batch * case.q_len, case.q_heads, _MLA_VALUE_DIM)
    requests = _make_token_requests(inputs, block_table)
    arguments = out, q.flatten(0, 1), cache.flatten(0, 1), case.softmax_scale, requests.block_table, requests.seqlens
    attend, label = torch.ops._C.mla_decode_kvcache.default, f"{get_dtype_name(dtype)} MLA"
    return Implementation(label, inputs, lambda: attend(*arguments), lambda _: _unpack_output(out, case))


def _make_sequence_requests(inputs: Inputs, block_table: Tensor) -> _Requests:
    seqlens = block_table.new_full((len(block_table),), inputs.case.kv_len)
    return _Requests(block_table, seqlens, causal=inputs.needs_mask)


def _make_token_requests(inputs: Inputs, block_table: Tensor) -> _Requests:
    """Return one request per query token, which ends at its last unmasked key and so needs no mask."""
    key_counts = inputs.make_mask().sum(-1, dtype=torch.int32)
    return _Requests(block_table.repeat_interleave(len(key_counts), 0), key_counts.repeat(len(block_table)))


def _make_block_table(case: Case, page_size: int) -> Tensor:
    pages_per_sequence = math.ceil(case.kv_len / page_size)
    return torch.arange(case.batch * pages_per_sequence, dtype=torch.int32).view(case.batch, pages_per_sequence)


def _pad_head_dim(tensor: Tensor, head_dim: int, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy of `tensor` in `dtype`, zero-padded to `head_dim` columns."""
    padded = tensor.new_zeros(*tensor.shape[:-1], head_dim, dtype=dtype)
    padded[..., : tensor.shape[-1]] = tensor
    return padded


def _unpack_output(out: Tensor, case: Case) -> Tensor:
    return out.reshape(case.batch, case.q_len, case.q_heads, -1)[..., : case.value_dim]

"""This file makes AMD PACE's slab attention a baseline for `cann-bench bench --peers`."""

import math
from collections.abc import Iterator
from importlib.metadata import distribution

import torch

from cann_bench.bench.inputs import Implementation, Inputs

_LIBRARY = distribution("amd-pace").locate_file("pace/lib/libpace_cpp.so")  # `import pace` needs Transformers too
_MAX_Q_HEADS_PER_KV_HEAD, _MAX_HEAD_DIM, _HEAD_DIM_MULTIPLE = 16, 512, 16
_LARGE_BLOCK_SIZE = 128  # tokens; PACE's autotuner picks as few as 32 when there are many heads


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    _load_library()
    case = inputs.case
    if case.dtype != torch.bfloat16:
        raise NotImplementedError("it supports only bfloat16")
    if not case.causal and case.q_len > 1:
        raise NotImplementedError("it is always causal")
    if case.value_dim != case.key_dim or case.key_dim > _MAX_HEAD_DIM or case.key_dim % _HEAD_DIM_MULTIPLE:
        raise NotImplementedError(f"q and v need one head_dim <= {_MAX_HEAD_DIM}, divisible by {_HEAD_DIM_MULTIPLE}")
    if case.q_heads_per_kv_head > _MAX_Q_HEADS_PER_KV_HEAD:
        raise NotImplementedError(f"it supports up to {_MAX_Q_HEADS_PER_KV_HEAD} query heads per KV head")
    tuned_block_size = torch.ops.pace.slab_autotune_block_size(case.kv_heads, case.key_dim)
    for block_size in dict.fromkeys([tuned_block_size, _LARGE_BLOCK_SIZE]):
        yield _bind_slab_pool(inputs, block_size)


def _load_library() -> None:
    """Load PACE, or raise if this processor lacks its instructions, which would crash the process."""
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        raise NotImplementedError("it needs a processor with avx512_bf16, such as a Zen 4")
    torch.ops.load_library(str(_LIBRARY))


def _bind_slab_pool(inputs: Inputs, block_size: int) -> Implementation:
    case = inputs.case
    q, k, v = (inputs.concat_rope(name).contiguous() for name in "qkv")
    num_blocks = case.batch * math.ceil(case.kv_len / block_size)
    pool = torch.classes.pace.SlabPool(num_blocks, case.kv_heads, case.key_dim, block_size)
    sequence_ids = list(range(case.batch))
    for sequence_id in sequence_ids:
        pool.create_sequence(sequence_id, case.kv_len)
    seqlens = offsets = []  # empty, so that PACE infers them from the tensors' shapes
    pool.cache_update(sequence_ids, k, v, seqlens)
    no_window, no_sinks = 0, torch.empty(0)
    arguments = sequence_ids, q, seqlens, offsets, case.softmax_scale, no_window, no_sinks
    attend = pool.attention
    return Implementation(f"blocks of {block_size}", inputs, lambda: attend(*arguments))

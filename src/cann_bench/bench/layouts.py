"""This module converts inputs, outside the timed region, to the layouts in which the baselines are fastest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.workloads import get_dtype_name

_MAX_PACKED_MASK_NUMEL = 1 << 25  # reading a larger mask costs more than GQA packing saves
_MIN_UNPACKED_Q_LEN = 32  # fewer rows make inefficient matmuls


@dataclass(frozen=True)
class HeadsFirst:
    """A layout holds contiguous, heads-first copies of `inputs`, with the RoPE tensors concatenated to q and k.

    With `pack_gqa`, the G query heads of a KV head are consecutive rows: q is `[B,H,S*G,D]` and k `[B,H,T,D]`.
    Without it, a causal mask stays triangular: q is `[B*H,G,S,D]` and k `[B*H,1,T,D]`.
    """

    inputs: Inputs
    pack_gqa: bool
    q: Tensor
    k: Tensor
    v: Tensor

    @property
    def rows_per_token(self) -> int:
        return self.inputs.case.q_heads_per_kv_head if self.pack_gqa else 1

    @property
    def use_causal_flag(self) -> bool:
        return self.inputs.use_causal_flag and self.rows_per_token == 1

    def make_bias(self, dtype: torch.dtype | None = None) -> Tensor | None:
        """Return the additive mask `[rows, kv_len]`, or None if no key is masked."""
        if not self.inputs.needs_mask:
            return None
        is_masked = ~self.inputs.make_mask().repeat_interleave(self.rows_per_token, 0)
        return torch.zeros_like(is_masked, dtype=dtype or self.q.dtype).masked_fill_(is_masked, -torch.inf)

    def pad_v(self) -> Tensor:
        """Return v padded to k's head dimension (for MLA, k itself). `unpack_output` drops the extra columns."""
        case = self.inputs.case
        if case.op == "mla":
            return self.k
        return self.v if case.value_dim >= case.key_dim else pad(self.v, (0, case.key_dim - case.value_dim))

    def unpack_output(self, output: Tensor) -> Tensor:
        case = self.inputs.case
        output = output[..., : case.value_dim]
        if self.pack_gqa:
            return output.unflatten(2, (case.q_len, self.rows_per_token)).transpose(1, 2).flatten(2, 3)
        return output.reshape(case.batch, case.q_heads, case.q_len, -1).transpose(1, 2)

    def make_implementation(self, run: Callable[[], Any], v: Tensor | None = None) -> Implementation:
        """Wrap `run`, whose output has q's layout. Pass `v` if `run` reads it instead of `self.v`."""
        label = f"{get_dtype_name(self.q.dtype)} {'folded' if self.pack_gqa else 'unfolded'}"  # a key of `--json`
        return Implementation(label, self.inputs, run, self.unpack_output, (self.q, self.k, self.v if v is None else v))

    # Users' baseline files use these names.
    enter, bias, wide_v = make_implementation, make_bias, pad_v
    triangular, folded = use_causal_flag, property(lambda self: self.pack_gqa)


def make_layout(inputs: Inputs, dtype: torch.dtype, pack_gqa: bool = True) -> HeadsFirst:
    def copy_contiguous(view: Tensor) -> Tensor:
        return view.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)

    case, cache = inputs.case, inputs.layout_cache
    if dtype not in cache:
        cache[dtype] = [copy_contiguous(inputs.concat_rope(name).transpose(1, 2)) for name in "kv"]
    if (dtype, pack_gqa) not in cache:
        q = inputs.concat_rope("q").unflatten(2, (case.kv_heads, -1))
        q = copy_contiguous(q.transpose(1, 2) if pack_gqa else q.movedim(1, 3))
        cache[dtype, pack_gqa] = q.flatten(2, 3) if pack_gqa else q.flatten(0, 1)
    k, v = (tensor if pack_gqa else tensor.flatten(0, 1)[:, None] for tensor in cache[dtype])
    requires_grad = inputs.tensors["q"].requires_grad
    return HeadsFirst(
        inputs, pack_gqa, *(x.detach().requires_grad_(requires_grad) for x in (cache[dtype, pack_gqa], k, v))
    )


def iter_layouts(inputs: Inputs) -> Iterator[HeadsFirst]:
    """Yield each layout that may be a baseline's fastest. On a CPU these include copies upcast to float32."""
    case, is_cpu = inputs.case, inputs.device.type == "cpu"
    packing_expands_mask = inputs.needs_mask and case.q_heads_per_kv_head > 1
    can_pack = not packing_expands_mask or case.q_heads_per_kv_head * case.q_len * case.kv_len <= _MAX_PACKED_MASK_NUMEL
    for dtype in dict.fromkeys([case.dtype, torch.float32 if is_cpu else case.dtype]):
        if can_pack:
            yield make_layout(inputs, dtype)
        if packing_expands_mask and (case.q_len >= _MIN_UNPACKED_Q_LEN or not can_pack or not is_cpu):
            yield make_layout(inputs, dtype, pack_gqa=False)


Layout, layouts = HeadsFirst, iter_layouts  # users' baseline files import these names, and `layout`


def layout(inputs: Inputs, dtype: torch.dtype, folded: bool = True) -> HeadsFirst:
    return make_layout(inputs, dtype, pack_gqa=folded)

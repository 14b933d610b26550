"""This module defines a case's input tensors, and the record of an implementation that is timed on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench.bench.variants import AttentionVariant
from cann_bench.bench.workloads import Case

_RANDOM_PERIOD = 1_000_003  # prime, so that no two rows are equal


def make_uniform(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int, bound: float = 1) -> Tensor:
    """Return uniform values in `[-bound, bound]`. They repeat, because sampling is slower than attention itself."""
    numel = math.prod(shape)
    period = torch.rand(min(numel, _RANDOM_PERIOD), generator=torch.Generator().manual_seed(seed)) * (2 * bound) - bound
    values, period = torch.empty(numel, dtype=dtype, device=device), period.to(device, dtype)
    for chunk in values.split(_RANDOM_PERIOD):
        chunk.copy_(period[: len(chunk)])
    return values.view(shape)


@dataclass(frozen=True)
class Inputs:
    case: Case
    tensors: dict[str, Tensor]  # arguments of `attention`: BSND views of storage in `case.layout`
    mask: Tensor | None = None  # bool [q_len, kv_len]; overrides `case.causal`
    variant: AttentionVariant = field(default_factory=AttentionVariant)
    layout_cache: dict[Any, Any] = field(default_factory=dict, init=False)  # converted inputs, shared by the baselines

    @property
    def device(self) -> torch.device:
        return self.tensors["q"].device

    @property
    def needs_mask(self) -> bool:
        return self.mask is not None or (self.case.causal and self.case.q_len > 1)

    @property
    def use_causal_flag(self) -> bool:
        """Return whether SDPA's `is_causal`, which is aligned to the top left, is equivalent to the mask."""
        return self.mask is None and self.case.causal and self.case.q_len == self.case.kv_len

    def make_mask(self, q_idx: Tensor | None = None) -> Tensor:
        """Return rows `q_idx` (default: all) of the bool `[q_len, kv_len]` mask, in which True means unmasked."""
        case = self.case
        q_idx = torch.arange(case.q_len, device=self.device) if q_idx is None else q_idx
        if self.mask is not None:
            return self.mask[q_idx]
        diagonal_offset = case.kv_len - case.q_len if case.causal else case.kv_len
        return torch.arange(case.kv_len, device=self.device) <= q_idx[:, None] + diagonal_offset

    def concat_rope(self, name: str) -> Tensor:
        """Return `tensors[name]`, concatenated with its RoPE tensor along the head dimension if it has one."""
        rope = self.tensors.get(f"{name}_rope")
        return self.tensors[name] if rope is None else torch.cat([self.tensors[name], rope], -1)

    def replace_tensors(self, **tensors: Tensor) -> "Inputs":
        return Inputs(self.case, self.tensors | tensors, self.mask, self.variant)

    masked, visible, joined = needs_mask, make_mask, concat_rope  # users' baseline files use these names


def make_inputs(case: Case, device: torch.device, requires_grad: bool = False) -> Inputs:
    q_shape, kv_shape = (case.q_len, case.q_heads), (case.kv_len, case.kv_heads)
    shapes = {"q": (*q_shape, case.head_dim), "k": (*kv_shape, case.head_dim)}
    if case.op == "mla":
        shapes |= {"q_rope": (*q_shape, case.rope_dim), "k_rope": (*kv_shape, case.rope_dim)}
    else:
        shapes["v"] = *kv_shape, case.value_dim
    tensors = {}
    for seed, (name, (seqlen, num_heads, head_dim)) in enumerate(shapes.items()):
        inner_shape = (num_heads, seqlen) if case.layout == "BNSD" else (seqlen, num_heads)
        tensor = make_uniform((case.batch, *inner_shape, head_dim), case.dtype, device, seed, case.amplitude)
        tensors[name] = tensor.transpose(1, 2) if case.layout == "BNSD" else tensor
    if case.op == "mla":
        tensors["v"] = tensors["k"].clone()
    return Inputs(case, {name: tensor.requires_grad_(requires_grad) for name, tensor in tensors.items()})


class Implementation(NamedTuple):
    """An implementation is a call that computes attention on `inputs`. Only `run` is timed."""

    label: str
    inputs: Inputs
    run: Callable[[], Any]
    unpack: Callable[[Any], Tensor] = lambda output: output  # converts what `run` returns to BSND
    operands: tuple[Tensor, ...] = ()  # the tensors whose gradients a timed backward pass computes


Contestant = Implementation  # users' baseline files import this name

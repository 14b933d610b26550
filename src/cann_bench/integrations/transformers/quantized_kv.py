"""Stores a layer's keys and values as 8-bit or 4-bit integers.

Keys have a few outlier channels, which would dominate a scale. Subtracting the keys' mean removes much of them. A
rotation spreads the rest over all channels, and changes no score if the queries are rotated too. Values need neither.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cann_bench.api.cache import append_kv
from cann_bench.integrations.transformers.growing_cache import compute_capacity
from cann_bench.spec.formats import FORMATS
from cann_bench.spec.tensors import Tensors


class QuantConfig(NamedTuple):
    dtype: torch.dtype
    min_group_size: int | None  # in channels that share a scale; None is the whole head
    tail_length: int  # in last tokens that also stay unquantized. If nonzero, so does the first, the attention sink


QUANT_CONFIGS = {"int8": QuantConfig(torch.int8, None, 0), "int4": QuantConfig(torch.uint8, 32, 128)}
_SCALE_DTYPE = torch.bfloat16  # it has float32's range, and adds no error: elements are quantized by the rounded scale


@dataclass
class QuantizedKV:
    """Holds one layer's quantized tokens. Its dicts' keys are pickled, as docs/stored-formats.md describes."""

    slots: Tensors  # `[B,capacity,H,X]`: k, k_scale, v and, unless v is a latent cache's RoPE keys, v_scale
    start: int  # the position of the first slot
    per_sequence: Tensors  # mean, first_key, first_value and first_position

    @property
    def is_latent(self) -> bool:
        return "v_scale" not in self.slots

    def write_tokens(self, keys: Tensor, values: Tensor, position: int) -> None:
        """Quantize `[B,H,S,X]` `keys` and `values` into the slots from `position`, which must exist."""
        k, v, slots = keys.transpose(1, 2), values.transpose(1, 2), self.slots
        if "mean" in self.per_sequence:
            k = k.float() - self.per_sequence["mean"]  # the difference can overflow float16
        k, slot_index = rotate_rows(k), position - self.start
        append_kv(slots["k"], slots["v"], k, v, slot_index, k_scale=slots["k_scale"], v_scale=slots.get("v_scale"))

    def cast_unquantized(self, key_dtype: torch.dtype, value_dtype: torch.dtype) -> None:
        for name, dtype in ("mean", key_dtype), ("first_key", key_dtype), ("first_value", value_dtype):
            if name in self.per_sequence:
                self.per_sequence[name] = self.per_sequence[name].to(dtype)
        if self.is_latent:
            self.slots["v"] = self.slots["v"].to(value_dtype)

    def reserve_slots(self, token_range: range, new_count: int) -> None:
        """Ensure capacity for `new_count` tokens after `token_range`. Tokens outside `token_range` may be dropped."""
        keys, capacity = self.slots["k"], compute_capacity(len(token_range) + new_count)
        has_suitable_size = token_range.stop + new_count - self.start <= keys.shape[1] <= 2 * capacity
        if not has_suitable_size or (keys.is_inference() and not torch.is_inference_mode_enabled()):
            self.slots, self.start = self.copy_slots(token_range, capacity), token_range.start

    def copy_slots(self, token_range: range, capacity: int) -> Tensors:
        copies = {name: old.new_zeros(len(old), capacity, *old.shape[2:]) for name, old in self.slots.items()}
        for name, old in self.slots.items():
            copies[name][:, : len(token_range)] = old[:, token_range.start - self.start : token_range.stop - self.start]
        return copies

    def get_operands(self, position: int) -> Tensors:
        """Return the attention operands for the slots from `position` on."""
        offset = position - self.start
        slots = {name: tensor[:, offset:] for name, tensor in self.slots.items()} if offset else self.slots
        k, scales = slots["k"], slots["k_scale"]
        if self.is_latent:
            return {"k": k, "k_stored_scales": scales, "v": k, "v_stored_scales": scales, "k_rope": slots["v"]}
        return {"k": k, "k_stored_scales": scales, "v": slots["v"], "v_stored_scales": slots["v_scale"]}


def quantize_tokens(
    config: QuantConfig, keys: Tensor, values: Tensor, is_real: Tensor, start: int, is_latent: bool
) -> QuantizedKV:
    """Quantize a layer's first `[B,H,T,X]` tokens, from position `start`. `is_real`, `[B,T]`, is False for padding."""
    kv, capacity = QuantizedKV({}, start, {}), compute_capacity(keys.shape[2])
    kv.slots["k"], kv.slots["k_scale"] = _allocate_slots(config, keys, capacity)
    if is_latent:  # the keys are also the values, which centering would change
        kv.slots["v"] = values.new_zeros(values.shape[0], capacity, values.shape[1], values.shape[3])
    else:
        kv.slots["v"], kv.slots["v_scale"] = _allocate_slots(config, values, capacity)
        key_sum = keys.transpose(1, 2).where(is_real[..., None, None], 0).sum(1, keepdim=True, dtype=torch.float32)
        kv.per_sequence["mean"] = (key_sum / is_real.sum(1).view(-1, 1, 1, 1)).to(keys.dtype)
    if config.tail_length:
        first_index = is_real.byte().argmax(1).view(-1, 1, 1, 1)
        kv.per_sequence["first_key"] = keys.take_along_dim(first_index, 2)
        kv.per_sequence["first_value"] = values.take_along_dim(first_index, 2)
        kv.per_sequence["first_position"] = first_index + start
    kv.write_tokens(keys, values, start)
    return kv


def _allocate_slots(config: QuantConfig, states: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Return zeroed elements and scales for `capacity` tokens like those of `states`, `[B,H,T,X]`."""
    batch_size, num_heads, _, head_dim = states.shape
    if head_dim % (packing := FORMATS[config.dtype].pack_factor):
        raise ValueError(f"kv_cache='int4' packs two channels in a byte, so head_dim must be even, got {head_dim}")
    # Decoding is slow unless the group size is a multiple of 16.
    group_size = next((n for n in range(config.min_group_size or head_dim, head_dim, 16) if not head_dim % n), head_dim)
    elements = states.new_zeros(batch_size, capacity, num_heads, head_dim // packing, dtype=config.dtype)
    return elements, states.new_zeros(batch_size, capacity, num_heads, head_dim // group_size, dtype=_SCALE_DTYPE)


def rotate_rows(rows: Tensor) -> Tensor:
    """Return the Hartley transform of `rows` in float32. The transform is its own inverse."""
    return rows.float() @ _build_hartley_matrix(rows.shape[-1], rows.device)


@cache
def _build_hartley_matrix(size: int, device: torch.device) -> Tensor:
    """Return a symmetric, orthogonal matrix with no large element. Unlike a Hadamard matrix, it has any `size`."""
    indices = torch.arange(size, dtype=torch.float64, device="cpu")
    angles = indices.outer(indices) * (2 * math.pi / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).to(device, torch.float32)

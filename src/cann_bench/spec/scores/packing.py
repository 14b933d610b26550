"""Packs any number of captured tensors into the slots of `CAPTURED`, by concatenating the smallest."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from cann_bench.spec.scores.proxies import ScalarProxy
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.tensors import CAPTURED

_VALUE_NAME = re.compile(r"\bv\d+\b")


def pack_captured(recording: Recording) -> Recording:
    """Return an equivalent of `recording` with at most `len(CAPTURED)` tensors. Gradients flow through `torch.cat`."""
    if len(recording.captured) <= len(CAPTURED):
        return recording
    locations: dict[int, tuple[Tensor, int]] = {}  # by slot: the buffer, and the tensor's offset in it
    for slots in _group_slots(recording.captured):
        buffer, offset = torch.cat([recording.captured[slot].reshape(-1) for slot in slots]), 0
        for slot in slots:
            locations[slot] = buffer, offset
            offset += recording.captured[slot].numel()

    packed, integers = Recording(recording.device), iter(recording.integers)
    packed.floats = recording.floats
    names = [x.name for x in packed.make_inputs()]  # maps each value of `recording` to its name in `packed`
    for original in recording.instructions:
        instruction = _VALUE_NAME.sub(lambda match: names[int(match[0][1:])], original)
        if instruction.startswith("load("):
            slot_text, _, *index_names = instruction.removeprefix("load(").removesuffix(")").split(",")
            slot = int(slot_text)
            tensor, indices = recording.captured[slot], [ScalarProxy(packed, name) for name in index_names]
            if slot in locations:
                tensor, indices = locations[slot][0], [_compute_offset(tensor.shape, indices, *locations[slot])]
            names.append(packed.add_load(tensor, indices).name)
        else:
            if instruction in ("small()", "long()"):
                packed.integers.append(next(integers))
            names.append(packed.add_instruction(instruction))
    return packed


def _group_slots(captured: list[Tensor]) -> list[list[int]]:
    """Return the slots to concatenate into each buffer. The largest tensors are omitted, and not copied."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for count, slot in enumerate(sorted(range(len(captured)), key=lambda slot: captured[slot].numel()), 1):
        tensor = captured[slot]
        groups[tensor.dtype, tensor.device, tensor.requires_grad].append(slot)
        if len(captured) - count + len(groups) <= len(CAPTURED):
            return [slots for slots in groups.values() if len(slots) > 1]
    raise ValueError(
        f"the tensors that score_mod and mask_mod read may have at most {len(CAPTURED)} combinations of dtype, device "
        f"and requires_grad, got {len(groups)}"
    )


def _compute_offset(shape: torch.Size, indices: list[Any], buffer: Tensor, start: int) -> Any:
    """Return the offset in `buffer` of an element of the tensor at `start`, or one out of range if an index is."""
    if not indices:
        return start
    offset: Any = 0
    in_range: Any = True
    for raw_index, size in zip(indices, shape, strict=True):
        index = raw_index + raw_index.recording.add_constant(0)  # promotes an integer to int64; a float stays invalid
        index = torch.where(index < 0, index + size, index)
        in_range = in_range & (index >= 0) & (index < size)
        offset = offset * size + index
    return torch.where(in_range, offset + start, buffer.numel())

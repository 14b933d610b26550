"""Converts between a padded batch and the varlen layout, with the functions of `flash_attn.bert_padding`."""

import torch
from torch import Tensor
from torch.nn import functional

from cann_bench.integrations.flash_attn.validation import check_tensor

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(rows: Tensor, indices: Tensor, /) -> Tensor:
    """Return `rows[indices]`."""
    return rows.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Concatenate the tokens of `hidden_states` that are set in `attention_mask` or `unused_mask`.

    Args:
        hidden_states: `[B,S,...]`.
        attention_mask: `[B,S]`: 1 or True for a token, and 0 or False for padding.
        unused_mask: `[B,S]`: slots that are allocated in the result but contain no valid token.

    Returns:
        The tokens, their indices among the `B * S` slots, `cu_seqlens`, `max_seqlen`, and the number of tokens that
        are set in each row of `attention_mask`.
    """
    check_tensor("attention_mask", attention_mask, hidden_states.shape[:2])
    is_allocated = is_used = attention_mask.bool()
    if unused_mask is not None:
        check_tensor("unused_mask", unused_mask, hidden_states.shape[:2])
        is_allocated = is_used | unused_mask.bool()
    indices, seqlens = is_allocated.flatten().nonzero()[:, 0], is_allocated.sum(1)
    cu_seqlens = functional.pad(seqlens, (1, 0)).cumsum(0, dtype=torch.int32)
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, cu_seqlens, int(seqlens.max()), is_used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Invert `unpad_input`: scatter `hidden_states` to `indices` in a zero tensor of shape `[batch,seqlen,...]`."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.unflatten(0, (batch, seqlen))

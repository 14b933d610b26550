"""Runs Transformers' continuous batching on cann_bench, with Transformers' own scheduler and paged cache.

Three things need patching: the manager rejects other attention implementations, only flash-attn gets CUDA graphs and
block tables, and the cache gathers each request's pages in every layer.
"""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import PagedAttentionCache, initialization
from transformers.generation.continuous_batching.cache import ATTN_TYPE_TO_ALLOCATOR, group_layers_by_attn_type

from cann_bench.integrations.transformers import internals
from cann_bench.integrations.transformers.latent import is_latent_attention
from cann_bench.integrations.transformers.paged import PagedStep, make_batching_error, to_varlen_layout


def select_manager_attention(
    switch_attention: Callable, manager: Any, model: PreTrainedModel, *args: Any, **kwargs: Any
) -> None:
    """Validate an enabled `model`, or else call `switch_attention`. This runs when `manager` is created or reused."""
    is_model_enabled = internals.is_enabled(model.config.get_text_config())
    if manager.batch_processor is not None and _uses_cann_bench(manager) != is_model_enabled:
        raise ValueError(
            "The model's persistent manager was made for another attention implementation: "
            "call the model's destroy_cached_continuous_batching_manager() first"
        )
    if is_model_enabled:
        _dry_run_step(model)  # also for a reused manager, since the model may have changed
    else:
        switch_attention(manager, model, *args, **kwargs)


def resolve_batching_config(
    resolve: Callable,
    config: PreTrainedConfig,
    cb_config: ContinuousBatchingConfig,
    workload_hints: Any,
    device: torch.device | None = None,
) -> ContinuousBatchingConfig:
    """Return `cb_config` as `resolve` completes it, with flash-attn's defaults if `config` uses cann_bench."""
    if not internals.is_enabled(config):
        return resolve(config, cb_config, workload_hints, device)
    if device is None or device.type != "cpu":  # a CPU model must not get CUDA graphs because a GPU is present
        # This name selects the defaults for attention without masks. With no version in it, nothing is imported.
        config = copy.copy(config)
        internals.set_implementation(config, "flash")
    without_block_table = copy.copy(cb_config)
    without_block_table.max_blocks_per_request = 0  # or Transformers would warn that it needs flash-attn
    resolved = resolve(config, without_block_table, workload_hints, device)
    if all(ATTN_TYPE_TO_ALLOCATOR[layer_type].supports_block_table for layer_type in group_layers_by_attn_type(config)):
        resolved.max_blocks_per_request = cb_config.max_blocks_per_request
        initialization.resolve_using_hints(resolved, workload_hints)
        initialization.resolve_without_hints(resolved)
    return resolved


def initialize_paged_cache(initialize: Callable, cache: Any, *args: Any, **kwargs: Any) -> None:
    """Call `initialize` on `cache`, and override its `update` if its config uses cann_bench."""
    initialize(cache, *args, **kwargs)
    if internals.is_enabled(cache.config):  # binding the cache itself would make a reference cycle
        cache.update = partial(_defer_update, cache.config, cache.layer_to_allocator)


def destroy_manager(model: Any) -> None:
    """Destroy the persistent manager of `model` if only cann_bench can use it."""
    if _uses_cann_bench(internals.get_persistent_manager(model)):
        model.destroy_cached_continuous_batching_manager()


def _uses_cann_bench(manager: Any) -> bool:
    processor = getattr(manager, "batch_processor", None)
    return processor is not None and "update" in vars(processor.cache)


@torch.compiler.disable
def _defer_update(
    config: PreTrainedConfig,
    allocators: Mapping[int, Any],
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> tuple[PagedStep, PagedStep]:
    if not internals.is_enabled(config):
        raise ValueError(
            f"This manager was made for cann_bench, but its model now uses {internals.get_implementation(config)!r}: "
            "stop a manager before you switch attention, and make a new one after"
        )
    allocator, block_tables = allocators[layer_idx], kwargs.get("block_table")
    step = PagedStep(
        allocator,
        layer_idx,
        to_varlen_layout(key_states),
        to_varlen_layout(value_states),
        write_slots=kwargs["write_index"][allocator.index],
        read_slots=kwargs["read_index"][allocator.index],
        cu_seqlens_q=kwargs["cu_seq_lens_q"],
        cu_seqlens_k=kwargs["cu_seq_lens_k"][allocator.layer_type],
        max_seqlen_k=kwargs["max_length_k"][allocator.layer_type],
        max_seqlen_q=kwargs["max_length_q"],
        decode_block_table=None if block_tables is None else block_tables[allocator.index],
    )
    return step, step


class _CountingAllocator:
    """Counts each layer's writes, and stores nothing."""

    index, layer_type = 0, "any"

    def __init__(self) -> None:
        self.write_counts: Counter[int] = Counter()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *slots: Tensor) -> tuple[Tensor, Tensor]:
        self.write_counts[layer_idx] += 1
        return keys, values


class _DryRunCache(PagedAttentionCache):
    """Has this base class because a model builds no mask for a `PagedAttentionCache`."""

    def __init__(self, config: PreTrainedConfig, allocators: Mapping[int, _CountingAllocator]) -> None:
        vars(self)["update"] = partial(_defer_update, config, allocators)


@torch.no_grad()
def _dry_run_step(model: PreTrainedModel) -> None:
    """Run `model` on one token, and raise if it is unsupported. The manager's thread would only log the error."""
    config = model.config.get_text_config()
    layer_indices = {index for group in group_layers_by_attn_type(config).values() for index in group}
    allocator = _CountingAllocator()
    zero, cu_seqlens = torch.zeros(1, 1, dtype=torch.long, device=model.device), torch.arange(2, device=model.device)
    training_flags = {module: module.training for module in model.modules()}
    try:
        model.eval()(
            input_ids=zero,
            position_ids=zero,
            cache=_DryRunCache(config, dict.fromkeys(layer_indices, allocator)),
            use_cache=False,
            write_index=[zero[0]],
            read_index=[zero[0, :0]],
            cu_seq_lens_q=cu_seqlens,
            cu_seq_lens_k={allocator.layer_type: cu_seqlens},
            max_length_q=1,
            max_length_k={allocator.layer_type: 1},
        )
    except (AttributeError, TypeError, KeyError) as error:
        reason = f"it reads its cache outside attention ({type(error).__name__}: {error})"
        if any(map(is_latent_attention, model.modules())):
            reason += ". DeepSeek needs enable(model), and no expand_kv of your own"
        raise make_batching_error(model, reason) from error
    finally:
        for module, training in training_flags.items():
            module.training = training
    # A second attention call would find a sliding-window layer's oldest keys overwritten.
    if invalid_layers := sorted(index for index in layer_indices if allocator.write_counts[index] != 1):
        raise make_batching_error(
            model, f"its layers {invalid_layers} do not attend exactly once to pages of their own"
        )

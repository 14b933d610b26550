"""Runs Hugging Face Transformers models on cann_bench. Importing it registers `attn_implementation="cann_bench"`."""

from typing import Literal, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache, continuous_api

from cann_bench.integrations.transformers import batching, documents, growing_cache, latent, migrations, support
from cann_bench.integrations.transformers.attention import attention_forward
from cann_bench.integrations.transformers.implementations import restore_implementations, switch_implementations
from cann_bench.integrations.transformers.internals import NAME
from cann_bench.integrations.transformers.masks import create_mask
from cann_bench.integrations.transformers.patching import wrap_method
from cann_bench.integrations.transformers.quantized_cache import set_cache_format, validate_cache_format

Module = TypeVar("Module", bound=nn.Module)

__all__ = ["NAME", "disable", "enable"]


def enable(module: Module, kv_cache: Literal["int8", "int4"] | None = None) -> Module:
    """Switch every Transformers model in `module` to cann_bench, in place, and return `module`.

    `module` is such a model or contains some, as a peft model, a `SentenceTransformer` or a compiled model does.
    The default cache then grows in place, and DeepSeek V2 and V3 decode directly from their latent cache.
    `kv_cache` quantizes that cache to 8-bit or 4-bit integers. If any model is unsupported, nothing changes.
    """
    validate_cache_format(kv_cache)
    models = support.find_models(module)
    support.validate_models(models)
    switch_implementations(models.values())
    for model in models.values():
        growing_cache.add_growth_hooks(model)
        documents.add_packing_hook(model)
        set_cache_format(model, kv_cache)
    for layer in filter(latent.is_latent_attention, module.modules()):
        latent.override_expand_kv(layer, NAME)
    return module


def disable(module: Module) -> Module:
    """Undo `enable`, in place, and return `module`, which then runs and pickles without cann_bench.

    Each model gets its previous attention implementation, or Transformers' default if it was loaded with cann_bench.
    """
    models = support.find_models(module)
    for model in models.values():
        batching.destroy_manager(model)
    restore_implementations(models.values())
    for model in models.values():
        growing_cache.override_update.remove_from(model)
        growing_cache.restore_update.remove_from(model)
        migrations.upgrade_hooks.remove_from(model)
        documents.pass_packing_info.remove_from(model)
        set_cache_format(model, None)
    for layer in filter(latent.is_latent_attention, module.modules()):
        latent.restore_expand_kv(layer)
    return module


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, create_mask)
# Transformers has no public hook for these.
wrap_method(PreTrainedModel, "get_correct_attn_implementation", support.validate_requested_implementation)
wrap_method(PreTrainedModel, "post_init", documents.hook_loaded_model)
wrap_method(GenerationMixin, "generate", growing_cache.generate_and_compact)
wrap_method(DynamicLayer, "crop", growing_cache.crop_without_copying)
wrap_method(ContinuousBatchingManager, "switch_to_cb_friendly_attn", batching.select_manager_attention)
wrap_method(continuous_api, "resolve_continuous_batching_config", batching.resolve_batching_config)
wrap_method(PagedAttentionCache, "__init__", batching.initialize_paged_cache)

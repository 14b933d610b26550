"""Decides which models are supported. Transformers accepts a registered name even for a model that never calls it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from cann_bench.integrations.transformers import internals
from cann_bench.integrations.transformers.attention import raise_unsupported

_ACTIVATE_HINT = "call cann_bench.activate(), which runs PyTorch's own attention on cann_bench for CPU tensors"


def find_models(module: nn.Module) -> dict[str, PreTrainedModel]:
    """Return the Transformers models in `module` by path, each before its submodels. Raise if there are none."""
    type_name = type(module).__name__
    if not isinstance(module, nn.Module):
        attributes = getattr(module, "__dict__", {}).items()  # a pipeline stores its models in attributes
        names = [f".{name}" for name, value in attributes if isinstance(value, nn.Module) and _collect_models(value)]
        hint = f"its {' and '.join(names)}" if names else "the model itself"
        raise TypeError(f"module must be a torch.nn.Module, got {type_name}: pass {hint}")
    if models := _collect_models(module):
        return models
    raise TypeError(
        f"module must be or contain a transformers.PreTrainedModel, got {type_name}. If it is a layer of one, pass the "
        f"whole model. If it uses scaled_dot_product_attention or nn.MultiheadAttention, {_ACTIVATE_HINT}"
    )


def _collect_models(module: nn.Module) -> dict[str, PreTrainedModel]:
    return {path: submodule for path, submodule in module.named_modules() if isinstance(submodule, PreTrainedModel)}


def validate_requested_implementation(
    original: Callable, model: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any
) -> str:
    if requested_attention == internals.NAME:
        validate_models({"": model})
    return original(model, requested_attention, *args, **kwargs)


def validate_models(models: dict[str, PreTrainedModel]) -> None:
    """Raise if any of `models` is unsupported. Otherwise ensure that `set_attn_implementation` works on each."""
    for path, model in models.items():
        if reason := _find_unsupported_reason(type(model)):
            name = type(model).__name__ + (f" at {path}" if path else "")
            raise ValueError(f"cann_bench does not support {name}: {reason}. {_suggest_alternatives(model, models)}")
        if model.config.output_attentions:
            raise_unsupported("output_attentions")
    for model in models.values():
        if not internals.can_set_implementation(type(model)):
            internals.allow_set_implementation(type(model))


def _suggest_alternatives(rejected: PreTrainedModel, models: dict[str, PreTrainedModel]) -> str:
    hint = "It runs only with its default attention, so keep that"
    if internals.supports_sdpa(rejected) or any(isinstance(x, nn.MultiheadAttention) for x in rejected.modules()):
        hint = f"Load it with its default attention and {_ACTIVATE_HINT}"
    # Models that share a config switch together.
    unsupported_ids = {id(model.config) for model in models.values() if _find_unsupported_reason(type(model))}
    config_ids = {path: {id(x.config) for x in _collect_models(model).values()} for path, model in models.items()}
    supported = [path for path, ids in config_ids.items() if ids.isdisjoint(unsupported_ids)]
    outermost = [path for path in supported if not any(path.startswith(f"{other}.") for other in supported)]
    return hint + (f". These submodules can be enabled separately: {', '.join(outermost)}" if outermost else "")


def _find_unsupported_reason(model_class: type[PreTrainedModel]) -> str | None:
    """Return why `model_class` is unsupported, or None.

    Transformers inspects a class's source file, which says little about a subclass and may not exist.
    """
    bases = (base for base in model_class.__mro__ if base.__module__.startswith("transformers.models."))
    base = next((base for base in bases if issubclass(base, PreTrainedModel)), None)
    # A base without a `forward`, such as `LlamaPreTrainedModel`, defines no layers, so the subclass's file decides.
    if base is not None and (base.forward is not nn.Module.forward or not _has_source(model_class)):
        model_class = base
    if internals.can_set_implementation(model_class):
        return None
    if _has_source(model_class):
        return "Transformers does not find that its attention layers use the AttentionInterface"
    if internals.declares_attention_interface(model_class):
        return None
    return "its source cannot be read. If it uses the AttentionInterface, set `_supports_attention_backend = True`"


def _has_source(model_class: type) -> bool:
    try:
        inspect.getsource(sys.modules[model_class.__module__])
    except (KeyError, OSError, TypeError):
        return False
    return True

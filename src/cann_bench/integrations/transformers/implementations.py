"""Switches the attention implementation in models' configs, and records the previous one.

The record is on the model, so copies and pickles keep it. On a config, `save_pretrained` would write it out.
"""

from collections.abc import Collection, Iterator

from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, PreTrainedModel

from cann_bench.integrations.transformers.internals import NAME, get_implementation, is_enabled, set_implementation

_RECORD_ATTRIBUTE = "_attention_before_cann_bench"  # `(config, previous implementation)` pairs; the name is pickled
_previous_by_config = WeakIdKeyDictionary()  # the same pairs, for a config that was switched through another model


def switch_implementations(models: Collection[PreTrainedModel]) -> None:
    snapshot = [(config, get_implementation(config)) for model in models for config in _iter_configs(model)]
    try:
        for model in models:
            model.set_attn_implementation(NAME)
    except BaseException:  # a model may have validation of its own
        for config, implementation in snapshot:
            set_implementation(config, implementation)
        raise
    for config, implementation in snapshot:
        if implementation != NAME:
            _previous_by_config[config] = implementation
    previous = _read_records(models)
    for model in models:
        vars(model)[_RECORD_ATTRIBUTE] = [(x, previous[x]) for x in _iter_configs(model) if x in previous]


def restore_implementations(models: Collection[PreTrainedModel]) -> None:
    """Give each config of `models` that still uses cann_bench its previous implementation, or else the default."""
    previous = WeakIdKeyDictionary()  # as after loading, a sub-config from which no model is built gets None
    # A submodel decides for its own layers. But of the models that share a config, the outermost is built first.
    owners = [(config, model) for model in models for config in _find_layer_configs(model)]
    for config, model in owners + [(model.config, model) for model in models][::-1]:
        previous[config] = model.get_correct_attn_implementation(None, is_init_check=True)
    previous.update(_read_records(models))
    for model in models:
        vars(model).pop(_RECORD_ATTRIBUTE, None)
        for config in _iter_configs(model):
            _previous_by_config.pop(config, None)
            if is_enabled(config):
                set_implementation(config, previous.get(config))


def _read_records(models: Collection[PreTrainedModel]) -> WeakIdKeyDictionary:
    """Return each config's previous implementation. The key is its identity, since equal configs may have differed."""
    previous = WeakIdKeyDictionary()
    for config, implementation in (pair for model in models for pair in vars(model).get(_RECORD_ATTRIBUTE, ())):
        previous[config] = implementation
    previous.update(_previous_by_config)
    return previous


def _find_layer_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return the distinct configs that the modules of `model` refer to. Some layers have a copy of the model's."""
    values = (value for layer in model.modules() for value in vars(layer).values())
    return list({id(value): value for value in values if isinstance(value, PreTrainedConfig)}.values())


def _iter_configs(model: PreTrainedModel) -> Iterator[PreTrainedConfig]:
    pending = _find_layer_configs(model)
    while pending:
        yield (config := pending.pop())
        pending += [child for name in config.sub_configs if (child := getattr(config, name, None)) is not None]

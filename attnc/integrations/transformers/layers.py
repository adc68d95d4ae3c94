"""A model's attention layers, and the configs in which each looks for its `attnc_spec`.

transformers shows an attention function only its own layer, whose config may be a part's. So layers
are told of the others once, and read them at every call, which lets a spec change at any time.
"""

import inspect
from functools import cache
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from attnc.integrations import model_spec

_CONFIGS, _INDEX = "_attnc_configs", "_attnc_index"


def spec_in(layer: Module) -> tuple[str, int | None] | None:
    """Its text and `layer_index`."""
    if (text := model_spec.text_in(*read_by(layer))) is None:
        return None
    index = getattr(layer, "layer_idx", None)
    return text, index if isinstance(index, int) else getattr(layer, _INDEX, None)


def read_by(layer: Module) -> tuple[Any, ...]:
    """Its configs. A layer that joined its model late knows only its own."""
    configs = getattr(layer, _CONFIGS, None)
    return (getattr(layer, "config", None),) if configs is None else configs


def configs_of(model: Module) -> tuple[Any, ...]:
    """Those that its layers read."""
    return getattr(model, _CONFIGS, ())


def introduce(model: Any) -> None:
    """Adds the model's configs to those of its text layers, and of the models around them."""
    text, named = text_config(model), list(model.named_modules())
    layers = []
    for name, layer in named:
        if not dispatches(layer):
            continue
        # A text layer may have a config of its own.
        if type(getattr(layer, "config", text)) is type(text):
            layers.append(layer)
            setattr(layer, _INDEX, model_spec.index_in(name))
        else:
            setattr(layer, _CONFIGS, configs_of(layer))
    kinds = type(model.config), type(text)
    parts = [x for _, x in named if isinstance(x, PreTrainedModel) and type(x.config) in kinds]
    for each in (*layers, *parts) if layers else ():
        unique = {id(config): config for config in (model.config, text, *configs_of(each))}
        setattr(each, _CONFIGS, tuple(unique.values()))


def text_config(model: Any) -> Any:
    try:
        return model.config.get_text_config()
    except ValueError:  # it has several
        return model.config


def dispatches(module: Any) -> bool:
    """Whether it asks transformers for an attention function."""
    return _reads_table(module.__class__)


@cache
def _reads_table(kind: type) -> bool:
    """Whether a method, or a function that one names, reads transformers' table of functions."""
    own = [x for x in kind.__mro__ if x not in PreTrainedModel.__mro__]
    methods = [inspect.unwrap(f) for x in own for f in vars(x).values() if inspect.isfunction(f)]
    methods = list(filter(inspect.isfunction, methods))
    named = [f.__globals__.get(name) for f in methods for name in f.__code__.co_names]
    functions = [*methods, *filter(inspect.isfunction, named)]
    return any("ALL_ATTENTION_FUNCTIONS" in f.__code__.co_names for f in functions)

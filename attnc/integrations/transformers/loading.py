"""Keeps a multimodal model's `attnc_spec` when only its text part is loaded.

transformers then takes the part's config and drops the rest: in `AutoModelForCausalLM`, and where a
text model's class reads a whole model's folder.
"""

from functools import cache, wraps
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto import auto_factory

from attnc.integrations import KEY, has_spec, model_spec

_PART = "text_config"


@cache
def watch() -> None:
    base: Any = PreTrainedConfig
    factory: Any = auto_factory
    find, read = factory._get_model_class, base.get_config_dict.__func__

    @wraps(find)
    def found(config: Any, *args: Any, **keywords: Any) -> Any:
        kind, part = find(config, *args, **keywords), getattr(config, _PART, None)
        if has_spec(config) and getattr(kind, "config_class", None) is type(part):
            setattr(part, KEY, model_spec.spec_of(config, part))
        return kind

    @wraps(read)
    def settings_of(kind: Any, *args: Any, **keywords: Any) -> Any:
        whole, unused = read(kind, *args, **keywords)
        if whole.get(KEY) is not None and isinstance(part := whole.get(_PART), dict):
            is_part = kind.base_config_key == _PART or kind.model_type == part.get("model_type")
            if is_part and part.get(KEY) is None:
                part[KEY] = whole[KEY]
        return whole, unused

    factory._get_model_class, base.get_config_dict = found, classmethod(settings_of)

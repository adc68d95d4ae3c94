"""Stops a model that would run without attnc, or without its `attnc_spec`.

transformers takes any registered name for any model, so four methods of `PreTrainedModel` are
wrapped.
"""

import inspect
from functools import cache, partial, wraps
from typing import Any, NoReturn

from transformers import PreTrainedModel

from attnc.integrations import KEY, model_spec
from attnc.integrations.layers import unsupported
from attnc.integrations.transformers.layers import configs_of, dispatches, introduce, text_config


@cache
def watch(name: str) -> None:
    base: Any = PreTrainedModel
    post_init, choose = base.post_init, base.set_attn_implementation
    accept = base.get_correct_attn_implementation

    @wraps(accept)
    def accepted(model: Any, *args: Any, **keywords: Any) -> Any:
        """Some models look the name up among classes of their own as they build their layers."""
        found, module = accept(model, *args, **keywords), inspect.getmodule(type(model))
        for label, classes in vars(module).items() if module and found == name else ():
            if label.endswith("_ATTENTION_CLASSES") and isinstance(classes, dict):
                classes[name] = partial(_refuse, type(model))
        return found

    @wraps(post_init)
    def built(model: Any) -> None:
        post_init(model)
        introduce(model)
        if model.config._attn_implementation == name and not _is_a_part(model):
            _require_dispatch(model, name)
            if (text := model_spec.spec_of(model.config, text_config(model))) is not None:
                model_spec.read(text)
                _require_spec_runs(model, name)

    @wraps(choose)
    def chosen(model: Any, attn_implementation: Any, *args: Any, **keywords: Any) -> None:
        is_by_part = isinstance(attn_implementation, dict)
        is_ours = name == (attn_implementation.get("") if is_by_part else attn_implementation)
        if is_ours:
            _require_dispatch(model, name if is_by_part else None)
        choose(model, attn_implementation, *args, **keywords)
        if is_ours and model.config._attn_implementation != name:
            remedy = f'load it with attn_implementation="{name}"'
            raise unsupported(f"a change of attention in `{type(model).__name__}`", remedy)
        introduce(model)  # it may have been built before `register`

    def called(model: Any, /, *args: Any, **keywords: Any) -> Any:
        if model_spec.spec_of(model.config, *configs_of(model)) is not None:
            _require_spec_runs(model, name)
        return super(base, model).__call__(*args, **keywords)

    base.post_init, base.set_attn_implementation, base.__call__ = built, chosen, called
    base.get_correct_attn_implementation = accepted


def _require_spec_runs(model: Any, name: str) -> None:
    if (found := text_config(model)._attn_implementation) != name:
        raise model_spec.without_attnc(f"`{found}`", f'load it with attn_implementation="{name}"')
    if not any(config is model.config for config in configs_of(model)):
        what = f"`{KEY}` in `{type(model).__name__}`, where no text layer reads the model's config"
        raise unsupported(what, "set the key in the config that the model was built with")


def _is_a_part(model: Any) -> bool:
    """Whether another model is building it. A part, such as a codec, may have no attention."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
    return False


def _require_dispatch(model: Any, name: str | None) -> None:
    text, parts = text_config(model), list(model.modules())
    has_text_part = text is not model.config and name in (None, text._attn_implementation)
    if has_text_part and any(getattr(part, "config", None) is text for part in parts):
        parts = next(x for x in parts if getattr(x, "config", None) is text).modules()
    if not any(map(dispatches, parts)):
        _refuse(type(model))


def _refuse(kind: type, /, *args: Any, **keywords: Any) -> NoReturn:
    what = f"`{kind.__name__}`, whose attention, if it has any, is code of its own"
    raise unsupported(what, "use another attn_implementation")

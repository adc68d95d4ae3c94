"""Whole models: those that would run without attnc are stopped, and layers learn their spec.

transformers takes any registered name for any model, and shows an attention function only its own
layer. So four methods of `PreTrainedModel` are wrapped.
"""

import ctypes
import inspect
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from attnc.integrations import KEY, model_spec
from attnc.integrations.layers import unsupported

# On a model, the text that its layers were given. On a layer, that text and its `layer_index`.
_GIVEN, LAYER_SPEC = "_attnc_given", "_attnc_spec"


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
        if model.config._attn_implementation == name and not _is_a_part(model):
            _require_dispatch(model, name)
            _give_spec(model)

    @wraps(choose)
    def chosen(model: Any, attn_implementation: Any, *args: Any, **keywords: Any) -> None:
        if attn_implementation == name:
            _require_dispatch(model, None)
        choose(model, attn_implementation, *args, **keywords)
        if attn_implementation == name != model.config._attn_implementation:
            remedy = f'load it with attn_implementation="{name}"'
            raise unsupported(f"a change of attention in `{type(model).__name__}`", remedy)

    def called(model: Any, /, *args: Any, **keywords: Any) -> Any:
        text = getattr(model.config, KEY, None)
        if text is not None and (found := _text_config(model)._attn_implementation) != name:
            remedy = f'load it with attn_implementation="{name}"'
            raise model_spec.without_attnc(f"`{found}`", remedy)
        if text is not None or hasattr(model, _GIVEN):
            # The text is an argument so that a compiled graph holds for that text alone.
            _refresh(id(model), text)
        return super(base, model).__call__(*args, **keywords)

    base.post_init, base.set_attn_implementation, base.__call__ = built, chosen, called
    base.get_correct_attn_implementation = accepted


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refresh(address: int, text: object) -> bool:
    """torch.compile runs this as it starts to trace, before it has looked at any layer.

    torch 2.11 cannot pass it a module. The caller holds the model, so its `id` is valid.
    """
    model = ctypes.cast(address, ctypes.py_object).value
    if is_new := text != vars(model).get(_GIVEN):
        _give_spec(model)
    return is_new


def _is_a_part(model: Any) -> bool:
    """Whether another model is building it. A part, such as a codec, may have no attention."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
    return False


def _text_config(model: Any) -> Any:
    try:
        return model.config.get_text_config()
    except ValueError:  # it has several
        return model.config


def _text_layers(model: Any) -> list[tuple[str, Module]]:
    """Those that ask transformers for an attention function. Each may have a config of its own."""
    text = _text_config(model)
    asking = [(n, x) for n, x in model.named_modules() if _dispatches(x)]
    return [(n, x) for n, x in asking if type(getattr(x, "config", text)) is type(text)]


def _require_dispatch(model: Any, name: str | None) -> None:
    text, parts = _text_config(model), list(model.modules())
    has_text_part = text is not model.config and name in (None, text._attn_implementation)
    if has_text_part and any(getattr(part, "config", None) is text for part in parts):
        parts = next(x for x in parts if getattr(x, "config", None) is text).modules()
    if not any(map(_dispatches, parts)):
        _refuse(type(model))


def _refuse(kind: type, /, *args: Any, **keywords: Any) -> NoReturn:
    what = f"`{kind.__name__}`, whose attention, if it has any, is code of its own"
    raise unsupported(what, "use another attn_implementation")


def _dispatches(module: Any) -> bool:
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


def _give_spec(model: Any) -> None:
    text, layers = model_spec.spec_of(model.config, _text_config(model)), _text_layers(model)
    if text is not None:
        model_spec.read(text)
        if not layers:
            raise unsupported(f"`{KEY}` in `{type(model).__name__}`", "it has no text layer for it")
    if text is None and getattr(model, _GIVEN, None) is None:
        return
    for name, layer in layers:
        index = getattr(layer, "layer_idx", None)
        index = index if isinstance(index, int) else model_spec.index_in(name)
        setattr(layer, LAYER_SPEC, None if text is None else (text, index))
    setattr(model, _GIVEN, getattr(model.config, KEY, None))

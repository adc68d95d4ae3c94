"""The attention backend `attnc` for SGLang, which finds `register` by its entry point."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from attnc.integrations import has_spec

NAME = "attnc"


def register() -> None:
    """Every SGLang process calls this, whichever backend it uses, so it imports no kernel."""
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention import attention_registry as registry

    if NAME in registry.ATTENTION_BACKENDS:
        return
    for name, make in list(registry.ATTENTION_BACKENDS.items()):
        registry.register_attention_backend(name)(_without_specs(name, make))
    registry.register_attention_backend(NAME)(_make)
    add_attention_backend_choices([NAME])


def _make(runner: Any) -> Any:
    from attnc.integrations.sglang.backend import AttncBackend

    return AttncBackend(runner)


def _without_specs(name: str, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(make)
    def checked(runner: Any) -> Any:
        if has_spec(runner.model_config.hf_config, runner.model_config.hf_text_config):
            from attnc.integrations.model_spec import without_attnc

            raise without_attnc(f"`{name}`", f"pass --attention-backend {NAME}")
        return make(runner)

    return checked

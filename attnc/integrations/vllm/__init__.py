"""The attention backend `ATTNC` for vLLM, which finds `register` by its entry point."""

import logging
from functools import wraps
from typing import Any

from attnc.integrations.vllm import mla

NAME = "ATTNC"
REMEDY = f"pass --attention-backend {NAME}"
BACKEND = "attnc.integrations.vllm.backend.AttncBackend"


def register() -> Any:
    """Add the backend to vLLM's list, and return its entry there.

    Every vLLM process calls this, whichever backend it uses. So it imports no kernel, changes
    nothing for a model with no `attnc_spec`, and does not stop a vLLM that is too old for it.
    """
    try:
        from vllm.v1.attention.backends import registry

        backends = registry.AttentionBackendEnum
        takes_names = hasattr(backends, "register")
    except ImportError:
        takes_names = False
    if not takes_names:
        logging.getLogger(__name__).warning("The %s backend needs vLLM 0.35.", NAME)
        return None
    if NAME not in backends.__members__:
        registry.register_backend(NAME, BACKEND)
        # A spawned engine unpickles its config, which holds this entry, before it loads plugins.
        backends[NAME].__reduce_ex__ = lambda protocol: (register, ())
        _watch_configs()
        mla.stand_in_for(NAME)
    return backends[NAME]


def _watch_configs() -> None:
    """vLLM has no hook through which a plugin could see a model that another backend is given."""
    from vllm.config import VllmConfig

    finish = VllmConfig.__post_init__

    @wraps(finish)
    def finished(config: Any) -> None:
        finish(config)
        model = config.model_config
        configs = () if model is None else (model.hf_config, model.hf_text_config)
        if any(getattr(each, "attnc_spec", None) is not None for each in configs):
            _require_backend(config, configs)
        if model is not None and getattr(config.attention_config.backend, "name", "") == NAME:
            mla.refuse_own_backends(model.hf_text_config.model_type)

    VllmConfig.__post_init__ = finished


def _require_backend(config: Any, configs: tuple[Any, ...]) -> None:
    from vllm.platforms import current_platform

    from attnc.integrations import model_spec

    model_spec.read(model_spec.spec_of(*configs) or "")
    chosen = config.attention_config.backend
    if current_platform.is_cpu():
        raise model_spec.without_attnc("vLLM's CPU platform", "use a GPU or transformers")
    if chosen is None or chosen.name != NAME:
        found = "vLLM's default backend" if chosen is None else f"`{chosen.name}`"
        raise model_spec.without_attnc(found, REMEDY)

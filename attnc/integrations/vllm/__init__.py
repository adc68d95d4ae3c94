"""The attention backend `ATTNC` for vLLM, which finds `register` by its entry point."""

import logging
from typing import Any

from attnc.integrations.vllm import mla

NAME = "ATTNC"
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
        from attnc.integrations.vllm import guards

        registry.register_backend(NAME, BACKEND)
        # A spawned engine unpickles its config, which holds this entry, before it loads plugins.
        backends[NAME].__reduce_ex__ = lambda protocol: (register, ())
        guards.watch(NAME)
        mla.stand_in_for(NAME)
    return backends[NAME]

"""Multi-head latent attention, dense and sparse, which vLLM wants as backends of their own."""

from functools import wraps
from typing import Any

DENSE, SPARSE = "ATTNC_MLA", "ATTNC_MLA_SPARSE"
_CLASSES = {DENSE: "LatentBackend", SPARSE: "SparseBackend"}


def refuse_own_backends(model_type: str) -> None:
    """These models pick their classes from vLLM's names, and take any other for the default."""
    if model_type.startswith("deepseek_v4"):
        from attnc.integrations.layers import unsupported

        raise unsupported(f"`{model_type}` in vLLM", "leave out --attention-backend")


def stand_in_for(name: str) -> None:
    """Gives the latent layers of a model that asks for the backend `name` to these two."""
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    choose = selector._cached_get_attn_backend

    @wraps(choose, ("__name__", "__doc__", "cache_clear"))
    def chosen(backend: Any, attn_selector_config: Any, *more: Any, **others: Any) -> Any:
        if backend is not None and backend.name == name and attn_selector_config.use_mla:
            own = SPARSE if attn_selector_config.use_sparse else DENSE
            if own not in AttentionBackendEnum.__members__:
                register_backend(own, f"{__name__}.backends.{_CLASSES[own]}")
            backend = AttentionBackendEnum[own]
        return choose(backend, attn_selector_config, *more, **others)

    selector._cached_get_attn_backend = chosen

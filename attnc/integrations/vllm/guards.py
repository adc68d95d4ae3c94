"""Stops a model that would run without its `attnc_spec`.

vLLM has no hook through which a plugin sees a model that another backend is given. So two of its
functions are wrapped. A model with no spec imports nothing more.
"""

from functools import wraps
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from attnc.integrations import KEY, has_spec
from attnc.integrations.vllm import mla


def watch(name: str) -> None:
    """`name` is the backend's."""
    finish, fit_blocks = VllmConfig.__post_init__, current_platform.update_block_size_for_backend

    @wraps(finish)
    def finished(config: Any) -> None:
        finish(config)
        if (model := config.model_config) is None:
            return
        if has_spec(model.hf_config, model.hf_text_config):
            _hand_to_text_part(model)
            _require_backend(config.attention_config.backend, name)
        if getattr(config.attention_config.backend, "name", "") == name:
            mla.refuse_own_backends(model.hf_text_config.model_type)

    @wraps(fit_blocks)
    def loaded(config: Any) -> None:
        """Each worker calls this once it has made its layers."""
        model = config.model_config
        if model is not None and has_spec(model.hf_config, model.hf_text_config):
            _require_layers(config, name)
        fit_blocks(config)

    VllmConfig.__post_init__, current_platform.update_block_size_for_backend = finished, loaded


def _hand_to_text_part(model: Any) -> None:
    """vLLM builds the text part of a multimodal model with only that part's config."""
    from attnc.integrations import model_spec

    text = model_spec.spec_of(model.hf_config, model.hf_text_config)
    assert text is not None
    model_spec.read(text)
    setattr(model.hf_text_config, KEY, text)


def _require_backend(chosen: Any, name: str) -> None:
    if current_platform.is_cpu():
        raise _ignored_by("vLLM's CPU platform", "use a GPU or transformers")
    if chosen is None or chosen.name != name:
        found = "vLLM's default backend" if chosen is None else f"`{chosen.name}`"
        raise _ignored_by(found, f"pass --attention-backend {name}")


def _require_layers(config: Any, name: str) -> None:
    """A model, or `backend_per_kind`, may give layers another backend, or code of their own."""
    are_ours = []
    for place, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_attn_backend") and not getattr(layer, "is_draft_layer", False):
            found = layer.get_attn_backend().get_name()
            are_ours.append(found.startswith(name))
            # Recurrent layers and an indexer's cache have backends too, but no `impl`.
            if hasattr(layer, "impl") and not are_ours[-1]:
                raise _ignored_by(f"`{found}` in `{place}`", f"give that layer the backend {name}")
    # A stage of a pipeline may have only recurrent layers.
    if are_ours and not any(are_ours) and config.parallel_config.pipeline_parallel_size == 1:
        raise _ignored_by("its layers in vLLM", "use transformers")


def _ignored_by(what: str, remedy: str) -> Exception:
    from attnc.integrations.model_spec import without_attnc

    return without_attnc(what, remedy)

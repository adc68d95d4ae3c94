"""attnc's kernels inside other programs. Each subpackage needs its program installed."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use

KEY = "attnc_spec"


def has_spec(*configs: object) -> bool:
    """For the engines' plugins, which load the compiler only for a model that needs it."""
    return any(getattr(each, KEY, None) is not None for each in configs)


if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, {}, ("sglang", "transformers", "vllm"))

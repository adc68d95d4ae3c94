"""attnc's kernels inside other programs. Each subpackage needs its program installed."""

from importlib import import_module
from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ("transformers", "vllm"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")

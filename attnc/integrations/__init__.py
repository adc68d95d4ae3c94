"""attnc's kernels inside other programs. Each subpackage needs its program installed."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, {}, ("sglang", "transformers", "vllm"))

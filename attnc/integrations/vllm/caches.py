"""What each `--kv-cache-dtype` is to attnc: its format, its size, and where its rows lie."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from attnc.integrations.layers import unsupported

PLAIN = ("auto", "float16", "bfloat16")
FP8 = ("fp8", "fp8_e4m3")
# Each row has its own scale, of 4 bytes, and the layer's are not applied.
_BY_ROW = ("int8_per_token_head", "fp8_per_token_head")
KV_CACHE_DTYPES = (*PLAIN, *FP8, "fp8_e5m2", *_BY_ROW, "nvfp4")


def sized(spec: Any) -> Any:
    """vLLM counts an element for each channel, unless the backend says otherwise."""
    if spec.state_content_bytes is not None:
        return spec
    widths = spec.head_size, spec.head_size_v
    if spec.kv_quant_mode.is_per_token_head:
        return replace(spec, state_content_bytes=sum(width + 4 for width in widths))
    if spec.kv_quant_mode.is_nvfp4:
        return replace(spec, state_content_bytes=sum(map(_nvfp4_bytes, widths)))
    return spec


class Cache:
    """vLLM gives a layer's as `[blocks, kv_heads, block_size, K then V]`, lying in any order."""

    def __init__(self, name: str, head_size: int) -> None:
        if name not in KV_CACHE_DTYPES:
            choices = ", ".join(KV_CACHE_DTYPES)
            raise unsupported(f"`kv_cache_dtype={name}`", f"use one of: {choices}")
        self.format = None if name in PLAIN else name
        if name in FP8:
            is_amd = current_platform.fp8_dtype() == torch.float8_e4m3fnuz
            self.format = "fp8_e4m3fnuz" if is_amd else "fp8_e4m3"
        self._key_row = _nvfp4_bytes(head_size) if name == "nvfp4" else head_size
        self._key_row += 4 * (name in _BY_ROW)

    def halves(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of its keys and its values, as `[blocks, block_size, kv_heads, row]`."""
        if self.format is not None:
            cache = cache.view(torch.uint8)
        if self.format == "nvfp4":
            return self._planes(cache)
        keys, values = cache.transpose(1, 2).tensor_split([self._key_row], 3)
        return keys, values

    def scales(self, layer: Any) -> dict[str, Tensor]:
        """A checkpoint may bring scales, which not every cache applies."""
        if self.format is None or self.format in _BY_ROW:
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _planes(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A planar page is one run of bytes, so a block holds all its keys and then its values."""
        blocks, heads, page, row = cache.shape
        if not (cache[0].is_contiguous() or cache[0].transpose(0, 1).is_contiguous()):
            raise unsupported("an `nvfp4` cache whose blocks have gaps", "use the layout LBNHC")
        whole = cache.as_strided((blocks, page * heads * row), (cache.stride(0), 1))
        keys, values = whole.tensor_split([page * heads * self._key_row], 1)
        return keys.view(blocks, page, heads, -1), values.view(blocks, page, heads, -1)


def _nvfp4_bytes(width: int) -> int:
    return width // 2 + width // 16

"""DeepSeek's two caches of bytes, which hold their own scales."""

import torch
from torch import Tensor

from attnc.dsl.ir import E4M3_MAX, LEAST_MAGNITUDE, MLA_RECORD, SCALE_BYTES, DType, Variant


def read(variant: Variant, cache: Tensor, pages: Tensor, offsets: Tensor) -> Tensor:
    """The keys at those places of a cache [pages, page, 1, bytes]: float64 [keys, 1, head_dim]."""
    codes, scales, *rotary = (part[pages, offsets] for part in parts(variant, cache))
    runs = codes.view(torch.float8_e4m3fn).double().unflatten(-1, (scales.shape[-1], -1))
    scaled = (runs * scales.double()[..., None]).flatten(-2)
    return torch.cat([scaled, *(part.double() for part in rotary)], -1)[:, None]


def write(variant: Variant, cache: Tensor, pages: Tensor, offsets: Tensor, keys: Tensor) -> None:
    """Quantise `keys`, f32 [keys, 1, head_dim], to those places."""
    codes, scales, *rotary = parts(variant, cache)
    width = codes.shape[-1]
    runs = keys[:, 0, :width].unflatten(-1, (scales.shape[-1], -1))
    largest = runs.abs().amax(-1).clamp(min=LEAST_MAGNITUDE)
    # By a tensor: on a GPU, torch divides by a number as a product with its reciprocal.
    scale = largest / torch.full_like(largest, E4M3_MAX)
    stored = (runs / scale[..., None]).flatten(-2).clamp(-E4M3_MAX, E4M3_MAX)
    codes[pages, offsets] = stored.to(torch.float8_e4m3fn).view(torch.uint8)
    scales[pages, offsets] = scale
    for part in rotary:
        part[pages, offsets] = keys[:, 0, width:].bfloat16()


def parts(variant: Variant, cache: Tensor) -> tuple[Tensor, ...]:
    """Views [pages, page, n] of the e4m3 codes as bytes, their scales, and any bf16 channels."""
    cache = cache.view(torch.uint8)[:, :, 0]
    if variant.kv_dtype is DType.FP8_DS_MLA:
        return (
            cache[..., : MLA_RECORD.scaled],
            cache[..., MLA_RECORD.scales_at : MLA_RECORD.rotary_at].view(torch.float32),
            cache[..., MLA_RECORD.rotary_at :].view(torch.bfloat16),
        )
    page, width = variant.page, variant.head_dim
    whole = cache.view(len(cache), page * (width + SCALE_BYTES))
    codes, scales = whole[:, : page * width], whole[:, page * width :].view(torch.float32)
    return codes.unflatten(1, (page, width)), scales[..., None]

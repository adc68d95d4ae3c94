"""The operations around attention: writing the cache, merging parts, and finding slots."""

import math

import torch
from torch import Tensor

from attnc.dsl.ir import INT_MAX, Format, Layout, Variant
from attnc.dsl.reference import formats

Scale = Tensor | float | None


def head_scales(scale: Scale, device: torch.device) -> Tensor:
    """f32 [kv_heads, 1] or [1, 1], to multiply [..., kv_heads, dim]."""
    given = 1.0 if scale is None else scale
    return torch.as_tensor(given, dtype=torch.float32, device=device).reshape(-1, 1)


def unfused(
    variant: Variant, k_cache: Tensor, v_cache: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A call's caches as `layout = split` has them: views [..., kv_heads, dim], with no padding."""
    if not variant.fused:
        return k_cache, v_cache
    *outer, words, packing, lanes = k_cache.shape
    # Not `flatten`, which may copy, and so lose what is written to its result.
    rows = k_cache.view(*outer, words * packing, lanes)
    if variant.layout is Layout.INTERLEAVED:
        keys, values = rows[..., 0::2, :], rows[..., 1::2, :]
    else:
        keys, values = rows, rows[..., variant.head_dim :]
    heads = variant.kv_heads
    return keys[..., :heads, : variant.head_dim], values[..., :heads, : variant.value_dim]


def append(
    variant: Variant,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> tuple[Tensor, Tensor | None]:
    """Stores `x / scale` in place, or 0 for a scale of 0. A latent cache has no `v_scale`."""
    keys, values = unfused(variant, k_cache, v_cache)
    _store(variant.formats.get("k"), k, keys, slots, k_scale)
    if not variant.latent:
        assert v is not None and values is not None
        _store(variant.formats.get("v"), v, values, slots, v_scale)
    return k_cache, v_cache


def _store(format: Format | None, x: Tensor, cache: Tensor, slots: Tensor, scale: Scale) -> None:
    if cache.dim() == 3:
        cache = formats.as_pages(format, cache)
    pages, page = cache.shape[:2]
    slots = slots[: len(x)].long()
    rows = ((slots >= 0) & (slots < pages * page)).nonzero()[:, 0]
    scales = head_scales(scale, x.device)
    stored = torch.where(scales == 0, 0.0, x[rows].float() / scales)
    if format:
        formats.write(format, cache, slots[rows] // page, slots[rows] % page, stored)
        return
    if cache.dtype == torch.float8_e4m3fn:
        largest = torch.finfo(cache.dtype).max
        stored = stored.clamp(-largest, largest)
    cache[slots[rows] // page, slots[rows] % page] = stored.to(cache.dtype)


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Two parts of a softmax as one: float64 out [tokens, heads, dim], lse [heads, tokens]."""
    outs = torch.stack([out_a.double(), out_b.double()])
    lses = torch.stack([lse_a.double(), lse_b.double()])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    weighted = lses.softmax(0).mT[..., None] * outs
    return weighted.masked_fill(empty.mT[..., None], 0.0).sum(0), lses.logsumexp(0)


def to_slots(picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int) -> Tensor:
    """Positions [tokens, ...] within each row's request, as i32 slots; -1 where there is none."""
    requests, width = block_table.shape
    positions = picks.long()
    request = request_of_row.long().reshape(-1, *[1] * (picks.dim() - 1)).expand_as(positions)
    listed = (request >= 0) & (request < requests) & (positions >= 0) & (positions < width * page)
    page_ids = torch.full_like(positions, -1)
    page_ids[listed] = block_table[request[listed], positions[listed] // page].long()
    slots = page_ids * page + positions % page
    return torch.where((page_ids >= 0) & (slots <= INT_MAX), slots, -1).int()


def rounded_queries(q: Tensor) -> Tensor:
    """As products of e4m3 take them, in float64. Each row is rounded over the power of two that
    brings its peak into [128, 256).
    """
    peak = q.abs().amax(-1, keepdim=True).float().clamp(min=2.0**-119)
    size = (peak.view(torch.int32) & 0x7F800000).view(torch.float32).double() / 128
    return (q.double() / size).float().to(torch.float8_e4m3fn).double() * size

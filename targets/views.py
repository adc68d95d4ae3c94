"""A cache, or a dense call's tensors, as kernels take them, whatever their layout."""

from typing import Any

import torch
from torch import Tensor

from attnc.dsl.ir import Layout, Variant

# A shape and its strides.
Strided = tuple[tuple[int, ...], tuple[int, ...]]


def unfused(variant: Variant, k_cache: Tensor, v_cache: Tensor | None) -> dict[str, Tensor]:
    """Each cache by its argument's name, as [..., KV heads, channels] with no copy."""
    keys, values = k_cache, v_cache
    if variant.fused:
        (_, words, packing, lanes), heads = variant.cache_shape, variant.kv_heads
        rows = k_cache.view(*k_cache.shape[:-3], words * packing, lanes)  # raises rather than copy
        if variant.layout is Layout.CONCAT:
            keys, values = rows[..., :heads, :], rows[..., :heads, variant.head_dim :]
        else:
            keys, values = rows[..., 0 : 2 * heads : 2, :], rows[..., 1 : 2 * heads : 2, :]
    return {"k_cache": keys} if values is None else {"k_cache": keys, "v_cache": values}


def cache_views(variant: Variant, k_cache: Tensor, v_cache: Tensor | None) -> dict[str, Tensor]:
    """With four axes. Unpaged, the first counts rows but has a stride of 0: all are one page's."""
    return {
        name: x if x.ndim == 4 else x.as_strided((len(x), 1, *x.shape[1:]), (0, *x.stride()))
        for name, x in unfused(variant, k_cache, v_cache).items()
    }


def dense_arguments(q: Tensor, k: Tensor, v: Tensor | None) -> dict[str, Any]:
    """What the argument table has for a dense call's tensors."""
    requests, _, q_len, _ = q.shape
    tensors = {"q": q, "k_cache": k, "v_cache": v}
    counts = {"requests": requests, "tokens": requests * q_len, "max_q_len": q_len}
    counts |= {"cu_q_lens": q_len, "kv_lens": k.shape[2]}
    return counts | {name: x.transpose(1, 2) for name, x in tensors.items() if x is not None}


def dense_layouts(variant: Variant, batch: int, q_len: int) -> tuple[Strided, Strided]:
    """Of a dense call's `out` and `lse`, which lie in memory as the packed call's do."""
    heads, width = variant.heads, variant.value_dim
    out = (batch, heads, q_len, width), (q_len * heads * width, width, heads * width, 1)
    return out, ((batch, heads, q_len), (q_len, batch * q_len, 1))


def dense_results(variant: Variant, q: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = dense_layouts(variant, q.shape[0], q.shape[2])
    return q.new_empty_strided(*out), q.new_empty_strided(*lse, dtype=torch.float32)

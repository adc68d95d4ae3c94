"""A cache as kernels take it, whatever its layout."""

from torch import Tensor

from attnc.dsl.ir import Layout, Variant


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

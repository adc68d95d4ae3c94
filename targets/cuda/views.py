"""A cache as kernels take it, whatever its layout."""

from torch import Tensor

from attnc.dsl.ir import Layout, Variant


def cache_views(variant: Variant, k_cache: Tensor, v_cache: Tensor | None) -> dict[str, Tensor]:
    """Each by its argument's name, as [pages, slots, KV heads, channels] with no copy.

    Unpaged, the first axis counts rows but has a stride of 0, and a row is a slot of one page.
    """
    keys, values = k_cache, v_cache
    if variant.fused:
        rows, heads, width = k_cache.flatten(-3, -2), variant.kv_heads, variant.head_dim
        if variant.layout is Layout.CONCAT:
            keys, values = rows[..., :heads, :], rows[..., :heads, width:]
        else:
            keys, values = rows[..., 0 : 2 * heads : 2, :], rows[..., 1 : 2 * heads : 2, :]
    caches = {"k_cache": keys} if values is None else {"k_cache": keys, "v_cache": values}
    return {name: x if x.ndim == 4 else _as_one_page(x) for name, x in caches.items()}


def _as_one_page(rows: Tensor) -> Tensor:
    return rows.as_strided((len(rows), 1, *rows.shape[1:]), (0, *rows.stride()))

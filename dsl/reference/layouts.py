"""Where the keys and the values of a fused cache lie."""

from torch import Tensor

from attnc.dsl.ir import Layout, Variant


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

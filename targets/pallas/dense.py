"""The dense call, as the packed one on unpaged keys.

XLA does the transposes. Under `jax.jit` they cancel those that a model makes of its projections,
and the metadata is constant.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attnc.dsl.ir import Variant


def as_packed(variant: Variant) -> Variant:
    """What the module is generated from. Unpaged, a page only pads an empty cache."""
    return replace(variant, dense=False, page=128) if variant.dense else variant


def attend(
    attention: Callable[..., Any],
    ints: Callable[[list[int]], Any],
    q: Any,
    k: Any,
    v: Any,
    /,
    *,
    return_lse: bool = False,
    **inputs: Any,
) -> Any:
    """For JAX arrays and torch tensors alike. `ints` makes an i32 one of the same library."""
    (batch, heads, q_len, _), kv_len = q.shape, k.shape[2]

    def rows(x: Any) -> Any:
        return x if x is None else x.swapaxes(1, 2).reshape(batch * x.shape[2], *x.shape[1::2])

    offsets, kv_lens = ints([r * q_len for r in range(batch + 1)]), ints([kv_len] * batch)
    inputs.update(kv_starts=ints([r * kv_len for r in range(batch)]), max_q_len=q_len)
    result = attention(
        rows(q), rows(k), rows(v), offsets, kv_lens, None, return_lse=return_lse, **inputs
    )
    out = (result[0] if return_lse else result).reshape(batch, q_len, heads, -1).swapaxes(1, 2)
    return (out, result[1].reshape(heads, batch, q_len).swapaxes(0, 1)) if return_lse else out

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


def _rows(x: Any) -> Any:
    return x if x is None else x.swapaxes(1, 2).reshape(x.shape[0] * x.shape[2], *x.shape[1::2])


def _metadata(ints: Callable[[list[int]], Any], q: Any, k: Any) -> tuple[Any, Any, Any]:
    """`cu_q_lens`, `kv_lens` and `kv_starts`."""
    (batch, _, q_len, _), kv_len = q.shape, k.shape[2]
    offsets = ints([r * q_len for r in range(batch + 1)])
    return offsets, ints([kv_len] * batch), ints([r * kv_len for r in range(batch)])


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
    batch, heads, q_len, _ = q.shape
    offsets, kv_lens, starts = _metadata(ints, q, k)
    inputs.update(kv_starts=starts, max_q_len=q_len, return_lse=return_lse)
    result = attention(*map(_rows, (q, k, v)), offsets, kv_lens, None, **inputs)
    out = (result[0] if return_lse else result).reshape(batch, q_len, heads, -1).swapaxes(1, 2)
    return (out, result[1].reshape(heads, batch, q_len).swapaxes(0, 1)) if return_lse else out


def backward(
    packed: Callable[..., Any],
    ints: Callable[[list[int]], Any],
    q: Any,
    k: Any,
    v: Any,
    results: tuple[Any, Any],
    d_results: tuple[Any, Any],
    wanted: tuple[str, ...],
    /,
    **inputs: Any,
) -> Any:
    """By the packed call's backward pass."""
    offsets, kv_lens, inputs["kv_starts"] = _metadata(ints, q, k)
    pairs = (
        (_rows(out), lse if lse is None else lse.swapaxes(0, 1).reshape(q.shape[1], -1))
        for out, lse in (results, d_results)
    )
    *found, d_inputs = packed(*map(_rows, (q, k, v)), offsets, kv_lens, *pairs, wanted, **inputs)
    shaped = (
        d if d is None else d.reshape(x.shape[0], x.shape[2], *x.shape[1::2]).swapaxes(1, 2)
        for d, x in zip(found, (q, k, v), strict=True)
    )
    return *shaped, d_inputs

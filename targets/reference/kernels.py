"""The reference interpreter behind a target's entry points, rounded to the stored types."""

from typing import Any

import torch
from torch import Tensor

from attnc.dsl import reference
from attnc.dsl.ir import Variant
from attnc.targets.views import dense_results

_OF_THE_CACHE = "kv_starts", "k_scale", "v_scale", "key_range"


class ReferenceKernels:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def plan(self, cu_q_lens: Tensor, kv_lens: Tensor, /, **keywords: Any) -> None:
        """The interpreter splits no work."""

    def attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        /,
        *batch: Any,
        out: Tensor | None = None,
        return_lse: bool = False,
        **keywords: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`plan`, `max_q_len` and `splits` stay among the inputs, where no spec can read them."""
        own = {name: keywords.pop(name, None) for name in _OF_THE_CACHE}
        caches = _decoded(k_cache), _decoded(v_cache)
        exact, lse = reference.attention(self.variant, q, *caches, *batch, **own, inputs=keywords)
        out = _stored(exact, q.dtype, out)
        return (out, _stored(lse, torch.float32, None)) if return_lse else out

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor | None, /, *, return_lse: bool = False, **inputs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        exact, exact_lse = reference.dense(self.variant, q, k, v, inputs=inputs)
        out, lse = dense_results(self.variant, q)
        return (out.copy_(exact), lse.copy_(exact_lse)) if return_lse else out.copy_(exact)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        results: tuple[Tensor, Tensor],
        d_results: tuple[Tensor, Tensor | None],
        wanted: tuple[str, ...],
        deterministic: bool,
        /,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Tensor]]:
        """It finds the results again, unrounded, and always adds in one order."""
        own: dict[str, Any] = {"d_out": d_results[0], "d_lse": d_results[1], "wanted": wanted}
        if self.variant.dense:
            by = reference.dense_gradients(self.variant, q, k, v, **own, inputs=keywords)
        else:
            own |= {name: keywords.pop(name, None) for name in _OF_THE_CACHE}
            batch = keywords.pop("cu_q_lens"), keywords.pop("kv_lens"), None
            by = reference.gradients(self.variant, q, k, v, *batch, **own, inputs=keywords)
        d_v = None if by.v is None else by.v.to(q.dtype)
        inputs = {name: by.inputs[name].float() for name in wanted}
        return by.q.to(q.dtype), by.k.to(q.dtype), d_v, inputs

    def index(self, q: Tensor, k_cache: Tensor, /, *batch: Tensor, **keywords: Any) -> Tensor:
        out, k_scale = keywords.pop("out", None), keywords.pop("k_scale", None)
        arguments = q, _decoded(k_cache), *batch
        picks = reference.index(self.variant, *arguments, k_scale=k_scale, inputs=keywords)
        return _stored(picks, torch.int32, out)

    def append(
        self, k: Tensor, v: Any, k_cache: Tensor, v_cache: Any, *rest: Any, **scales: Any
    ) -> tuple[Tensor, Tensor | None]:
        reference.append(self.variant, k, v, _decoded(k_cache), _decoded(v_cache), *rest, **scales)
        return k_cache, v_cache


class ReferenceSharedKernels:
    def merge_states(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        out: Tensor | None = None,
        lse_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        exact, lse = reference.merge_states(out_a, lse_a, out_b, lse_b)
        return _stored(exact, out_a.dtype, out), _stored(lse, torch.float32, lse_out)

    to_slots = staticmethod(reference.to_slots)


def _decoded(cache: Tensor | None) -> Any:
    """Engines often hold an fp8 cache as bytes."""
    if cache is not None and cache.dtype is torch.uint8:
        return cache.view(torch.float8_e4m3fn)
    return cache


def _stored(exact: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return exact.to(dtype).contiguous() if out is None else out.copy_(exact)

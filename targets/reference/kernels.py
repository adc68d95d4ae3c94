"""The reference interpreter behind a target's entry points, rounded to the stored types."""

from typing import Any

import torch
from torch import Tensor

from attnc.dsl import reference
from attnc.dsl.ir import Variant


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
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor | None,
        /,
        *,
        kv_starts: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        key_range: Tensor | None = None,
        out: Tensor | None = None,
        plan: None = None,
        max_q_len: int | None = None,
        splits: int | None = None,
        return_lse: bool = False,
        **inputs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        exact, lse = reference.attention(
            self.variant,
            q,
            _decoded(k_cache),
            None if v_cache is None else _decoded(v_cache),
            cu_q_lens,
            kv_lens,
            block_table,
            kv_starts=kv_starts,
            k_scale=k_scale,
            v_scale=v_scale,
            key_range=key_range,
            inputs=inputs,
        )
        out = _stored(exact, q.dtype, out)
        return (out, _stored(lse, torch.float32, None)) if return_lse else out

    def index(
        self,
        q: Tensor,
        k_cache: Tensor,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        /,
        *,
        k_scale: Tensor | float | None = None,
        out: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        arguments = q, _decoded(k_cache), cu_q_lens, kv_lens, block_table
        picks = reference.index(self.variant, *arguments, k_scale=k_scale, inputs=inputs)
        return _stored(picks, torch.int32, out)

    def append(
        self,
        k: Tensor,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor | None,
        slots: Tensor,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        values = None if v_cache is None else _decoded(v_cache)
        reference.append(
            self.variant, k, v, _decoded(k_cache), values, slots, k_scale=k_scale, v_scale=v_scale
        )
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

    def to_slots(
        self, picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int
    ) -> Tensor:
        return reference.to_slots(picks, request_of_row, block_table, page)


def _decoded(cache: Tensor) -> Tensor:
    """Engines often hold an fp8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype is torch.uint8 else cache


def _stored(exact: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return exact.to(dtype).contiguous() if out is None else out.copy_(exact)

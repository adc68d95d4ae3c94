"""A compiled variant: checks a call's arguments, then hands them to a target."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnc import dispatch
from attnc.arguments import device_of, flag, integer, wrong
from attnc.dsl.ir import Variant
from attnc.metadata import check_metadata
from attnc.overlap import apart, writable
from attnc.plan import Plan, require_match
from attnc.signature import Signature, batch, paging
from attnc.targets.base import Kernels, Target

_PLAN_KEYWORDS = ("tokens", "max_q_len", "key_range", "splits", "out")
_CALL_KEYWORDS = (
    *("block_table", "kv_starts", "k_scale", "v_scale", "key_range", "out", "plan"),
    *("max_q_len", "splits", "check", "return_lse"),
)


class Op:
    """Attention for one variant. `attnc.load` and `attnc.compile` make it.

    Kernels are built at the first call on each device. A wrong argument raises InputError before
    anything is launched or written.
    """

    def __init__(self, variant: Variant, target: str | Target = dispatch.AUTO) -> None:
        self.variant = variant
        self._named = dispatch.named(target)
        self.target = dispatch.AUTO if self._named is None else self._named.name
        self._signature = Signature(variant)
        self._kernels: dict[torch.device, Kernels] = {}
        self._plan_inputs: dict[torch.device, tuple[str, ...]] = {}

    def __repr__(self) -> str:
        return f"<attnc.Op {self.variant.name} on {self.target}>"

    @overload
    def __call__(
        self, /, *arguments: Tensor | None, return_lse: Literal[True], **keywords: Any
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def __call__(
        self, /, *arguments: Tensor | None, return_lse: Literal[False] = False, **keywords: Any
    ) -> Tensor: ...

    def __call__(  # type: ignore[misc]
        self,
        /,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor | None = None,
        *,
        kv_starts: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        key_range: Tensor | None = None,
        out: Tensor | None = None,
        plan: Plan | None = None,
        max_q_len: int | None = None,
        splits: int | None = None,
        check: bool = False,
        return_lse: bool = False,
        **inputs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`out[tokens, heads, value_dim]`, and with `return_lse` also `lse[heads, tokens]`."""
        signature = self._signature
        device = device_of("q", q)
        tokens = signature.queries(q, device)
        requests = batch(cu_q_lens, kv_lens, key_range, device)
        paged = paging(block_table, kv_starts, requests, device)
        signature.caches(k_cache, v_cache, paged, device)
        if k_scale is not None:
            k_scale = signature.scale("k_scale", k_scale, device)
        if v_scale is not None:
            v_scale = signature.scale("v_scale", v_scale, device)
        if inputs or signature.required:
            signature.inputs(inputs, signature.required, _CALL_KEYWORDS, tokens, requests, device)
        if max_q_len is not None:
            max_q_len = _row_bound(max_q_len)
        if splits is not None:
            splits = signature.splits(splits, tokens)
        if return_lse is not False:
            flag("return_lse", return_lse)
        if out is not None:
            signature.output(out, tokens, device)
            writable("out", out)
            apart("out", out, ("q", q), ("k_cache", k_cache), ("v_cache", v_cache), *inputs.items())
        work = None
        if plan is not None:
            if key_range is None and isinstance(plan, Plan):
                key_range = plan.key_range
            require_match("plan", plan, self, device, tokens, requests, key_range is not None)
            if splits is None or splits == plan.splits:
                work, splits, max_q_len = plan.work, plan.splits, plan.max_q_len
            elif max_q_len is None:
                max_q_len = plan.max_q_len
        if check is not False:
            flag("check", check)
            check_metadata(
                self.variant,
                tokens=tokens,
                cache_size=k_cache.shape[0],
                cu_q_lens=cu_q_lens,
                kv_lens=kv_lens,
                block_table=block_table,
                kv_starts=kv_starts,
                key_range=key_range,
                max_q_len=max_q_len,
                inputs=inputs,
            )
            if plan is not None:
                plan.require_fresh(_lengths(cu_q_lens, kv_lens, key_range) | inputs)

        kernels = self._kernels.get(device) or self._build(device)
        if not tokens or not requests:
            return self._padding(q, out, return_lse)
        return kernels.attention(
            q,
            k_cache,
            v_cache,
            cu_q_lens,
            kv_lens,
            block_table,
            kv_starts=kv_starts,
            k_scale=k_scale,
            v_scale=v_scale,
            key_range=key_range,
            out=out,
            plan=work,
            max_q_len=max_q_len,
            splits=splits,
            return_lse=return_lse,
            **inputs,
        )

    def plan(
        self,
        /,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        *,
        tokens: int,
        max_q_len: int | None = None,
        key_range: Tensor | None = None,
        splits: int | None = None,
        out: Plan | None = None,
        **inputs: Any,
    ) -> Plan:
        """Plan a step once for all its layers. Of the inputs it needs only those that bound the
        mask. `out` is refreshed in place, so calls captured with it stay valid.
        """
        device = device_of("cu_q_lens", cu_q_lens)
        requests = batch(cu_q_lens, kv_lens, key_range, device)
        tokens = integer("tokens", tokens, 0)
        if max_q_len is not None:
            max_q_len = _row_bound(max_q_len)
        if splits is not None:
            splits = self._signature.splits(splits, tokens)
        needed = self._plan_inputs.get(device)
        if needed is None:
            needed = self._plan_inputs[device] = self._target_on(device).plan_inputs(self.variant)
        self._signature.inputs(inputs, needed, _PLAN_KEYWORDS, tokens, requests, device)
        inputs = {name: inputs[name] for name in needed}
        has_key_range = key_range is not None
        if out is None:
            out = Plan(self, device, tokens, requests, max_q_len, splits, has_key_range)
        else:
            require_match("out", out, self, device, tokens, requests, has_key_range)
            if (out.max_q_len, out.splits) != (max_q_len, splits):
                raise wrong(
                    "out",
                    f"a plan for max_q_len={max_q_len} and splits={splits}",
                    f"one for max_q_len={out.max_q_len} and splits={out.splits}",
                )

        kernels = self._kernels.get(device) or self._build(device)
        if tokens and requests:
            out.work = kernels.plan(
                cu_q_lens,
                kv_lens,
                tokens=tokens,
                max_q_len=max_q_len,
                key_range=key_range,
                splits=splits,
                out=out.work,
                **inputs,
            )
        out.remember(_lengths(cu_q_lens, kv_lens, key_range) | inputs)
        return out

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
        """Store `k[i] / k_scale` and `v[i] / v_scale` at `slots[i]`, in place."""
        signature = self._signature
        device = device_of("k", k)
        count = signature.new_tokens(k, v, slots, device)
        signature.caches(k_cache, v_cache, True, device)
        writable("k_cache", k_cache)
        if v_cache is not None:
            writable("v_cache", v_cache)
            apart("v_cache", v_cache, ("k_cache", k_cache))
        if k_scale is not None:
            k_scale = signature.scale("k_scale", k_scale, device)
        if v_scale is not None:
            v_scale = signature.scale("v_scale", v_scale, device)
        kernels = self._kernels.get(device) or self._build(device)
        if count:
            kernels.append(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        return k_cache, v_cache

    def _target_on(self, device: torch.device) -> Target:
        return self._named or dispatch.fastest(device)

    def _build(self, device: torch.device) -> Kernels:
        kernels = self._kernels[device] = self._target_on(device).kernels(self.variant, device)
        return kernels

    def _padding(
        self, q: Tensor, out: Tensor | None, return_lse: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With no requests every row is padding."""
        tokens, heads, _ = q.shape
        out = q.new_zeros(tokens, heads, self.variant.value_dim) if out is None else out.zero_()
        if return_lse:
            return out, q.new_full((heads, tokens), -math.inf, dtype=torch.float32)
        return out


def _row_bound(max_q_len: object) -> int:
    """0 is a true bound for a batch with no rows, but no launch is that lean."""
    return integer("max_q_len", max_q_len, 0) or 1


def _lengths(cu_q_lens: Tensor, kv_lens: Tensor, key_range: Tensor | None) -> dict[str, object]:
    return {"cu_q_lens": cu_q_lens, "kv_lens": kv_lens, "key_range": key_range}

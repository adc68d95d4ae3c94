"""A compiled variant: checks a call's arguments, then hands them to a target."""

import math
from collections.abc import Callable
from typing import Any, Literal, overload

from attnc.call import dispatch
from attnc.call.arrays import DTYPE_NAMES, Array, Arrays, arrays_of
from attnc.call.metadata import check_metadata
from attnc.call.plan import Plan, require_match
from attnc.call.signature import Signature, batch, paging
from attnc.call.torch.forms import Forms
from attnc.call.torch.overlap import apart, writable
from attnc.call.tracing import is_traced, target_key
from attnc.call.wording import flag, integer, wrong
from attnc.dsl.ir import SCALE_BYTES, Variant
from attnc.targets.base import Kernels, Target

_PLAN_KEYWORDS = ("tokens", "max_q_len", "key_range", "splits", "out")
_CALL_KEYWORDS = (
    *("block_table", "kv_starts", "k_scale", "v_scale", "key_range", "out", "plan"),
    *("max_q_len", "splits", "check", "return_lse"),
)


class Op:
    """Attention for one variant. `attnc.load` and `attnc.compile` make it.

    A call takes torch tensors or JAX arrays. Kernels are built at the first call on each device. A
    wrong argument raises InputError before anything is launched or written.
    """

    _indexes = False

    def __init__(self, variant: Variant, target: str | Target = dispatch.AUTO) -> None:
        if variant.is_indexer != self._indexes:
            right = "attnc.Indexer" if variant.is_indexer else "attnc.Op"
            raise wrong("variant", "a block of this class's kind", variant.name, f"use {right}")
        self.variant = variant
        self._named = dispatch.named(target)
        self.target = dispatch.AUTO if self._named is None else self._named.name
        # The `spec` and `target` arguments of `torch.ops.attnc`.
        self.identity = variant.listing, target_key(target)
        self._signature = Signature(variant)
        self._kernels: dict[Arrays, Kernels] = {}
        # A form of call gives its arrays, tokens, requests and entry point.
        self._forms = Forms[tuple[Arrays, int, int, Callable[..., Any]]](
            SCALE_BYTES if variant.kv_dtype.holds_scales else 1
        )
        self._plan_inputs: dict[Arrays, tuple[str, ...]] = {}

    def __repr__(self) -> str:
        return f"<attnc.Op {self.variant.name} on {self.target}>"

    @overload
    def __call__(
        self, /, *arguments: Array | None, return_lse: Literal[True], **keywords: Any
    ) -> tuple[Array, Array]: ...

    @overload
    def __call__(
        self, /, *arguments: Array | None, return_lse: Literal[False] = False, **keywords: Any
    ) -> Array: ...

    def __call__(  # type: ignore[misc]
        self,
        /,
        q: Array,
        k_cache: Array,
        v_cache: Array | None,
        cu_q_lens: Array,
        kv_lens: Array,
        block_table: Array | None = None,
        *,
        kv_starts: Array | None = None,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
        key_range: Array | None = None,
        out: Array | None = None,
        plan: Plan | None = None,
        max_q_len: int | None = None,
        splits: int | None = None,
        check: bool = False,
        return_lse: bool = False,
        **inputs: Any,
    ) -> Array | tuple[Array, Array]:
        """`out[tokens, heads, value_dim]`, and with `return_lse` also `lse[heads, tokens]`."""
        if is_traced(q):
            from attnc.call.torch.recording import TracedOp

            inputs.update(kv_starts=kv_starts, k_scale=k_scale, v_scale=v_scale, check=check)
            inputs.update(key_range=key_range, max_q_len=max_q_len, splits=splits)
            positional = q, k_cache, v_cache, cu_q_lens, kv_lens, block_table
            return TracedOp(self.identity)(
                *positional, out=out, plan=plan, return_lse=return_lse, **inputs
            )
        signature = self._signature
        given = q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, kv_starts, key_range, out
        # A scalar's value is checked, and so on every call.
        tables = {} if signature.has_scalars else inputs
        if known := self._forms.find(given, tables):
            arrays, tokens, requests, attend = known
        else:
            arrays = arrays_of("q", q)
            tokens = signature.queries(q, arrays)
            requests = batch(cu_q_lens, kv_lens, key_range, arrays)
            paged = paging(block_table, kv_starts, requests, arrays)
            signature.caches(k_cache, v_cache, paged, arrays)
            if out is not None:
                arrays.in_place("out")
                signature.output(out, tokens, arrays)
                writable("out", out)
        if k_scale is not None:
            k_scale = signature.scale("k_scale", k_scale, arrays)
        if v_scale is not None:
            v_scale = signature.scale("v_scale", v_scale, arrays)
        if not known or signature.has_scalars:
            signature.inputs(inputs, signature.required, _CALL_KEYWORDS, tokens, requests, arrays)
        if max_q_len is not None:
            max_q_len = _row_bound(max_q_len)
        if splits is not None:
            splits = signature.splits(splits, tokens)
        if return_lse is not False:
            flag("return_lse", return_lse)
        if out is not None:
            apart("out", out, ("q", q), ("k_cache", k_cache), ("v_cache", v_cache), *inputs.items())
        work = None
        if plan is not None:
            if key_range is None and isinstance(plan, Plan):
                key_range = plan.copies.get("key_range")
            require_match("plan", plan, self, arrays, tokens, requests, key_range is not None)
            if splits is None or splits == plan.splits:
                work, splits, max_q_len = plan.work, plan.splits, plan.max_q_len
            elif max_q_len is None:
                max_q_len = plan.max_q_len
        if check is not False:
            flag("check", check)
            check_metadata(
                self.variant,
                arrays,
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

        if not known:
            kernels: Any = self._kernels.get(arrays) or self._build(arrays)
            if not tokens or not requests:
                return self._padding(tokens, out, return_lse, arrays)
            attend = kernels.attention
            if like := getattr(kernels, "attention_like", None):
                attend = like(q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, out)
            if arrays.device is not None:
                self._forms.add(given, tables, (arrays, tokens, requests, attend))
        if out is not None:
            inputs["out"] = out  # entry points on JAX arrays have no such keyword
        result: Array | tuple[Array, Array] = attend(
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
            plan=work,
            max_q_len=max_q_len,
            splits=splits,
            return_lse=return_lse,
            **inputs,
        )
        return result

    def plan(
        self,
        /,
        cu_q_lens: Array,
        kv_lens: Array,
        *,
        tokens: int,
        max_q_len: int | None = None,
        key_range: Array | None = None,
        splits: int | None = None,
        out: Plan | None = None,
        **inputs: Any,
    ) -> Plan:
        """Plan a step once for all its layers. Of the inputs it needs only those that bound the
        mask. `out` is refreshed in place, so calls captured with it stay valid.
        """
        if is_traced(cu_q_lens):
            from attnc.call.torch.recording import plan

            inputs.update(tokens=tokens, max_q_len=max_q_len, key_range=key_range, splits=splits)
            return plan(self, cu_q_lens, kv_lens, out=out, **inputs)
        arrays = arrays_of("cu_q_lens", cu_q_lens)
        requests = batch(cu_q_lens, kv_lens, key_range, arrays)
        tokens = integer("tokens", tokens, 0)
        if max_q_len is not None:
            max_q_len = _row_bound(max_q_len)
        if splits is not None:
            splits = self._signature.splits(splits, tokens)
        needed = self._plan_inputs.get(arrays)
        if needed is None:
            needed = self._plan_inputs[arrays] = arrays.target(self._named).plan_inputs(
                self.variant
            )
        self._signature.inputs(inputs, needed, _PLAN_KEYWORDS, tokens, requests, arrays)
        inputs = {name: inputs[name] for name in needed}
        has_key_range = key_range is not None
        if out is None:
            out = arrays.plan_type(self, arrays, tokens, requests, max_q_len, splits, has_key_range)
        else:
            arrays.in_place("out")
            require_match("out", out, self, arrays, tokens, requests, has_key_range)
            if (out.max_q_len, out.splits) != (max_q_len, splits):
                raise wrong(
                    "out",
                    f"a plan for max_q_len={max_q_len} and splits={splits}",
                    f"one for max_q_len={out.max_q_len} and splits={out.splits}",
                )

        kernels = self._kernels.get(arrays) or self._build(arrays)
        if tokens and requests:
            refreshed = {} if out.work is None else {"out": out.work}
            out.work = kernels.plan(
                cu_q_lens,
                kv_lens,
                tokens=tokens,
                max_q_len=max_q_len,
                key_range=key_range,
                splits=splits,
                **refreshed,
                **inputs,
            )
        out.remember(_lengths(cu_q_lens, kv_lens, key_range) | inputs)
        return out

    def append(
        self,
        k: Array,
        v: Array | None,
        k_cache: Array,
        v_cache: Array | None,
        slots: Array,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
    ) -> tuple[Array, Array | None]:
        """Store `k[i] / k_scale` and `v[i] / v_scale` at `slots[i]`, in place.

        JAX caches are donated: go on with those that are returned.
        """
        if is_traced(k):
            from attnc.call.torch.recording import TracedOp

            return TracedOp(self.identity).append(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        signature = self._signature
        arrays = arrays_of("k", k)
        count = signature.new_tokens(k, v, slots, arrays)
        signature.caches(k_cache, v_cache, True, arrays)
        arrays.replaceable(k_cache, v_cache)
        if k_scale is not None:
            k_scale = signature.scale("k_scale", k_scale, arrays)
        if v_scale is not None:
            v_scale = signature.scale("v_scale", v_scale, arrays)
        kernels: Any = self._kernels.get(arrays) or self._build(arrays)
        if count:
            k_cache, v_cache = kernels.append(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        return k_cache, v_cache

    def _build(self, arrays: Arrays) -> Kernels:
        kernels = self._kernels[arrays] = arrays.kernels(self._named, self.variant)
        return kernels

    def _padding(
        self, tokens: int, out: Array | None, return_lse: bool, arrays: Arrays
    ) -> Array | tuple[Array, Array]:
        """With no requests every row is padding."""
        heads, dtype = self.variant.heads, DTYPE_NAMES[self.variant.dtype]
        shape = tokens, heads, self.variant.value_dim
        zeros: Array = arrays.full(shape, 0, dtype) if out is None else out.zero_()
        return (zeros, arrays.full((heads, tokens), -math.inf, "float32")) if return_lse else zeros


def _row_bound(max_q_len: object) -> int:
    """0 is a true bound for a batch with no rows, but no launch is that lean."""
    return integer("max_q_len", max_q_len, 0) or 1


def _lengths(cu_q_lens: object, kv_lens: object, key_range: object) -> dict[str, object]:
    return {"cu_q_lens": cu_q_lens, "kv_lens": kv_lens, "key_range": key_range}

"""An eager call of attention, and the planning of one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from attnc.call import own_pages, slots
from attnc.call.adapt import arrays_of
from attnc.call.arrays import Arrays
from attnc.call.dense import Dense
from attnc.call.entry import Entry
from attnc.call.metadata import check_metadata
from attnc.call.narrowing import checked_lengths
from attnc.call.plan import Plan
from attnc.call.torch.forms import Forms
from attnc.call.torch.overlap import apart
from attnc.call.wording import describe, flag, integer, row_bound, wrong
from attnc.dsl.ir import Variant
from attnc.targets.base import Target

_PLAN_KEYWORDS = ("tokens", "block_table", "max_q_len", "key_range", "splits", "out")
_RARE = "kv_starts", "k_scale", "v_scale", "key_range", "max_q_len", "splits", "check", "return_lse"
_RARE_NAMES = frozenset(_RARE)
_RARE_DEFAULTS: tuple[Any, ...] = None, None, None, None, None, None, False, False
_CALL_KEYWORDS = "block_table", "out", "plan", *_RARE
# Each worker compares a plan's offsets with the call's. Past this, planning afresh costs less.
_MOST_PLANNED_REQUESTS = 1024


def _by_keywords(attention: Callable[..., Any], *arguments: Any) -> Any:
    *arrays, out, plan, keywords = arguments
    # Entry points on JAX arrays have no `out`.
    if out is not None:
        keywords["out"] = out
    if plan is not None:
        keywords["plan"] = plan
    return attention(*arrays, **keywords)


class Attention(Entry):
    def __init__(self, variant: Variant, target: str | Target) -> None:
        super().__init__(variant, target)
        # A form of call gives its arrays, tokens, requests and entry point.
        self._forms = Forms[tuple[Arrays, int, int, Callable[..., Any]]](
            [format.alignment for format in variant.formats.values()]
        )
        self._plan_inputs: dict[Arrays, tuple[str, ...]] = {}
        self._reads_own_pages = own_pages.are_read(variant)
        self._sees_own_pages = self._reads_own_pages and own_pages.are_seen(variant)
        dense = Dense(self.checks, self.named)
        self.dense, self.dense_series = dense.attend, dense.series

    def attend(
        self,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        cu_q_lens: Any,
        kv_lens: Any,
        block_table: Any,
        given_keywords: dict[str, Any],
        /,
    ) -> Any:
        """Keywords come as a dict, as matching them to parameters would cost a tenth of a call."""
        # It is left with the inputs, and then gathers all that the kernels are to be told.
        keywords = given_keywords.copy()
        out, plan = keywords.pop("out", None), keywords.pop("plan", None)
        rare = _RARE_DEFAULTS
        if keywords and not _RARE_NAMES.isdisjoint(keywords):
            rare = tuple(map(keywords.pop, _RARE, rare))
        kv_starts, k_scale, v_scale, key_range, max_q_len, splits, check, return_lse = rare
        checks = self.checks
        if checks.ints:
            kv_lens = checked_lengths(checks.ints, keywords, kv_lens, check)
            if self.variant.slot_sources:
                slots.fill_paged(self.variant, keywords, k_cache, block_table, kv_starts)
                is_noticed = self._sees_own_pages and key_range is None
                if self._reads_own_pages and block_table is not None and not is_noticed:
                    batch = cu_q_lens, kv_lens, block_table
                    kv_lens = own_pages.lengths(checks, k_cache, batch, key_range, check)
        given = q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, kv_starts, key_range, out
        # A scalar's value is checked, and so on every call.
        tables = {} if checks.has_scalars else keywords
        if known := self._forms.find(given, tables):
            arrays, tokens, requests, attend = known
        else:
            tables, arrays = dict(tables), arrays_of("q", q)
            tokens, requests = checks.call(*given, arrays)
        if not known or checks.has_scalars:
            checks.inputs(keywords, checks.required, _CALL_KEYWORDS, tokens, requests, arrays)
        if out is not None:
            read = ("q", q), ("k_cache", k_cache), ("v_cache", v_cache)
            apart("out", out, *read, *keywords.items())
        for name in checks.unread:
            keywords.pop(name, None)
        if max_q_len is not None:
            max_q_len = row_bound("max_q_len", max_q_len)
        if check is not False:
            flag("check", check)
            metadata = cu_q_lens, kv_lens, block_table, kv_starts, key_range, max_q_len
            check_metadata(self.variant, arrays, tokens, k_cache.shape[0], *metadata, keywords)
        if k_scale is not None:
            keywords["k_scale"] = checks.number("k_scale", k_scale, arrays)
        if v_scale is not None:
            keywords["v_scale"] = checks.number("v_scale", v_scale, arrays)
        if splits is not None:
            splits = checks.splits(splits, tokens)
        if return_lse is not False:
            flag("return_lse", return_lse)
        if plan is not None:
            if type(plan) is not Plan or plan.maker is not self or plan.arrays is not arrays:
                self._require_own("plan", plan, arrays)
            if plan.has_key_range and key_range is None:
                remedy = "a plan stands in for no argument, so pass the range to the call too"
                raise wrong("key_range", "a range, as the plan was made with one", "None", remedy)
            if plan.tokens != tokens or plan.requests != requests:
                plan = None
            elif splits is None or splits == plan.splits:
                splits, max_q_len = plan.splits, plan.max_q_len
                plan = None if plan.work is None else plan
            else:
                max_q_len, plan = max_q_len or plan.max_q_len, None

        if not known:
            kernels = self.kernels(arrays)
            if not tokens or not requests:
                return self._padding(tokens, out, return_lse, arrays)
            attend = partial(_by_keywords, kernels.attention)
            if like := getattr(kernels, "attention_like", None):
                attend = like(q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, out, tables)
            if arrays.device is not None:
                self._forms.add(given, tables, (arrays, tokens, requests, attend))

        if kv_starts is not None:
            keywords["kv_starts"] = kv_starts
        if key_range is not None:
            keywords["key_range"] = key_range
        if return_lse:
            keywords["return_lse"] = True
        if splits or max_q_len:
            keywords["splits"], keywords["max_q_len"] = splits, max_q_len
        if plan is None:
            return attend(q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, out, None, keywords)
        work, turns = plan.work, plan.turns
        turns.begin(work, False)
        try:
            return attend(q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, out, work, keywords)
        finally:
            turns.end()

    def plan(
        self,
        cu_q_lens: Any,
        kv_lens: Any,
        /,
        *,
        tokens: int,
        block_table: Any = None,
        max_q_len: Any = None,
        key_range: Any = None,
        splits: int | None = None,
        out: Plan | None = None,
        **inputs: Any,
    ) -> Plan:
        checks, arrays = self.checks, arrays_of("cu_q_lens", cu_q_lens)
        requests = checks.batch(cu_q_lens, kv_lens, key_range, arrays)
        tokens = integer("tokens", tokens, 0)
        if block_table is not None:
            checks.table(block_table, requests, arrays)
        if max_q_len is not None:
            max_q_len = row_bound("max_q_len", max_q_len)
        if splits is not None:
            splits = checks.splits(splits, tokens)
        if arrays not in self._plan_inputs:
            self._plan_inputs[arrays] = arrays.target(self.named).plan_inputs(self.variant)
        needed = self._plan_inputs[arrays]
        kv_lens = checked_lengths(checks.ints, inputs, kv_lens, False)
        # A plan is a hint, so any slots will do.
        slots.fill(self.variant, inputs, block_table, kv_lens)
        checks.inputs(inputs, needed, _PLAN_KEYWORDS, tokens, requests, arrays)
        sizes = {"tokens": tokens, "requests": requests, "max_q_len": max_q_len, "splits": splits}
        if out is None:
            out = Plan(self, arrays, tokens, requests, max_q_len, splits, key_range is not None)
        else:
            arrays.in_place("out")
            self._require_own("out", out, arrays)
            for name, size in sizes.items():
                if getattr(out, name) != size:
                    got = f"one for {name}={getattr(out, name)}"
                    raise wrong("out", f"a plan for {name}={size}", got)

        kernels = self.kernels(arrays)
        # A batch-invariant variant's bits follow from its splits, so each call must find its own.
        if tokens and 0 < requests <= _MOST_PLANNED_REQUESTS and not self.variant.batch_invariant:
            keywords = {name: inputs[name] for name in needed}
            keywords.update(tokens=tokens, max_q_len=max_q_len, key_range=key_range, splits=splits)
            if block_table is not None and getattr(kernels, "finds_prefixes", False):
                keywords.update({x: inputs[x] for x in checks.required if x in inputs})
                keywords["block_table"] = block_table
            out.turns.begin(out.work, True)
            try:
                refreshed = {} if out.work is None else {"out": out.work}
                out.work = kernels.plan(cu_q_lens, kv_lens, **keywords, **refreshed)
            finally:
                out.turns.end()
        out.has_key_range = key_range is not None
        return out

    def _require_own(self, name: str, plan: object, arrays: Arrays) -> None:
        if not isinstance(plan, Plan):
            raise wrong(name, "a plan from op.plan(...)", describe(plan))
        if plan.maker is not self:
            got = f"one made by another, {plan.maker!r}"
            raise wrong(name, f"a plan made by this op, {self!r}", got)
        if plan.arrays is not arrays:
            raise wrong(name, f"a plan on {arrays}", f"one on {plan.arrays}")

    def _padding(self, tokens: int, out: Any, return_lse: bool, arrays: Arrays) -> Any:
        """With no requests every row is padding."""
        heads, dtype = self.variant.heads, self.variant.dtype.element
        shape = tokens, heads, self.variant.value_dim
        zeros = arrays.full(shape, 0, dtype) if out is None else out.zero_()
        return (zeros, arrays.full((heads, tokens), -math.inf, "float32")) if return_lse else zeros

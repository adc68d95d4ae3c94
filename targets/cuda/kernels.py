"""A variant's entry points on torch tensors. templates/cuda/parts/host.j2 is the same in C++."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnc.codegen.lower import lower
from attnc.codegen.splitting import OWN_SPLITS
from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX, Input, Layout, Type, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.schedule import Limits, Tiles

if TYPE_CHECKING:
    from attnc.targets.cuda.driver import Module

_NO_SCALE = (0, 0, 1.0)

# Its address, and the strides of its pages, slots and heads. An unpaged cache is one page.
_Cache = tuple[int, ...]


@dataclass(slots=True)
class Plan:
    workspace: Tensor
    requests: int
    splits: int
    parts: int


class Kernels:
    def __init__(self, variant: Variant, tiles: Tiles, module: Module) -> None:
        self._variant, self._tiles, self._module = variant, tiles, module
        self._inputs, self._plan_inputs = variant.read_inputs, lower(variant).plan_inputs
        self._data_bytes, self._stored_bytes = variant.dtype.bytes, variant.kv_dtype.bytes
        self._fused, self._out_is_like_q = variant.fused, variant.value_dim == variant.head_dim
        self._room = lru_cache(maxsize=256)(self._measure_room)
        call = records.attention(variant)
        self._pack_call = call.packer(derived="ii").pack
        self._pack_append = records.append(variant).packer().pack
        names = [field.name for field in call.fields]
        self._no_tensors = (0,) * (len(names) - names.index("q"))

        prefix = records.prefix(variant)
        plan, plain, finish, self._append = (
            module.kernel(f"{prefix}_{name}_kernel", Limits.threads)
            for name in ("plan", "attend_plain", "finish", "append")
        )
        fast = plain
        if tiles.shared_bytes:
            fast = module.kernel(f"{prefix}_attend_kernel", tiles.threads, tiles.shared_bytes)
        self._blocks = module.cores * module.resident(fast)
        self._planning = ((plan, 1),)
        self._unaligned = (plain, 4 * module.cores), (finish, 2 * module.cores)
        self._aligned = (
            self._unaligned if fast is plain else ((fast, self._blocks), self._unaligned[1])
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
        """`max_q_len` spares nothing here, as one kernel takes tiles of every height."""
        plan = out or self._empty_plan(tokens, kv_lens, splits or 0)
        held: list[Tensor] = []
        arguments = self._pack_call(
            *_lengths(plan, cu_q_lens, kv_lens, key_range, tokens, held),
            *_inputs(self._inputs, {i.name: inputs[i.name] for i in self._plan_inputs}, held),
            *self._no_tensors,
            self._blocks,
            plan.parts,
        )
        self._module.launch(arguments, self._planning)
        return plan

    def attention(
        self,
        /,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor | None,
        *,
        kv_starts: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        key_range: Tensor | None = None,
        out: Tensor | None = None,
        plan: Plan | None = None,
        max_q_len: int | None = None,
        splits: int | None = None,
        return_lse: bool = False,
        **inputs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        # A call has 30 microseconds in all, so this asks each tensor each thing once.
        variant, tokens = self._variant, q.shape[0]
        if out is None and self._out_is_like_q and q.is_contiguous():
            out = torch.empty_like(q)
        elif out is None:
            out = q.new_empty(tokens, variant.heads, variant.value_dim)
        lse = q.new_empty(variant.heads, tokens, dtype=torch.float32) if return_lse else None
        planned = plan is not None
        plan = plan or self._empty_plan(tokens, kv_lens, splits or 0)

        # Copies that must not be freed before the launch.
        held: list[Tensor] = []
        pages = min(k_cache.shape[0], INT_MAX)
        if block_table is None:
            assert kv_starts is not None
            paging = 0, 0, 0, pages, _dense(kv_starts, held)
        else:
            if (steps := block_table.stride())[1] != 1:
                held.append(block_table := block_table.contiguous())
                steps = block_table.stride()
            paging = block_table.data_ptr(), steps[0], block_table.shape[1], pages, 0
        q_at, (q_token, q_head, _) = q.data_ptr(), q.stride()
        out_at, (out_token, out_head, _) = out.data_ptr(), out.stride()
        keys, values = self._caches(k_cache, v_cache)
        if v_scale is None and variant.latent:
            v_scale = k_scale
        arguments = self._pack_call(
            *_lengths(plan, cu_q_lens, kv_lens, key_range, tokens, held),
            *(_inputs(self._inputs, inputs, held) if inputs else ()),
            *(q_at, q_token, q_head, out_at, out_token, out_head),
            0 if lse is None else lse.data_ptr(),
            *keys,
            *values,
            *paging,
            *(_NO_SCALE if k_scale is None else _scale(k_scale)),
            *(_NO_SCALE if v_scale is None else _scale(v_scale)),
            self._blocks,
            plan.parts,
        )

        bits = q_at | out_at | (q_token | q_head | out_token | out_head) * self._data_bytes
        for start, page, slot, head in keys, values or keys:
            bits |= start | (page | slot | head) * self._stored_bytes
        launches = self._unaligned if bits & 15 else self._aligned
        self._module.launch(arguments, launches if planned else self._planning + launches)
        return out if lse is None else (out, lse)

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
        tokens = min(slots.shape[0], k.shape[0])
        new = [(k, k_scale)] if self._variant.latent or v is None else [(k, k_scale), (v, v_scale)]
        arguments = self._pack_append(
            *(slots.data_ptr(), slots.stride(0), slots.dtype is torch.int64),
            *(tokens, k_cache.shape[0]),
            *(value for x, _ in new for value in (x.data_ptr(), *x.stride()[:2])),
            *(value for cache in self._caches(k_cache, v_cache) for value in cache),
            *(value for _, scale in new for value in _scale(scale)),
        )
        blocks = -(-tokens * self._variant.kv_heads * 8 // Limits.threads)
        self._module.launch(arguments, [(self._append, blocks)])
        return k_cache, v_cache

    def _empty_plan(self, tokens: int, kv_lens: Tensor, splits: int) -> Plan:
        requests = kv_lens.shape[0]
        words, parts = self._room(tokens, requests, splits)
        return Plan(kv_lens.new_empty(words), requests, splits, parts)

    def _measure_room(self, tokens: int, requests: int, splits: int) -> tuple[int, int]:
        """The workspace's words, and its parts.

        Tiles that are split make at most `waves` items a block, unless the count is forced.
        """
        variant, blocks = self._variant, self._blocks
        if tokens * variant.heads > INT_MAX:
            raise InputError(f"`q`: expected tokens times heads under 2**31, got {tokens} tokens")
        if splits:
            parts = tokens * splits if splits > 1 else 0
        elif variant.batch_invariant:
            parts = OWN_SPLITS.most * min(tokens, requests * OWN_SPLITS.tokens)
        else:
            room = blocks * Limits.waves * self._tiles.rows // variant.heads + 1
            parts = min(room, tokens * max(blocks // variant.kv_heads, Limits.waves))
        lists = Limits.summary_bytes + -(-requests // 4) * 4 * Limits.request_bytes
        return lists // 4 + parts * variant.heads * (variant.value_dim + 1), parts

    def _caches(self, k_cache: Tensor, v_cache: Tensor | None) -> tuple[_Cache, _Cache]:
        """A latent variant has no second one."""
        if not self._fused:
            return _cache(k_cache), () if v_cache is None else _cache(v_cache)
        variant = self._variant
        *outer, word, row, _ = k_cache.stride()
        row = row if k_cache.shape[-2] > 1 else word
        head, value = (row, variant.head_dim) if variant.layout is Layout.CONCAT else (2 * row, row)
        start, strides = k_cache.data_ptr(), (0, *outer, head)[-3:]
        return (start, *strides), (start + value * self._stored_bytes, *strides)


def _cache(cache: Tensor) -> _Cache:
    strides = cache.stride()
    return cache.data_ptr(), strides[0] if len(strides) == 4 else 0, strides[-3], strides[-2]


def _dense(tensor: Tensor, held: list[Tensor]) -> int:
    if not tensor.is_contiguous():
        held.append(tensor := tensor.contiguous())
    return tensor.data_ptr()


def _lengths(
    plan: Plan,
    cu_q_lens: Tensor,
    kv_lens: Tensor,
    key_range: Tensor | None,
    tokens: int,
    held: list[Tensor],
) -> tuple[int, ...]:
    return (
        plan.workspace.data_ptr(),
        _dense(cu_q_lens, held),
        _dense(kv_lens, held),
        0 if key_range is None else _dense(key_range, held),
        tokens,
        plan.requests,
        plan.splits,
    )


def _scale(scale: Tensor | float | None) -> tuple[int, int, float]:
    if scale is None:
        return _NO_SCALE
    if isinstance(scale, Tensor):
        return scale.data_ptr(), scale.stride(0) if scale.numel() > 1 else 0, 0.0
    return 0, 0, scale


def _inputs(declared: Iterable[Input], given: dict[str, Any], held: list[Tensor]) -> list[Any]:
    """Those that are not given are left empty."""
    values: list[Any] = []
    for input in declared:
        value = given.get(input.name)
        if isinstance(value, Tensor):
            if input.type is Type.F32 and value.dtype is not torch.float32:
                held.append(value := value.float())
            values.append(value.data_ptr())
            values += (*value.shape, *value.stride()) if input.dims else (0,)
        elif input.dims:
            values += (0,) * (1 + 2 * len(input.dims))
        else:
            values += 0, 0 if value is None else value
    return values

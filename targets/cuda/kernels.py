"""A variant's entry points on torch tensors. templates/cuda/parts/host.j2 is the same in C++."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attnc.codegen.lower import lower
from attnc.dsl.errors import InputError
from attnc.dsl.ir import INT_MAX, Input, Layout, Type, Variant
from attnc.targets.cuda import records
from attnc.targets.cuda.schedule import Limits, Tiles

if TYPE_CHECKING:
    from attnc.targets.cuda.driver import Module

_NO_SCALE = (0, 0, 1.0)


class Plan(NamedTuple):
    workspace: Tensor
    splits: int
    parts: int


class Kernels:
    def __init__(self, variant: Variant, tiles: Tiles, module: Module) -> None:
        self._variant, self._tiles, self._module = variant, tiles, module
        self._inputs, self._plan_inputs = variant.read_inputs, lower(variant).plan_inputs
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
        variant, tokens = self._variant, q.shape[0]
        if out is None:
            out = q.new_empty((tokens, variant.heads, variant.value_dim))
        lse = q.new_empty((variant.heads, tokens), dtype=torch.float32) if return_lse else None
        planned = plan is not None
        plan = plan or self._empty_plan(tokens, kv_lens, splits or 0)

        # Copies that must not be freed before the launch.
        held: list[Tensor] = []
        pages = min(k_cache.shape[0], INT_MAX)
        if block_table is None:
            assert kv_starts is not None
            paging = 0, 0, 0, pages, _dense(kv_starts, held)
        else:
            if block_table.stride(1) != 1:
                held.append(block_table := block_table.contiguous())
            paging = block_table.data_ptr(), block_table.stride(0), block_table.shape[1], pages, 0
        q_rows = q.data_ptr(), *q.stride()[:2]
        out_rows = out.data_ptr(), *out.stride()[:2]
        caches = self._caches(k_cache, v_cache, paged=block_table is not None)
        if v_scale is None and variant.latent:
            v_scale = k_scale
        arguments = self._pack_call(
            *_lengths(plan, cu_q_lens, kv_lens, key_range, tokens, held),
            *_inputs(self._inputs, inputs, held),
            *q_rows,
            *out_rows,
            0 if lse is None else lse.data_ptr(),
            *caches,
            *paging,
            *_scale(k_scale),
            *_scale(v_scale),
            self._blocks,
            plan.parts,
        )

        bits = (
            q_rows[0]
            | out_rows[0]
            | (q_rows[1] | q_rows[2] | out_rows[1] | out_rows[2]) * q.itemsize
        )
        for at in range(0, len(caches), 4):
            strides = caches[at + 1] | caches[at + 2] | caches[at + 3]
            bits |= caches[at] | strides * k_cache.itemsize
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
            *self._caches(k_cache, v_cache, paged=True),
            *(value for _, scale in new for value in _scale(scale)),
        )
        blocks = -(-tokens * self._variant.kv_heads * 8 // Limits.threads)
        self._module.launch(arguments, [(self._append, blocks)])
        return k_cache, v_cache

    def _empty_plan(self, tokens: int, kv_lens: Tensor, splits: int) -> Plan:
        """Tiles that are split make at most `waves` items a block, unless the count is forced."""
        variant, blocks = self._variant, self._blocks
        if tokens * variant.heads > INT_MAX:
            raise InputError(f"`q`: expected tokens times heads under 2**31, got {tokens} tokens")
        if splits:
            parts = tokens * splits if splits > 1 else 0
        else:
            room = blocks * Limits.waves * self._tiles.rows // variant.heads + 1
            parts = min(room, tokens * max(blocks // variant.kv_heads, Limits.waves))
        lists = Limits.summary_bytes + -(-kv_lens.shape[0] // 4) * 4 * Limits.request_bytes
        words = lists // 4 + parts * variant.heads * (variant.value_dim + 1)
        return Plan(kv_lens.new_empty(words), splits, parts)

    def _caches(self, k_cache: Tensor, v_cache: Tensor | None, paged: bool) -> tuple[int, ...]:
        """The address and three strides of each. An unpaged cache is one page."""
        variant = self._variant
        no_page = () if paged else (0,)
        outer = 1 + paged
        if variant.layout is Layout.SPLIT:
            keys = k_cache.data_ptr(), *no_page, *k_cache.stride()[: outer + 1]
            if v_cache is None:
                return keys
            return *keys, v_cache.data_ptr(), *no_page, *v_cache.stride()[: outer + 1]
        row = k_cache.stride(-2 if k_cache.shape[-2] > 1 else -3)
        head, value = (row, variant.head_dim) if variant.layout is Layout.CONCAT else (2 * row, row)
        start, strides = k_cache.data_ptr(), (*no_page, *k_cache.stride()[:outer], head)
        return start, *strides, start + value * k_cache.itemsize, *strides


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
        kv_lens.shape[0],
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

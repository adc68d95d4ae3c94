"""Torch tensors as the arguments of the C entry points."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnc.codegen.expressions import input_name
from attnc.dsl.ir import Layout, Type, Variant
from attnc.targets.sycl import abi
from attnc.targets.sycl.runtime import Module

_INPUT_DTYPES = {Type.BOOL: torch.bool, Type.I32: torch.int32, Type.F32: torch.float32}
_MERGE_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class _Arguments:
    """Keeps converted tensors alive until their call has been submitted."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address(self, tensor: Tensor) -> int:
        self._held.append(tensor)
        return tensor.data_ptr()

    def dense(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self.address(tensor.contiguous())

    def scale(self, scale: Tensor | float | None) -> ctypes.Structure:
        if not isinstance(scale, Tensor):
            return abi.SCALE(1 if scale is None else scale)
        values = scale.float()
        return abi.SCALE(1, self.address(values), values.stride(0) if values.numel() > 1 else 0)

    def table(self, block_table: Tensor) -> dict[str, int]:
        table = block_table if block_table.stride(1) == 1 else block_table.contiguous()
        sizes = {"table_columns": table.shape[1], "table_stride": table.stride(0)}
        return {"block_table": self.address(table), **sizes}

    def inputs(self, variant: Variant, given: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for input in variant.read_inputs:
            if (value := given.get(input.name)) is None:
                continue
            if not isinstance(value, Tensor):
                fields[input_name(input, "number")] = value
                continue
            value = value.to(_INPUT_DTYPES[input.type])
            fields[input_name(input, "in" if input.dims else "at")] = self.address(value)
            for axis in range(len(input.dims)):
                fields[input_name(input, f"len{axis}")] = min(value.shape[axis], 2**31 - 1)
                fields[input_name(input, f"stride{axis}")] = value.stride(axis)
        return fields


def _rows(tensor: Tensor) -> ctypes.Structure:
    return abi.ROWS(tensor.data_ptr(), *tensor.stride()[:2])


def _cache(cache: Tensor) -> ctypes.Structure:
    slot_stride = cache.stride(1) if cache.dim() == 4 else 0
    return abi.CACHE(cache.data_ptr(), len(cache), cache.stride(0), slot_stride, cache.stride(-2))


def _matrix(tensor: Tensor) -> ctypes.Structure:
    return abi.MATRIX(tensor.data_ptr(), *tensor.shape, *tensor.stride())


@dataclass(frozen=True)
class Plan:
    batch: ctypes.Structure  # only its numbers are read again
    memory: Tensor


class Kernels:
    """An indexer's build has `index` in place of `plan` and `attention`."""

    def __init__(self, variant: Variant, module: Module) -> None:
        self._variant, self._module = variant, module
        self._inputs_struct = abi.inputs(variant)

    def _call(self, entry: str, *arguments: Any) -> None:
        self._module.call(f"attnc_{self._variant.name}_{entry}", *arguments)

    def _inputs(self, held: _Arguments, given: dict[str, Any]) -> list[Any]:
        struct = self._inputs_struct
        return [ctypes.byref(struct(**held.inputs(self._variant, given)))] if struct else []

    def _caches(self, k_cache: Tensor, v_cache: Tensor | None) -> dict[str, ctypes.Structure]:
        variant = self._variant
        if variant.fused:
            _, words, packing, lanes = variant.cache_shape
            # `view` raises rather than copy.
            k_cache = v_cache = k_cache.view(*k_cache.shape[:-3], words * packing, lanes)
            if variant.layout is Layout.INTERLEAVED:
                k_cache, v_cache = k_cache[..., ::2, :], v_cache[..., 1::2, :]
            else:
                v_cache = v_cache[..., variant.head_dim :]
        values = k_cache if v_cache is None else v_cache
        return {"k_cache": _cache(k_cache), "v_cache": _cache(values)}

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
        out: Any = None,
        **inputs: Any,
    ) -> Any:
        held = _Arguments()
        lengths = map(held.dense, (cu_q_lens, kv_lens, key_range))
        batch = abi.BATCH(len(kv_lens), tokens, *lengths, min(max_q_len or 0, tokens), splits or 0)
        if out is None:
            size = ctypes.c_size_t()
            self._call("plan_bytes", ctypes.byref(batch), ctypes.byref(size))
            out = Plan(batch, kv_lens.new_empty(size.value, dtype=torch.uint8))
        memory = ctypes.c_void_p(out.memory.data_ptr())
        self._call("plan", ctypes.byref(batch), *self._inputs(held, inputs), memory)
        return out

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
        plan: Any = None,
        max_q_len: int | None = None,
        splits: int | None = None,
        return_lse: bool = False,
        **inputs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        variant, tokens, held = self._variant, len(q), _Arguments()
        if plan is None:
            options: Any = {"max_q_len": max_q_len, "key_range": key_range, "splits": splits}
            plan = self.plan(cu_q_lens, kv_lens, tokens=tokens, **options, **inputs)
        if out is None:
            out = q.new_empty(tokens, variant.heads, variant.value_dim)
        lse = q.new_empty(variant.heads, tokens, dtype=torch.float32) if return_lse else None
        paging: dict[str, Any] = {"kv_starts": held.dense(kv_starts)}
        if block_table is not None:
            paging |= held.table(block_table)
        call = abi.CALL(
            q=_rows(q),
            **self._caches(k_cache, v_cache),
            k_scale=held.scale(k_scale),
            v_scale=held.scale(k_scale if variant.latent and v_scale is None else v_scale),
            **paging,
            out=_rows(out),
            lse=held.dense(lse),
        )
        structs = ctypes.byref(plan.batch), ctypes.byref(call), *self._inputs(held, inputs)
        self._call("attention", *structs, ctypes.c_void_p(plan.memory.data_ptr()))
        return out if lse is None else (out, lse)

    def index(
        self,
        /,
        q: Tensor,
        k_cache: Tensor,
        cu_q_lens: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        *,
        k_scale: Tensor | float | None = None,
        out: Tensor | None = None,
        **inputs: Any,
    ) -> Tensor:
        top, held = self._variant.top, _Arguments()
        assert top is not None
        if out is None:
            out = q.new_empty(len(q), top, dtype=torch.int32)
        call = abi.INDEX_CALL(
            requests=len(kv_lens),
            tokens=len(q),
            cu_q_lens=held.dense(cu_q_lens),
            kv_lens=held.dense(kv_lens),
            q=_rows(q),
            k_cache=_cache(k_cache),
            k_scale=held.scale(k_scale),
            **held.table(block_table),
            picks=out.data_ptr(),
            picks_stride=out.stride(0),
        )
        size = ctypes.c_size_t()
        self._call("scratch_bytes", ctypes.byref(call), ctypes.byref(size))
        scratch = ctypes.c_void_p(held.address(q.new_empty(size.value, dtype=torch.uint8)))
        self._call("index", ctypes.byref(call), *self._inputs(held, inputs), scratch)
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
        held = _Arguments()
        rows = abi.NEW_TOKENS(
            tokens=min(len(slots), len(k)),
            slots=slots.data_ptr(),
            slot_bytes=slots.itemsize,
            slot_stride=slots.stride(0),
            k=_rows(k),
            v=_rows(k if v is None else v),
            k_scale=held.scale(k_scale),
            v_scale=held.scale(v_scale),
            **self._caches(k_cache, v_cache),
        )
        self._call("append", ctypes.byref(rows))
        return k_cache, v_cache


class SharedKernels:
    def __init__(self, module: Module) -> None:
        self._module = module

    def merge_states(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        out: Tensor | None = None,
        lse_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, channels = out_a.shape
        out = out_a.new_empty(out_a.shape) if out is None else out
        lse_out = lse_a.new_empty(lse_a.shape) if lse_out is None else lse_out
        pairs = (out_a, lse_a), (out_b, lse_b), (out, lse_out)
        states = [abi.STATE(_rows(rows), lse.data_ptr(), *lse.stride()) for rows, lse in pairs]
        dtype = abi.MERGE_DTYPES.index(_MERGE_DTYPES[out.dtype])
        merge = abi.MERGE(dtype, channels, tokens, heads, *states)
        self._module.call("attnc_merge_states", ctypes.byref(merge))
        return out, lse_out

    def to_slots(
        self, picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int
    ) -> Tensor:
        slots = picks.new_empty(picks.shape)
        owners = request_of_row.data_ptr(), request_of_row.stride(0)
        struct = abi.PICKS(_matrix(picks), *owners, _matrix(block_table), page, slots.data_ptr())
        self._module.call("attnc_to_slots", ctypes.byref(struct))
        return slots

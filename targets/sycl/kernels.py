"""Torch tensors as the arguments of the C entry points."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnc.codegen import abi as table
from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.codegen.work.room import layout
from attnc.dsl.ir import INT_MAX, DType, Format, Variant
from attnc.targets.sycl import abi
from attnc.targets.sycl.runtime import Module
from attnc.targets.views import dense_arguments, dense_results, unfused

_MERGE_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_LAYOUT = on_host(layout())


class Packer:
    """Fills structs from a call's arguments, and keeps their tensors alive until it is made."""

    def __init__(self, keywords: dict[str, Any], **own: Any) -> None:
        # An input may have the name of an argument that is no keyword.
        self._inputs, self._given = keywords, keywords | own
        self._held: list[Tensor] = []

    def __call__(self, struct: abi.Struct | None, *first: Any) -> list[Any]:
        """No argument for no struct, and else its address."""
        if struct is None:
            return []
        words = (word for argument in struct.arguments for word in self._words(argument))
        return [ctypes.byref(struct(*first, *words))]

    def _words(self, argument: table.Argument) -> tuple[Any, ...]:
        value = (self._inputs if argument.input else self._given).get(argument.name)
        if isinstance(argument.type, DType | Format):
            pack = _cache if argument.kind == "cache" else _rows
            outer = value.stride()[:-3] if value is not None and pack is _rows else ()
            return () if value is None else pack(value), *outer
        if isinstance(value, Tensor):
            value = value.to(getattr(torch, argument.type.element))
            if isinstance(argument, table.Tensor) and not argument.input and not argument.written:
                value = value if argument.strides and value.stride(-1) == 1 else value.contiguous()
            self._held.append(value)
        if not isinstance(argument, table.Number):
            return tuple(0 if value is None else _word(value, field) for field in argument.fields)
        number, at, stride = (argument.default or 0) if value is None else value, 0, 0
        if isinstance(value, Tensor):
            number, at, stride = 0, value.data_ptr(), value.stride(0) if value.numel() > 1 else 0
        words = number, at, *[stride] * argument.by_head
        if argument in table.SCALES:
            return (words,)
        return words if argument.default is None else (*words, True)


def _word(value: Any, field: table.Field) -> Any:
    match field.role:
        case table.Role.ADDRESS:
            return value.data_ptr()
        case table.Role.SIZE:
            return min(value.shape[field.axis], INT_MAX)
        case table.Role.STRIDE:
            return value.stride(field.axis)
    return min(value, INT_MAX)


def _rows(tensor: Tensor) -> ctypes.Structure:
    return abi.ROWS(tensor.data_ptr(), *tensor.stride()[-3:-1])


def _cache(cache: Tensor) -> ctypes.Structure:
    slot_stride = cache.stride(1) if cache.dim() == 4 else 0
    return abi.CACHE(cache.data_ptr(), len(cache), cache.stride(0), slot_stride, cache.stride(-2))


def _matrix(tensor: Tensor) -> ctypes.Structure:
    return abi.MATRIX(tensor.data_ptr(), *tensor.shape, *tensor.stride())


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


@dataclass(frozen=True)
class Plan:
    memory: Tensor
    options: dict[str, int | None]


class Kernels:
    """An indexer's build has `index` in place of `plan` and `attention`. Their keywords are those
    of the argument table, and the inputs.
    """

    def __init__(self, variant: Variant, module: Module) -> None:
        self._variant, self._module, self._c = variant, module, abi.interface(variant)
        self._summarises = bool(lower(variant).summaries)

    def _call(self, entry: str, *arguments: Any) -> None:
        self._module.call(f"attnc_{self._variant.name}_{entry}", *arguments)

    def _scratch(self, entry: str, struct: list[Any], like: Tensor) -> Tensor:
        size = ctypes.c_size_t()
        self._call(entry, *struct, ctypes.byref(size))
        return like.new_empty(size.value, dtype=torch.uint8)

    def _run(self, entry: str, inputs: list[Any], scratch: Tensor, *arguments: Any) -> None:
        """`arguments` come before the scratch, and the summaries' memory after it."""
        memory = [scratch]
        if self._summarises:
            entry += "_with"
            memory.append(self._scratch("summary_bytes", inputs, scratch))
        self._call(entry, *arguments, *map(_address, memory))

    def plan(
        self, cu_q_lens: Tensor, kv_lens: Tensor, /, *, out: Any = None, **keywords: Any
    ) -> Any:
        if out is None:
            *_, words = _LAYOUT(requests=len(kv_lens))
            options = {name: keywords.get(name) for name in ("max_q_len", "splits")}
            out = Plan(kv_lens.new_empty(words), options)
        pack = Packer(keywords, cu_q_lens=cu_q_lens, kv_lens=kv_lens, requests=len(kv_lens))
        self._call("plan", *pack(self._c.batch), *pack(self._c.inputs), _address(out.memory))
        return out

    def attention(
        self, /, *tensors: Any, plan: Any = None, return_lse: bool = False, **keywords: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        q, k_cache, v_cache, *requests = tensors
        variant, tokens = self._variant, len(q)
        if (out := keywords.pop("out", None)) is None:
            out = q.new_empty(tokens, variant.heads, variant.value_dim)
        lse = q.new_empty(variant.heads, tokens, dtype=torch.float32) if return_lse else None
        if variant.latent and keywords.get("v_scale") is None:
            keywords["v_scale"] = keywords.get("k_scale")
        pack = Packer(
            keywords | (plan.options if plan else {}),
            **_batch(q, *requests),
            **unfused(variant, k_cache, v_cache),
            out=out,
            lse=lse,
        )
        self._attend(pack, plan, q)
        return out if lse is None else (out, lse)

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor | None, /, *, return_lse: bool = False, **inputs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, lse = dense_results(self._variant, q)
        results = {"out": out.transpose(1, 2).flatten(0, 1), "lse": lse if return_lse else None}
        self._attend(Packer(inputs, **dense_arguments(q, k, v), **results), None, q)
        return (out, lse) if return_lse else out

    def _attend(self, pack: Packer, plan: Plan | None, q: Tensor) -> None:
        batch = pack(self._c.batch)
        scratch = self._scratch("plan_bytes", batch, q)
        call, inputs = pack(self._c.call), pack(self._c.inputs)
        self._run("attend", inputs, scratch, *batch, *call, *inputs, plan and _address(plan.memory))

    def index(self, /, *tensors: Tensor, out: Tensor | None = None, **keywords: Any) -> Tensor:
        q, k_cache, *requests = tensors
        if out is None:
            out = q.new_empty(len(q), self._variant.top or 0, dtype=torch.int32)
        pack = Packer(keywords, **_batch(q, *requests), k_cache=k_cache, picks=out)
        call, inputs = pack(self._c.index_call), pack(self._c.inputs)
        self._run("index", inputs, self._scratch("scratch_bytes", call, q), *call, *inputs)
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
        caches = unfused(self._variant, k_cache, v_cache)
        pack = Packer({"k_scale": k_scale, "v_scale": v_scale}, k=k, v=v, **caches)
        where = min(len(slots), len(k)), slots.data_ptr(), slots.itemsize, slots.stride(0)
        self._call("append", *pack(self._c.new_tokens, *where))
        return k_cache, v_cache


def _batch(q: Tensor, cu_q_lens: Tensor, kv_lens: Tensor, table: Tensor | None) -> dict[str, Any]:
    lengths = {"requests": len(kv_lens), "cu_q_lens": cu_q_lens, "kv_lens": kv_lens}
    return {"tokens": len(q), "q": q, "block_table": table, **lengths}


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

"""Running generated modules on torch's CPU tensors, in Pallas's interpreter.

JAX has no strided views and no writes in place, so arguments are copied in and results out. It also
compiles for each shape, so arguments are padded to a few sizes. The module is told their true
shapes, by which it judges pages, lengths and inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from attnc.codegen import abi
from attnc.dsl.ir import INT_MAX, Type, Variant
from attnc.targets.pallas import dense, runtime, source
from attnc.targets.pallas.backward import backward_source

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_LEAST_REQUESTS, _LEAST_COLUMNS, _LEAST_ENTRIES = 32, 256, 256
_LEAST_SLOTS, _LEAST_INDEXED = 4096, 16384
# Compiling takes far longer than running what an interpreter is given.
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
}


def _size(size: int, least: int) -> int:
    return max(least, 1 << max(size - 1, 0).bit_length()) if size else 0


def _array(tensor: Tensor, shape: Sequence[int] = ()) -> Any:
    """A copy, whose leading axes are padded to `shape`."""
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    bits = tensor.detach().view(_BITS[tensor.itemsize]).numpy()
    padded = np.zeros((*shape, *bits.shape[len(shape) :]), bits.dtype)
    padded[tuple(map(slice, bits.shape))] = bits
    return padded.view(dtype)


def _offsets(cu_q_lens: Tensor) -> Any:
    """Padded with requests that have no rows."""
    requests = len(cu_q_lens) - 1
    return np.pad(cu_q_lens.numpy(), (0, _size(requests, _LEAST_REQUESTS) - requests), "edge")


def _tensor(array: Any) -> Tensor:
    bits = np.array(array).view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result.contiguous() if out is None else out.copy_(result)


def _on_cpu(module: Any, function: str, **options: Any) -> Callable[..., Any]:
    compiled = jax.jit(getattr(module, function), compiler_options=_QUICK, **options)

    def run(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_device(jax.devices("cpu")[0]):
            return compiled(*arguments, **keywords)

    return partial(runtime.call, module, run)


class _VariantKernels:
    """What attention and an indexer share."""

    def __init__(self, variant: Variant) -> None:
        module = runtime.load(source.variant_source(variant), True)
        variant = dense.as_packed(variant)
        self._variant, self._module = variant, module
        self._operation = abi.operations(variant)["index" if variant.is_indexer else "attention"]
        self._append = _on_cpu(module, "append")

    def _typed(self, name: str, cache: Tensor) -> Tensor:
        """A cache of bytes may be held as fp8, and the reverse."""
        type = self._variant.v_dtype if name == "v_cache" else self._variant.kv_dtype
        return cache if cache.itemsize > 1 else cache.view(getattr(torch, type.element))

    def _tokens(self, tokens: int) -> int:
        return _size(tokens, 128 if self._variant.keys is None else 16)

    def _number(self, number: abi.Number, value: Any) -> Any:
        value = number.default if value is None else value
        value = value.tolist() if isinstance(value, Tensor) else value
        shape = (self._variant.kv_heads,) if number.by_head else ()
        return np.broadcast_to(np.array(value, number.type.element).squeeze(), shape)

    def _input(self, input: abi.Tensor, value: Tensor, sizes: Mapping[Any, int]) -> Any:
        """A read outside a table gives 0, as one in its padding does."""
        least = _LEAST_ENTRIES if input.dims.count("_") == 1 else 16
        shape = [
            dim if isinstance(dim, int) else max(sizes.get(dim, _size(size, least)), size)
            for dim, size in zip(input.dims, value.shape, strict=True)
        ]
        if input.input is self._variant.keys:
            # Here a 0 would list a key.
            shape[-1] = value.shape[-1]
        return _array(value.float() if input.type is Type.F32 else value, shape)

    def _call(self, least_columns: int, /, **given: Any) -> tuple[Any, Any]:
        """The operation's arguments by name, padded, and their true shapes."""
        table = given["block_table"]
        page, columns = (1, 0) if table is None else (self._variant.page, table.shape[1])
        sizes: dict[Any, int] = {
            "tokens": self._tokens(len(given["q"])),
            "requests": _size(len(given["kv_lens"]), _LEAST_REQUESTS),
            "pages": _size(len(given["k_cache"]), -(-_LEAST_SLOTS // page)),
        }
        call, shapes = {}, {}
        for each in self._operation:
            name, value = each.name, given.get(each.name)
            if isinstance(each, abi.Number):
                call[name] = self._number(each, value)
            elif not isinstance(each, abi.Tensor) or value is None or each.written:
                call[name] = None
            elif name == "cu_q_lens":
                call[name] = _offsets(value)
            elif each.input:
                call[name], shapes[name] = self._input(each, value, sizes), tuple(value.shape)
            else:
                wide = [_size(columns, least_columns)] if name == "block_table" else []
                value = self._typed(name, value) if isinstance(each, abi.Cache) else value
                call[name] = _array(value, [sizes[each.dims[0]], *wide])
                shapes[name] = tuple(value.shape)
        return call, shapes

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
        # JAX's ints have 32 bits, and a wider slot must not wrap into the cache.
        slots = slots.clamp(-1, INT_MAX).int()
        named = ("k_cache", k_cache), ("v_cache", v_cache)
        caches = [x if x is None else self._typed(name, x) for name, x in named]
        arrays = (None if x is None else _array(x) for x in (k, v, *caches, slots))
        stored = self._append(*arrays, *map(self._number, abi.SCALES, (k_scale, v_scale)))
        for cache, array in zip(caches, stored, strict=True):
            if cache is not None:
                cache.copy_(_tensor(array))
        return k_cache, v_cache


class TorchKernels(_VariantKernels):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self._plan = _on_cpu(self._module, "plan", static_argnames=("tokens",))
        self._attention = _on_cpu(self._module, "_attention", static_argnums=(0, 1, 2))

    def plan(self, /, cu_q_lens: Tensor, kv_lens: Tensor, *, tokens: int, **_: Any) -> Any:
        """`max_q_len` is not passed on: here one more compilation costs more than it saves."""
        offsets = _offsets(cu_q_lens.clamp(max=tokens))
        return self._plan(offsets, offsets[1:], tokens=self._tokens(tokens))

    def attention(
        self, /, *tensors: Tensor | None, plan: Any = None, return_lse: bool = False, **given: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        given.update(zip(source.POSITIONAL, tensors, strict=True))
        tokens, kv_lens, out = len(given["q"]), given["kv_lens"], given.pop("out", None)
        # Every call has a plan and a range, so that all share one compilation.
        plan = plan or self.plan(given["cu_q_lens"], kv_lens, tokens=tokens)
        if given.get("key_range") is None:
            given["key_range"] = kv_lens.new_tensor([0, INT_MAX]).expand(len(kv_lens), 2)
        if self._variant.latent and given.get("v_scale") is None:
            given["v_scale"] = given.get("k_scale")
        call = self._call(_LEAST_COLUMNS, **given)
        static = self._module._tilings(self._tokens(tokens)), self._module.SETTINGS.interpret
        result, lse = map(_tensor, self._attention(*static, True, plan, *call))
        out = _into(out, result[:tokens])
        return (out, lse[:, :tokens].contiguous()) if return_lse else out

    def dense(self, /, *tensors: Tensor | None, **keywords: Any) -> Any:
        ints = partial(torch.tensor, dtype=torch.int32, device="cpu")
        return dense.attend(self.attention, ints, *tensors, **keywords)


class TorchBackwardKernels(_VariantKernels):
    def __init__(self, variant: Variant) -> None:
        module = runtime.load(backward_source(variant), True)
        super().__init__(variant)
        self._is_dense, self._settings = variant.dense, module.SETTINGS
        self._backward = _on_cpu(module, "_backward", static_argnums=(0, 1))

    def backward(self, /, *arguments: Any, **given: Any) -> Any:
        """It always adds in one order."""
        *tensors, wanted, _ = arguments
        if self._is_dense:
            ints = partial(torch.tensor, dtype=torch.int32, device="cpu")
            q, k, v, results, d_results = tensors
            return dense.backward(self._packed, ints, q, k, v, results, d_results, wanted, **given)
        lengths = given.pop("cu_q_lens"), given.pop("kv_lens")
        return self._packed(*tensors[:3], *lengths, *tensors[3:], wanted, **given)

    def _packed(self, /, *arguments: Any, **given: Any) -> Any:
        *tensors, (out, lse), (d_out, d_lse), wanted = arguments
        given.update(zip(source.POSITIONAL, (*tensors, None), strict=True))
        kv_lens, tokens = given["kv_lens"], self._tokens(len(out))
        # Every call has a range and a gradient of its lse, so that all share one compilation.
        if given.get("key_range") is None:
            given["key_range"] = kv_lens.new_tensor([0, INT_MAX]).expand(len(kv_lens), 2)
        if self._variant.latent and given.get("v_scale") is None:
            given["v_scale"] = given.get("k_scale")
        pairs = (out, lse), (d_out, torch.zeros_like(lse) if d_lse is None else d_lse)
        results = ((_array(x, [tokens]), _array(y, [len(y), tokens])) for x, y in pairs)
        *found, d_inputs = self._backward(self._settings, wanted, *self._call(0, **given), *results)

        def cut(array: Any, like: Any) -> Tensor:
            shape = getattr(like, "shape", ())
            return _tensor(array[tuple(map(slice, shape[: array.ndim]))]).reshape(shape)

        found = [
            x if x is None else cut(np.asarray(x), like)
            for x, like in zip(found, tensors[:3], strict=True)
        ]
        return *found, {name: cut(np.asarray(x), given[name]) for name, x in d_inputs.items()}


class TorchIndexKernels(_VariantKernels):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self._index = _on_cpu(self._module, "_index", static_argnums=(0, 1))

    def index(self, /, *tensors: Tensor, out: Tensor | None = None, **given: Any) -> Tensor:
        given.update(zip((n for n in source.POSITIONAL if n != "v_cache"), tensors, strict=True))
        tokens = len(given["q"])
        # Scratch grows with the keys that the table can hold.
        columns = -(-_LEAST_INDEXED // self._variant.page)
        static = self._module._tilings(self._tokens(tokens)), self._module.SETTINGS.interpret
        picks = self._index(*static, *self._call(columns, **given))
        return _into(out, _tensor(picks)[:tokens])


class TorchSharedKernels:
    def __init__(self) -> None:
        module = runtime.load(source.shared_source())
        self._merge_states = _on_cpu(module, "merge_states")
        self._to_slots = _on_cpu(module, "to_slots", static_argnames=("page",))

    def merge_states(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        out: Tensor | None = None,
        lse_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        merged, lse = self._merge_states(*map(_array, (out_a, lse_a, out_b, lse_b)))
        return _into(out, _tensor(merged)), _into(lse_out, _tensor(lse))

    def to_slots(
        self, picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int
    ) -> Tensor:
        arrays = map(_array, (picks, request_of_row, block_table))
        return _tensor(self._to_slots(*arrays, page=page))

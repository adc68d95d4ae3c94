"""Running generated modules on torch's CPU tensors, in Pallas's interpreter.

JAX has no strided views and no writes in place, so arguments are copied in and results out. It also
compiles for each shape, so arguments are padded to a few sizes, in ways that change no result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from attnc.dsl.ir import INT_MAX, Type, Variant

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SCALARS: dict[Type, Callable[[Any], Any]] = {
    Type.BOOL: np.bool_,
    Type.I32: np.int32,
    Type.F32: np.float32,
}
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


def _offsets(cu_q_lens: Tensor, tokens: int, requests: int) -> Any:
    """Padded with requests that have no rows."""
    offsets = _array(cu_q_lens.clamp(max=tokens), [requests + 1])
    offsets[len(cu_q_lens) :] = offsets[len(cu_q_lens) - 1]
    return offsets


def _tensor(array: Any) -> Tensor:
    bits = np.array(array).view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result.contiguous() if out is None else out.copy_(result)


def _on_cpu(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = jax.jit(function, compiler_options=_QUICK, **options)

    def run(*arguments: Any, **keywords: Any) -> Any:
        with jax.default_device(jax.devices("cpu")[0]):
            return compiled(*arguments, **keywords)

    return run


@dataclass(frozen=True)
class _Plan:
    work: Any


class _VariantKernels:
    """What attention and an indexer share."""

    def __init__(self, variant: Variant, module: Any) -> None:
        self._variant = variant
        self._append = _on_cpu(module.append)

    def _typed(self, cache: Tensor) -> Tensor:
        """A cache of bytes may be held as fp8, and the reverse."""
        if cache.itemsize > 1:
            return cache
        holds_scales = self._variant.kv_dtype.holds_scales
        return cache.view(torch.uint8 if holds_scales else torch.float8_e4m3fn)

    def _tokens(self, tokens: int) -> int:
        return _size(tokens, 128 if self._variant.keys is None else 16)

    def _scale(self, scale: Tensor | float | None) -> Any:
        number = 1.0 if scale is None else scale
        array = _array(number.float()) if isinstance(number, Tensor) else np.float32(number)
        return np.broadcast_to(array.reshape(-1), self._variant.kv_heads)

    def _inputs(self, inputs: Mapping[str, Any], tokens: int, requests: int) -> dict[str, Any]:
        """A read outside a table gives 0, as one in its padding does."""
        sizes = {"tokens": self._tokens(tokens), "requests": _size(requests, _LEAST_REQUESTS)}
        arrays = {}
        for input in self._variant.read_inputs:
            if (value := inputs.get(input.name)) is None:
                continue
            if not input.dims:
                number = value.item() if isinstance(value, Tensor) else value
                arrays[input.name] = _SCALARS[input.type](number)
                continue
            least = _LEAST_ENTRIES if input.dims.count("_") == 1 else 16
            shape = [
                dim if isinstance(dim, int) else max(sizes.get(dim, _size(size, least)), size)
                for dim, size in zip(input.dims, value.shape, strict=True)
            ]
            value = value.float() if input.type is Type.F32 else value
            if input is self._variant.keys:
                # Here a 0 would list a key.
                shape[-1] = value.shape[-1]
            arrays[input.name] = _array(value, shape)
        return arrays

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
        caches = [x if x is None else self._typed(x) for x in (k_cache, v_cache)]
        arrays = (None if x is None else _array(x) for x in (k, v, *caches, slots))
        stored = self._append(*arrays, self._scale(k_scale), self._scale(v_scale))
        for cache, array in zip(caches, stored, strict=True):
            if cache is not None:
                cache.copy_(_tensor(array))
        return k_cache, v_cache


class TorchKernels(_VariantKernels):
    def __init__(self, variant: Variant, module: Any) -> None:
        super().__init__(variant, module)
        self._plan = _on_cpu(module.plan, static_argnames=("tokens",))
        self._attention = _on_cpu(partial(module.attention, return_lse=True))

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
        """`max_q_len` is not passed on: here one more compilation costs more than it saves."""
        requests = _size(len(kv_lens), _LEAST_REQUESTS)
        ranges = np.tile(np.array([0, INT_MAX], np.int32), (requests, 1))
        if key_range is not None:
            ranges[: len(key_range)] = key_range.numpy()
        arrays = self._inputs(inputs, tokens, len(kv_lens))
        lengths = _offsets(cu_q_lens, tokens, requests), _array(kv_lens, [requests])
        return _Plan(self._plan(*lengths, tokens=self._tokens(tokens), key_range=ranges, **arrays))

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
        tokens, requests = len(q), _size(len(kv_lens), _LEAST_REQUESTS)
        if plan is None:
            plan = self.plan(cu_q_lens, kv_lens, tokens=tokens, key_range=key_range, **inputs)
        if self._variant.latent and v_scale is None:
            v_scale = k_scale
        table, page = None, 1
        if block_table is not None:
            table = _array(block_table, [requests, _size(block_table.shape[1], _LEAST_COLUMNS)])
            page = self._variant.page
        pages = [_size(len(k_cache), -(-_LEAST_SLOTS // page))]
        results = self._attention(
            _array(q, [self._tokens(tokens)]),
            *(x if x is None else _array(self._typed(x), pages) for x in (k_cache, v_cache)),
            None,
            None,
            table,
            kv_starts=None if kv_starts is None else _array(kv_starts, [requests]),
            k_scale=self._scale(k_scale),
            v_scale=self._scale(v_scale),
            plan=plan.work,
            **self._inputs(inputs, tokens, len(kv_lens)),
        )
        result, lse = map(_tensor, results)
        out = _into(out, result[:tokens])
        return (out, lse[:, :tokens].contiguous()) if return_lse else out


class TorchIndexKernels(_VariantKernels):
    def __init__(self, variant: Variant, module: Any) -> None:
        super().__init__(variant, module)
        self._index = _on_cpu(module.index)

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
        tokens, requests, page = len(q), _size(len(kv_lens), _LEAST_REQUESTS), self._variant.page
        # Scratch grows with the keys that the table can hold.
        columns = _size(block_table.shape[1], -(-_LEAST_INDEXED // page))
        picks = self._index(
            _array(q, [self._tokens(tokens)]),
            _array(self._typed(k_cache), [_size(len(k_cache), -(-_LEAST_SLOTS // page))]),
            _offsets(cu_q_lens, tokens, requests),
            _array(kv_lens, [requests]),
            _array(block_table, [requests, columns]),
            k_scale=self._scale(k_scale),
            **self._inputs(inputs, tokens, len(kv_lens)),
        )
        return _into(out, _tensor(picks)[:tokens])


class TorchSharedKernels:
    def __init__(self, module: Any) -> None:
        self._merge_states = _on_cpu(module.merge_states)
        self._to_slots = _on_cpu(module.to_slots, static_argnames=("page",))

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

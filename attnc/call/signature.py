"""What one variant accepts. These checks read shapes and types, never a tensor's values."""

from collections.abc import Collection
from typing import Any

import numpy as np

from attnc.call.arrays import DTYPE_NAMES, F32, FLOATS, I32, Arrays, DTypes
from attnc.call.wording import (
    describe,
    integer,
    is_jax_array,
    is_tensor,
    number,
    wrong,
    wrong_shape,
)
from attnc.dsl.errors import InputError, did_you_mean
from attnc.dsl.ir import INT_MAX, INT_MIN, LANES, WORD_BYTES, DType, Input, Type, Variant

_INPUT_DTYPES: dict[Type, DTypes] = {Type.I32: I32, Type.F32: FLOATS, Type.BOOL: ("bool",)}
_SLOT_DTYPES: DTypes = ("int32", "int64")
_LATENT = "a latent variant's values lie in its keys"
# Far beyond what fills any device. More could only fail to allocate, or to launch.
_MOST_SPLITS = 1 << 16
_MOST_SCRATCH = 64 << 30


class Signature:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.dtypes: DTypes = (DTYPE_NAMES[variant.dtype],)
        self.kv_dtypes: DTypes = (DTYPE_NAMES[variant.kv_dtype],)
        self._is_fp8 = variant.kv_dtype is DType.FP8_E4M3
        self._holds_scales = variant.kv_dtype.holds_scales
        self._is_fused, self._cache_shape = variant.fused, variant.cache_shape
        self._no_values = "an indexer has no values" if variant.is_indexer else _LATENT
        self.declared = {declared.name: declared for declared in variant.inputs}
        self.required = tuple(declared.name for declared in variant.read_inputs)
        self.has_scalars = not all(declared.dims for declared in variant.inputs)

    def queries(self, q: Any, arrays: Arrays) -> int:
        """Returns the number of tokens."""
        variant = self.variant
        shape = arrays.shape("q", q, self.dtypes)
        if len(shape) != 3 or shape[1] != variant.heads or shape[2] != variant.head_dim:
            dims = ("heads", variant.heads), ("head_dim", variant.head_dim)
            raise wrong_shape("q", shape, "tokens", *dims)
        arrays.channels("q", q)
        return shape[0]

    def output(self, out: Any, tokens: int, arrays: Arrays) -> None:
        heads, width = self.variant.heads, self.variant.value_dim
        shape = arrays.shape("out", out, self.dtypes)
        if shape != (tokens, heads, width):
            dims = ("tokens", tokens), ("heads", heads), ("value_dim", width)
            raise wrong_shape("out", shape, *dims)
        arrays.channels("out", out)

    def caches(self, k_cache: Any, v_cache: Any, paged: bool, arrays: Arrays) -> None:
        variant = self.variant
        if self._holds_scales:
            self._records(k_cache, paged, arrays)
            _absent("v_cache", v_cache, self._no_values)
            return
        heads = variant.kv_heads
        dtypes = arrays.fp8 if self._is_fp8 else self.kv_dtypes
        shape = arrays.shape("k_cache", k_cache, dtypes)
        if self._is_fused:
            self._fused(k_cache, shape, paged, arrays)
            _absent("v_cache", v_cache, f"`layout = {variant.layout}` has its values in `k_cache`")
            return
        size = shape[0] if shape else 0
        outer = (size, variant.page, heads) if paged else (size, heads)
        # A TPU reads only whole lanes in place, and JAX has no view that could hide the padding.
        may_pad = variant.latent and is_jax_array(k_cache)
        padded = may_pad and shape == (*outer, variant.head_dim + -variant.head_dim % LANES)
        if shape != (*outer, variant.head_dim) and not padded:
            dims = self._cache_dims(paged, "pages" if paged else "rows")
            raise wrong_shape("k_cache", shape, *dims, ("head_dim", variant.head_dim))
        arrays.channels("k_cache", k_cache)
        if variant.latent:
            _absent("v_cache", v_cache, self._no_values)
            return
        shape = arrays.shape("v_cache", v_cache, dtypes)
        if shape != (*outer, variant.value_dim):
            dims = self._cache_dims(paged, ("pages" if paged else "rows", size))
            raise wrong_shape("v_cache", shape, *dims, ("value_dim", variant.value_dim))
        arrays.channels("v_cache", v_cache)

    def _records(self, cache: Any, paged: bool, arrays: Arrays) -> None:
        # Engines type these bytes either way, and only torch can view one as the other.
        dtypes = self.kv_dtypes if is_jax_array(cache) else arrays.fp8
        shape = arrays.shape("k_cache", cache, dtypes)
        shapes = [self._cache_shape, *([self._whole_lanes()] if is_jax_array(cache) else [])]
        if all(shape[1:] != each[0 if paged else 1 :] for each in shapes):
            dims = self._cache_dims(paged, "pages" if paged else "rows")
            raise wrong_shape("k_cache", shape, *dims, ("bytes", self._cache_shape[-1]))
        arrays.channels("k_cache", cache)
        arrays.words("k_cache", cache, self.variant.kv_dtype is DType.FP8_DS_INDEX)

    def _whole_lanes(self) -> tuple[int, ...]:
        """A cache of bytes as a TPU reads it in place: each record padded, or else each page."""
        page, heads, size = self._cache_shape
        if self.variant.kv_dtype is DType.FP8_DS_INDEX:
            return -(-page * size // (WORD_BYTES * LANES)), WORD_BYTES, LANES
        return page, heads, size + -size % LANES

    def _fused(self, cache: Any, shape: tuple[int, ...], paged: bool, arrays: Arrays) -> None:
        page, *token = self._cache_shape
        if shape[1:] != self._cache_shape[0 if paged else 1 :]:
            outer: list[Any] = ["pages", ("page", page)] if paged else ["rows"]
            remedy = f"`layout = {self.variant.layout}` packs keys and values into one cache"
            raise wrong_shape("k_cache", shape, *outer, *token, remedy=remedy)
        arrays.channels("k_cache", cache)
        arrays.rows("k_cache", cache)

    def _cache_dims(self, paged: bool, first: str | tuple[str, int]) -> list[str | tuple[str, int]]:
        page = [("page", self.variant.page)] if paged else []
        return [first, *page, ("kv_heads", self.variant.kv_heads)]

    def new_tokens(self, k: Any, v: Any, slots: Any, arrays: Arrays) -> int:
        """The arguments of `append`. Returns the number of slots."""
        variant = self.variant
        heads = "kv_heads", variant.kv_heads
        shape = arrays.shape("k", k, self.dtypes)
        if len(shape) != 3 or shape[1] != variant.kv_heads or shape[2] != variant.head_dim:
            raise wrong_shape("k", shape, "tokens", heads, ("head_dim", variant.head_dim))
        arrays.channels("k", k)
        tokens = shape[0]
        if variant.latent:
            _absent("v", v, self._no_values)
        else:
            shape = arrays.shape("v", v, self.dtypes)
            if shape != (tokens, variant.kv_heads, variant.value_dim):
                width = "value_dim", variant.value_dim
                raise wrong_shape("v", shape, ("tokens", tokens), heads, width)
            arrays.channels("v", v)
        shape = arrays.shape("slots", slots, _SLOT_DTYPES)
        if len(shape) != 1 or shape[0] > tokens:
            raise wrong_shape("slots", shape, f"at most tokens={tokens}")
        return shape[0]

    def scale(self, name: str, value: Any, arrays: Arrays) -> Any:
        if type(value) is float or not _is_array(value):
            return number(name, value)
        value = arrays.scalar(value, F32[0])
        shape = arrays.shape(name, value, F32)
        heads = self.variant.kv_heads
        if shape and shape != (1,) and shape != (heads,):
            raise wrong(name, f"one element or shape [kv_heads={heads}]", f"shape {list(shape)}")
        return value

    def splits(self, value: object, tokens: int) -> int:
        """Each split has its own f32 copy of the output and of the lse."""
        splits = integer("splits", value, 1)
        each = 4 * tokens * self.variant.heads * (self.variant.value_dim + 1)
        if splits > 1 and (splits > _MOST_SPLITS or splits * each > _MOST_SCRATCH):
            most = max(min(_MOST_SPLITS, _MOST_SCRATCH // max(each, 1)), 1)
            expected = f"at most {most} for tokens={tokens}, as each split copies the output"
            raise wrong("splits", expected, str(splits), "leave it out, and the kernels choose")
        return splits

    def inputs(
        self,
        given: dict[str, Any],
        needed: Collection[str],
        keywords: Collection[str],
        tokens: int,
        requests: int,
        arrays: Arrays,
    ) -> None:
        """Scalars in `given` become plain Python values. `keywords` are the call's own."""
        for name, value in given.items():
            declared = self.declared.get(name)
            if declared is None:
                raise self._unknown(name, keywords)
            if declared.dims:
                _table(declared, value, tokens, requests, arrays)
                if declared is self.variant.keys:
                    self._list_length(name, value.shape[-1])
            else:
                given[name] = _scalar(declared, value, arrays)
        for name in needed:
            if name not in given:
                declared = self.declared[name]
                dims = f"[{', '.join(map(str, declared.dims))}]" if declared.dims else ""
                expected = f"the input {name}: {declared.type}{dims} of {self.variant.name}"
                raise wrong(name, expected, "nothing", f"pass {name}=...")

    def _list_length(self, name: str, entries: int) -> None:
        most = INT_MAX // 2 // self.variant.key_block
        if entries > most:
            raise wrong(name, f"at most {most} entries a row", str(entries))

    def _unknown(self, name: str, keywords: Collection[str]) -> InputError:
        inputs = ", ".join(self.declared) or "it has none"
        return wrong(
            name,
            f"a keyword of the call or an input of {self.variant.name} ({inputs})",
            "an unknown name",
            did_you_mean(name, [*self.declared, *keywords], ""),
        )


def batch(cu_q_lens: Any, kv_lens: Any, key_range: Any, arrays: Arrays) -> int:
    """Returns the number of requests."""
    shape = arrays.shape("kv_lens", kv_lens, I32)
    if len(shape) != 1:
        raise wrong_shape("kv_lens", shape, "requests")
    requests = shape[0]
    shape = arrays.shape("cu_q_lens", cu_q_lens, I32)
    if shape != (requests + 1,):
        remedy = f"`kv_lens` has {requests} requests"
        raise wrong_shape("cu_q_lens", shape, ("requests + 1", requests + 1), remedy=remedy)
    if key_range is not None:
        shape = arrays.shape("key_range", key_range, I32)
        if shape != (requests, 2):
            raise wrong_shape("key_range", shape, ("requests", requests), 2)
    return requests


def paging(block_table: Any, kv_starts: Any, requests: int, arrays: Arrays) -> bool:
    """Returns whether the cache is paged."""
    if (block_table is None) == (kv_starts is None):
        expected = "either a block table or `kv_starts=` for unpaged K and V"
        raise wrong("block_table", expected, "neither" if kv_starts is None else "both")
    if block_table is None:
        shape = arrays.shape("kv_starts", kv_starts, I32)
        if shape != (requests,):
            raise wrong_shape("kv_starts", shape, ("requests", requests))
        return False
    shape = arrays.shape("block_table", block_table, I32)
    if len(shape) != 2 or shape[0] != requests:
        raise wrong_shape("block_table", shape, ("requests", requests), "any")
    return True


def _is_array(value: object) -> bool:
    """Of either library, so that one of the wrong library is refused as such."""
    return is_tensor(value) or is_jax_array(value)


def _absent(name: str, value: object, reason: str) -> None:
    if value is not None:
        raise wrong(name, f"None, as {reason}", describe(value))


def _table(declared: Input, value: Any, tokens: int, requests: int, arrays: Arrays) -> None:
    shape = arrays.shape(declared.name, value, _INPUT_DTYPES[declared.type])
    if shape == declared.dims:
        return
    sizes = {"tokens": tokens, "requests": requests}
    if len(shape) == len(declared.dims):
        for dim, size in zip(declared.dims, shape, strict=True):
            if dim != size and dim != "_" and sizes.get(dim) != size:  # type: ignore[arg-type]
                break
        else:
            return
    dims = [(str(dim), sizes[str(dim)]) if dim in sizes else dim for dim in declared.dims]
    raise wrong_shape(declared.name, shape, *dims)


def _scalar(declared: Input, value: Any, arrays: Arrays) -> Any:
    name = declared.name
    if _is_array(value):
        dtypes = _INPUT_DTYPES[declared.type]
        value = arrays.scalar(value, dtypes[0])
        shape = arrays.shape(name, value, dtypes)
        if shape and shape != (1,):
            raise wrong(name, f"a scalar {declared.type}", f"shape {list(shape)}")
        return value
    if declared.type is Type.F32:
        return number(name, value)
    if declared.type is Type.I32:
        return integer(name, value, INT_MIN)
    if not isinstance(value, bool | np.bool_):
        raise wrong(name, "a bool or a tensor", describe(value))
    return bool(value)

"""A call's arguments against the argument table. This reads shapes and types, never values."""

from collections.abc import Collection
from typing import Any

import numpy as np

from attnc.call.arrays import F32, FLOATS, Arrays, DTypes
from attnc.call.torch.overlap import writable
from attnc.call.wording import (
    describe,
    integer,
    is_jax_array,
    is_tensor,
    number,
    wrong,
    wrong_shape,
)
from attnc.codegen import abi
from attnc.codegen.work.machine import MOST
from attnc.dsl.errors import InputError, did_you_mean
from attnc.dsl.ir import DENSE_PAGE, INT_MAX, INT_MIN, LANES, WORD_BYTES, DType, Type, Variant

_SLOT_DTYPES: DTypes = ("int32", "int64")
_LATENT = "a latent variant's values lie in its keys"
# Far beyond what fills any device. More could only fail to allocate, or to launch.
_MOST_SPLITS = 1 << 16
_MOST_SCRATCH = 64 << 30


class Checks:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.kv_dtypes = (variant.kv_dtype.element,)
        self._is_fp8 = variant.kv_dtype is DType.FP8_E4M3
        self._formats = variant.formats
        self._is_fused, self._cache_shape = variant.fused, variant.cache_shape
        self._no_values = "an indexer has no values" if variant.is_indexer else _LATENT
        listed = (each for operation in abi.operations(variant).values() for each in operation)
        self._table: dict[str, Any] = {
            each.name: each for each in (*listed, *abi.SCALES) if not each.input
        }
        # What a call takes beside its own keywords. An input that no field reads is accepted too.
        further = () if variant.is_indexer else abi.NUMBERS[len(abi.SCALES) :]
        self._further = {each.name: each for each in (*further, *map(abi.of_input, variant.inputs))}
        self.required = tuple(declared.name for declared in variant.read_inputs)
        # These never reach a target, which might know such a name as an argument of its own.
        self.unread = tuple(each.name for each in variant.inputs if each.name not in self.required)
        self.ints = tuple(each.name for each in variant.inputs if each.type is Type.I32)
        self.has_scalars = any(isinstance(each, abi.Number) for each in self._further.values())

    def call(
        self,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        cu_q_lens: Any,
        kv_lens: Any,
        block_table: Any,
        kv_starts: Any,
        key_range: Any,
        out: Any,
        arrays: Arrays,
    ) -> tuple[int, int]:
        """Returns the numbers of tokens and of requests."""
        table, sizes = self._table, dict[str, int]()
        _rows(table["q"], q, sizes, arrays)
        sizes["requests"] = self.batch(cu_q_lens, kv_lens, key_range, arrays)
        if (block_table is None) == (kv_starts is None):
            expected = "either a block table or `kv_starts=` for unpaged K and V"
            raise wrong("block_table", expected, "neither" if kv_starts is None else "both")
        if kv_starts is None:
            self.table(block_table, sizes["requests"], arrays)
        else:
            _tensor(table["kv_starts"], kv_starts, sizes, arrays)
        self.caches(k_cache, v_cache, kv_starts is None, arrays)
        if out is not None:
            arrays.in_place("out")
            _rows(table["picks" if self.variant.is_indexer else "out"], out, sizes, arrays, "out")
            writable("out", out)
        return sizes["tokens"], sizes["requests"]

    def dense(self, q: Any, k: Any, v: Any, arrays: Arrays) -> tuple[int, int]:
        """Returns the rows of the batch, and `q_len`."""
        variant, sizes = self.variant, dict[str, int]()

        def check(name: str, value: Any, *dims: abi.Dim) -> None:
            _rows(abi.Tensor(name, variant.dtype, "", ("batch", *dims)), value, sizes, arrays)

        keys = ("kv_heads", variant.kv_heads), "kv_len"
        check("q", q, ("heads", variant.heads), "q_len", ("head_dim", variant.head_dim))
        check("k", k, *keys, ("head_dim", variant.head_dim))
        if variant.latent:
            _absent("v", v, self._no_values)
        else:
            check("v", v, *keys, ("value_dim", variant.value_dim))
        if sizes["kv_len"] > DENSE_PAGE:
            raise wrong("k", f"a kv_len of at most {DENSE_PAGE}", str(sizes["kv_len"]))
        if (rows := sizes["batch"] * variant.heads * sizes["q_len"]) > MOST:
            raise wrong("q", f"batch * heads * q_len of at most {MOST}", str(rows))
        return sizes["batch"], sizes["q_len"]

    def batch(self, cu_q_lens: Any, kv_lens: Any, key_range: Any, arrays: Arrays) -> int:
        """Returns the number of requests."""
        sizes: dict[str, int] = {}
        _tensor(self._table["kv_lens"], kv_lens, sizes, arrays)
        requests = sizes["requests"]
        sizes["requests + 1"], remedy = requests + 1, f"`kv_lens` has {requests} requests"
        _tensor(self._table["cu_q_lens"], cu_q_lens, sizes, arrays, remedy=remedy)
        if key_range is not None:
            _tensor(self._table["key_range"], key_range, sizes, arrays)
        return requests

    def table(self, block_table: Any, requests: int, arrays: Arrays) -> None:
        _tensor(self._table["block_table"], block_table, {"requests": requests}, arrays)

    def caches(self, k_cache: Any, v_cache: Any, paged: bool, arrays: Arrays) -> None:
        variant = self.variant
        if self._formats:
            size = self._formatted("k", k_cache, None, paged, arrays)
            if variant.latent:
                _absent("v_cache", v_cache, self._no_values)
            else:
                self._formatted("v", v_cache, size, paged, arrays)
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

    def _formatted(self, x: str, cache: Any, size: int | None, paged: bool, arrays: Arrays) -> int:
        """Returns its pages, or unpaged its rows. If `size` is given, they must be so many."""
        name, format, own = f"{x}_cache", self._formats[x], self.variant.shape_of(x)
        dtypes: DTypes = (format.element,)
        codes = format.parts[0].element
        # Engines type these bytes either way, and only torch can view one as the other.
        if codes.bits == 8 and codes.array_type and not is_jax_array(cache):
            dtypes = tuple(dict.fromkeys((codes.array_type, "uint8")))
        shape = arrays.shape(name, cache, dtypes)
        shapes = [own, *([self._whole_lanes(x)] if is_jax_array(cache) else [])]
        if all(shape[1:] != each[0 if paged else 1 :] for each in shapes) or (
            size not in (None, shape[0])
        ):
            first = "pages" if paged else "rows"
            dims = self._cache_dims(paged, first if size is None else (first, size))
            raise wrong_shape(
                name, shape, *dims, ("channels" if format.plain else "bytes", own[-1])
            )
        if format.is_planar and not paged and shape[0] % own[0]:
            expected = f"whole pages of {own[0]} rows, as `{format}` lays out a page's bytes"
            raise wrong(name, expected, f"{shape[0]} rows")
        arrays.channels(name, cache)
        arrays.words(name, cache, format)
        return shape[0]

    def _whole_lanes(self, x: str) -> tuple[int, ...]:
        """A cache of bytes as a TPU reads it in place: each row padded, or an indexer's pages."""
        page, heads, size = shape = self.variant.shape_of(x)
        if not self._formats[x].is_planar:
            return page, heads, size + -size % LANES
        words = -(-page * size // (WORD_BYTES * LANES))
        return (words, WORD_BYTES, LANES) if self.variant.scales_sums else shape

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
        sizes: dict[str, int] = {}
        _rows(self._table["k"], k, sizes, arrays)
        if self.variant.latent:
            _absent("v", v, self._no_values)
        else:
            _rows(self._table["v"], v, sizes, arrays)
        shape = arrays.shape("slots", slots, _SLOT_DTYPES)
        if len(shape) != 1 or shape[0] > sizes["tokens"]:
            raise wrong_shape("slots", shape, f"at most tokens={sizes['tokens']}")
        return shape[0]

    def number(self, name: str, value: Any, arrays: Arrays) -> Any:
        return value if type(value) is float else self._number(self._table[name], value, arrays)

    def _number(self, argument: abi.Number, value: Any, arrays: Arrays) -> Any:
        name, heads = argument.name, self.variant.kv_heads
        if _is_array(value):
            dtypes = F32 if argument.by_head else _dtypes(argument)
            value = arrays.scalar(value, dtypes[0])
            shape = arrays.shape(name, value, dtypes)
            if shape and shape != (1,) and not (argument.by_head and shape == (heads,)):
                either = f"one element or shape [kv_heads={heads}]"
                expected = either if argument.by_head else f"a scalar {argument.type}"
                raise wrong(name, expected, f"shape {list(shape)}")
            return value
        if argument.type is Type.F32:
            return number(name, value, "a number or a tensor")
        if argument.type is Type.I32:
            return integer(name, value, INT_MIN)
        if not isinstance(value, bool | np.bool_):
            raise wrong(name, "a bool or a tensor", describe(value))
        return bool(value)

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
            argument = self._further.get(name)
            if argument is None:
                raise self._unknown(name, keywords)
            if isinstance(argument, abi.Number):
                given[name] = self._number(argument, value, arrays)
                continue
            _tensor(argument, value, {"tokens": tokens, "requests": requests}, arrays)
            if argument.input is self.variant.keys:
                self._list_length(name, value.shape[-1])
        for name in needed:
            if name not in given:
                (declared,) = (each for each in self.variant.inputs if each.name == name)
                expected = f"the input {name}: {declared.declaration} of {self.variant.name}"
                raise wrong(name, expected, "nothing", f"pass {name}=...")

    def _list_length(self, name: str, entries: int) -> None:
        most = INT_MAX // 2 // self.variant.key_block
        if entries > most:
            raise wrong(name, f"at most {most} entries a row", str(entries))

    def _unknown(self, name: str, keywords: Collection[str]) -> InputError:
        inputs = ", ".join(each.name for each in self.variant.declared_inputs) or "it has none"
        return wrong(
            name,
            f"a keyword of the call or an input of {self.variant.name} ({inputs})",
            "an unknown name",
            did_you_mean(name, [*self._further, *keywords], ""),
        )


def _dtypes(argument: abi.Argument) -> DTypes:
    return FLOATS if argument.type is Type.F32 else (argument.type.element,)


def _tensor(
    argument: abi.Tensor,
    value: Any,
    sizes: dict[str, int],
    arrays: Arrays,
    name: str = "",
    remedy: str = "",
) -> None:
    """`sizes` has the named dimensions that are known, and learns the others."""
    name, dims = name or argument.name, argument.dims
    shape = arrays.shape(name, value, _dtypes(argument))
    wanted = [(dim, sizes[dim]) if isinstance(dim, str) and dim in sizes else dim for dim in dims]
    for dim, size in zip(wanted, shape, strict=False):
        if isinstance(dim, str):
            sizes.update({} if dim == "_" else {dim: size})
        elif size != (dim[1] if isinstance(dim, tuple) else dim):
            break
    else:
        if len(shape) == len(dims):
            return
    if argument.input is None:
        wanted = ["any" if dim == "_" else dim for dim in wanted]
    raise wrong_shape(name, shape, *wanted, remedy=remedy)


def _rows(
    argument: abi.Tensor, value: Any, sizes: dict[str, int], arrays: Arrays, name: str = ""
) -> None:
    _tensor(argument, value, sizes, arrays, name)
    arrays.channels(name or argument.name, value)


def _is_array(value: object) -> bool:
    """Of either library, so that one of the wrong library is refused as such."""
    return is_tensor(value) or is_jax_array(value)


def _absent(name: str, value: object, reason: str) -> None:
    if value is not None:
        raise wrong(name, f"None, as {reason}", describe(value))

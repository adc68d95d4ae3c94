"""The structs of the C interface, stated once: headers print them and ctypes mirrors them."""

import ctypes
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from attnc.codegen.expressions import input_name
from attnc.dsl.ir import Input, Type, Variant

_NUMBERS: dict[str, Any] = {
    "uint8_t": ctypes.c_uint8,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
}
_ELEMENTS = {Type.BOOL: "uint8_t", Type.I32: "int32_t", Type.F32: "float"}


@dataclass(frozen=True)
class Field:
    type: "str | Struct"
    name: str
    note: str = ""

    @property
    def declaration(self) -> str:
        return f"{self.type.name if isinstance(self.type, Struct) else self.type} {self.name};"


@dataclass(frozen=True)
class Struct:
    name: str
    summary: str
    fields: tuple[Field, ...]

    @cached_property
    def mirror(self) -> type[ctypes.Structure]:
        def of(type: str | Struct) -> Any:
            if isinstance(type, Struct):
                return type.mirror
            return ctypes.c_void_p if type.endswith("*") else _NUMBERS[type]

        fields = [(field.name, of(field.type)) for field in self.fields]
        return type(self.name, (ctypes.Structure,), {"_fields_": fields})

    def __call__(self, *values: Any, **named: Any) -> ctypes.Structure:
        return self.mirror(*values, **named)


def _int64s(*names: str) -> tuple[Field, ...]:
    return tuple(Field("int64_t", name) for name in names)


ROWS = Struct(
    "attnc_rows",
    "[tokens, heads, channels]. All strides count elements, and that of channels is 1.",
    (Field("void*", "data"), *_int64s("token_stride", "head_stride")),
)
CACHE = Struct(
    "attnc_cache",
    "[pages, page, kv_heads, channels]. Unpaged, each row is a page and `slot_stride` is unused.",
    (Field("void*", "data"), *_int64s("pages", "page_stride", "slot_stride", "head_stride")),
)
SCALE = Struct(
    "attnc_scale",
    "A real value is the stored one times this.",
    (
        Field("float", "number", "1 for no scaling"),
        Field("const float*", "values", "or, unless NULL, values[kv_head * stride]"),
        Field("int64_t", "stride"),
    ),
)
BATCH = Struct(
    "attnc_batch",
    "What a plan is made from.",
    (
        Field("int32_t", "requests"),
        Field("int32_t", "tokens", "rows of q, padding included"),
        Field("const int32_t*", "cu_q_lens", "[requests + 1]; later rows are padding, and give 0"),
        Field("const int32_t*", "kv_lens", "[requests], counting the new tokens"),
        Field("const int32_t*", "key_range", "NULL, or [requests, 2]: see only [start, stop)"),
        Field("int32_t", "max_q_len", "0, or a bound on new tokens, which may spare a launch"),
        Field("int32_t", "splits", "0, or how many ways to split every tile's keys"),
    ),
)
CALL = Struct(
    "attnc_call",
    "One layer's tensors.",
    (
        Field(ROWS, "q"),
        Field(CACHE, "k_cache"),
        Field(CACHE, "v_cache", "unused with a latent cache"),
        Field(SCALE, "k_scale"),
        Field(SCALE, "v_scale"),
        Field("const int32_t*", "block_table", "[requests, table_columns], or NULL if unpaged"),
        *_int64s("table_columns", "table_stride"),
        Field("const int32_t*", "kv_starts", "[requests]: each one's first row, if unpaged"),
        Field(ROWS, "out"),
        Field("float*", "lse", "NULL, or [heads, tokens]: natural log, sink included"),
    ),
)
INDEX_CALL = Struct(
    "attnc_index_call",
    "A batch, and one layer's tensors for an indexer.",
    (
        Field("int32_t", "requests"),
        Field("int32_t", "tokens", "rows of q, padding included"),
        Field("const int32_t*", "cu_q_lens", "[requests + 1]; later rows are padding: all -1"),
        Field("const int32_t*", "kv_lens", "[requests], counting the new tokens"),
        Field(ROWS, "q"),
        Field(CACHE, "k_cache"),
        Field(SCALE, "k_scale"),
        Field("const int32_t*", "block_table", "[requests, table_columns]"),
        *_int64s("table_columns", "table_stride"),
        Field("int32_t*", "picks", "[tokens, top]"),
        Field("int64_t", "picks_stride"),
    ),
)
NEW_TOKENS = Struct(
    "attnc_new_tokens",
    "Rows to store in the caches, divided by their scales.",
    (
        Field("int64_t", "tokens"),
        Field("const void*", "slots", "page_id * page + offset; one outside the cache is skipped"),
        Field("int64_t", "slot_bytes", "4 or 8"),
        Field("int64_t", "slot_stride"),
        Field(ROWS, "k"),
        Field(CACHE, "k_cache"),
        Field(SCALE, "k_scale"),
        Field(ROWS, "v", "this and the rest are unused with a latent cache"),
        Field(CACHE, "v_cache"),
        Field(SCALE, "v_scale"),
    ),
)
STATE = Struct(
    "attnc_state",
    "Attention over some of the keys.",
    (
        Field(ROWS, "out"),
        Field("float*", "lse", "[heads, tokens], natural log; -inf or +inf marks an empty part"),
        *_int64s("lse_head_stride", "lse_token_stride"),
    ),
)
MERGE = Struct(
    "attnc_merge",
    "Two states of one shape, and their union.",
    (
        Field("int32_t", "dtype", "ATTNC_F32, ATTNC_F16 or ATTNC_BF16"),
        Field("int32_t", "channels"),
        *_int64s("tokens", "heads"),
        Field(STATE, "a"),
        Field(STATE, "b"),
        Field(STATE, "merged", "may be `a` or `b`; its lse may be NULL"),
    ),
)
MATRIX = Struct(
    "attnc_matrix",
    "[rows, columns] of int32_t.",
    (Field("const int32_t*", "data"), *_int64s("rows", "columns", "row_stride", "column_stride")),
)
PICKS = Struct(
    "attnc_picks",
    "Positions within requests, and where their slots go.",
    (
        Field(MATRIX, "picks"),
        Field("const int32_t*", "request_of_row"),
        Field("int64_t", "request_stride"),
        Field(MATRIX, "block_table"),
        Field("int32_t", "page"),
        Field("int32_t*", "slots", "dense, of the shape of `picks`; -1 where there is no slot"),
    ),
)

# By the macro that guards them, so that any of the headers may be included together.
OF_VARIANTS = {"ATTNC_ROWS": (ROWS,), "ATTNC_CALL": (CACHE, SCALE, BATCH, CALL, NEW_TOKENS)}
OF_INDEXERS = {**OF_VARIANTS, "ATTNC_INDEX_CALL": (INDEX_CALL,)}
OF_SHARED = {"ATTNC_ROWS": (ROWS,), "ATTNC_MERGE": (STATE, MERGE, MATRIX, PICKS)}
MERGE_DTYPES = ("f32", "f16", "bf16")


def _input_fields(input: Input) -> tuple[Field, ...]:
    element = _ELEMENTS[input.type]
    if not input.dims:
        return (
            Field(element, input_name(input, "number")),
            Field(f"const {element}*", input_name(input, "at"), "or, unless NULL, what lies here"),
        )
    axes = range(len(input.dims))
    return (
        Field(f"const {element}*", input_name(input), f"[{', '.join(map(str, input.dims))}]"),
        *(Field("int32_t", input_name(input, f"len{axis}")) for axis in axes),
        *_int64s(*(input_name(input, f"stride{axis}") for axis in axes)),
    )


def inputs(variant: Variant) -> Struct | None:
    """None if the spec reads no input: its entry points then have no such parameter."""
    fields = tuple(field for input in variant.read_inputs for field in _input_fields(input))
    return Struct(f"attnc_{variant.name}_inputs", "The spec's inputs.", fields) if fields else None

"""The structs of the C interface, from the argument table: headers print them and ctypes mirrors
them. Their names and the order of their fields are public.
"""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attnc.codegen import abi as table
from attnc.codegen.ir import build as b
from attnc.codegen.ir.cpp_forms import literal
from attnc.dsl.ir import DType, Format, Type, Variant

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
    arguments: tuple[table.Argument, ...] = ()  # that its last fields stand for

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
OF_SHARED = {"ATTNC_ROWS": (ROWS,), "ATTNC_MERGE": (STATE, MERGE, MATRIX, PICKS)}
OF_ANY_CALL = {"ATTNC_ROWS": (ROWS,), "ATTNC_SCALE": (SCALE,)}
MERGE_DTYPES = ("f32", "f16", "bf16")

_SLOTS = (
    Field("int64_t", "tokens"),
    Field("const void*", "slots", "page_id * page + offset; one outside the cache is skipped"),
    Field("int64_t", "slot_bytes", "4 or 8"),
    Field("int64_t", "slot_stride"),
)
_RENAMED = {
    "table_width": Field("int64_t", "table_columns"),
    "picks_token_stride": Field("int64_t", "picks_stride"),
}


def fields(argument: table.Argument) -> tuple[Field, ...]:
    if argument in table.SCALES:
        return (Field(SCALE, argument.name),)
    if isinstance(argument.type, DType | Format):
        if argument.kind == "cache":
            return (Field(CACHE, argument.name),)
        # A dense call's queries have one stride more than rows do.
        outer = argument.strides[:-2] if isinstance(argument, table.Tensor) else ()
        return Field(ROWS, argument.name), *_int64s(*outer)
    element, name = _ELEMENTS[argument.type], argument.name
    const = "" if isinstance(argument, table.Tensor) and argument.written else "const "
    types = {"address": f"{const}{element}*", "size": "int32_t", "stride": "int64_t"}
    words = [
        _RENAMED.get(word.name, Field(types.get(word.role, element), word.name))
        for word in argument.fields
    ]
    if not isinstance(argument, table.Number):
        return replace(words[0], note=argument.note), *words[1:]
    # C fills with zeros what an initialiser leaves out, and that must mean the default.
    given = Field("int32_t", f"has_{name}", f"if 0, the number is {argument.default}")
    return (
        Field(element, f"number_{name}", argument.note),
        replace(words[0], note="or, unless NULL, what lies here"),
        *words[1:-1],
        *([] if argument.default is None else [given]),
    )


def loaded(number: table.Number, holder: str) -> str:
    """A number's value for KV head `g`, from a struct whose fields are reached by `holder`."""
    names = [holder + field.name for field in fields(number)]
    if number in table.SCALES:
        names = [f"{names[0]}.{field.name}" for field in SCALE.fields]
    value = names[0]
    if number not in table.SCALES and number.default is not None:
        value = f"{names[-1]} ? {value} : {literal(b.const(number.default))}"
    return f"scalar_from({names[1]}, {f'g * {names[2]}' if number.by_head else 0}, {value})"


@dataclass(frozen=True)
class Interface:
    batch: Struct
    call: Struct
    index_call: Struct
    new_tokens: Struct
    inputs: Struct | None  # None if the spec reads none: entry points then have no such parameter

    def by_guard(self, is_indexer: bool) -> dict[str, tuple[Struct, ...]]:
        common = CACHE, self.batch, self.call, self.new_tokens
        own = {"ATTNC_INDEX_CALL": (self.index_call,)} if is_indexer else {}
        return {**OF_ANY_CALL, "ATTNC_CALL": common, **own}


def interface(variant: Variant) -> Interface:
    """All but the inputs' struct are the same for any variant: a latent one leaves some unused."""

    def struct(name: str, summary: str, of: Iterable[table.Argument], *first: Field) -> Struct:
        arguments = tuple(of)
        listed = *first, *(field for argument in arguments for field in fields(argument))
        return Struct(f"attnc_{name}", summary, listed, arguments)

    inputs = tuple(map(table.of_input, variant.read_inputs))
    index = table.operations(replace(variant, latent=True, top=1))["index"]
    plan, call, append = table.operations(replace(variant, latent=False, top=None)).values()
    new_rows = sorted((a for a in append if a.name[0] in "kv"), key=lambda a: a.name[0])
    storing = "Rows to store in the caches, divided by their scales. A scale of 0 stores zeros."
    return Interface(
        struct("batch", "The requests of a step.", (a for a in plan if a not in inputs)),
        struct("call", "One layer's tensors.", (a for a in call if a not in plan.arguments)),
        struct("index_call", "A batch and a layer.", (a for a in index if a not in inputs)),
        struct("new_tokens", storing, new_rows, *_SLOTS),
        struct(f"{variant.name}_inputs", "The spec's inputs.", inputs) if inputs else None,
    )

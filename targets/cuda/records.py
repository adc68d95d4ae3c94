"""The structs that carry a call's arguments. One table gives both the C text and the packing."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from attnc.codegen.expressions import input_name
from attnc.dsl.ir import DType, Input, Type, Variant

# In the order of the header's enum.
MERGED_TYPES = (DType.F32, DType.F16, DType.BF16)

_STRIDE = "long long"
_CODES = {"int": "i", "float": "f", _STRIDE: "q"}
_ELEMENTS = {Type.BOOL: "unsigned char", Type.I32: "int", Type.F32: "float"}


@dataclass(frozen=True)
class Field:
    type: str
    name: str
    note: str = ""


@dataclass(frozen=True)
class Record:
    name: str
    fields: tuple[Field, ...]

    def packer(self, derived: str = "") -> struct.Struct:
        """`derived` has the codes of the members that a derived struct adds."""
        codes = "".join("P" if "*" in each.type else _CODES[each.type] for each in self.fields)
        return struct.Struct(f"@{codes}0q{derived}0q")


def prefix(variant: Variant) -> str:
    return f"attnc_{variant.name}"


def caches(variant: Variant) -> str:
    return "k" if variant.latent else "kv"


def _tensor(type: str, name: str, note: str, stem: str, *axes: str) -> list[Field]:
    return [Field(type, name, note), *(Field(_STRIDE, f"{stem}_{axis}_stride") for axis in axes)]


def cache_axes(variant: Variant) -> tuple[str, ...]:
    """Those with a stride. An indexer has one key a token, and may lay out its pages itself."""
    if variant.is_indexer:
        return ("page",) if variant.kv_dtype.holds_scales else ("page", "slot")
    return "page", "slot", "head"


def _caches(variant: Variant, pointer: str) -> Iterator[Field]:
    for x, dim in zip(caches(variant), (variant.head_dim, variant.value_dim), strict=False):
        note = f"{variant.kv_dtype}[pages, {variant.page}, {variant.kv_heads}, {dim}]"
        if variant.kv_dtype.holds_scales:
            note = f"{variant.kv_dtype}: bytes[pages, {', '.join(map(str, variant.cache_shape))}]"
        yield from _tensor(pointer, f"{x}_cache", note, x, *cache_axes(variant))


def _scales(names: str) -> Iterator[Field]:
    for x in names:
        note = f"A real value is the stored one times {x}_scales[g * stride], or if null {x}_scale"
        yield Field("const float*", f"{x}_scales", note)
        yield Field("int", f"{x}_scale_stride")
        yield Field("float", f"{x}_scale")


def _input(input: Input) -> Iterator[Field]:
    pointer = f"const {_ELEMENTS[input.type]}*"
    if not input.dims:
        note = f"The input `{input.name}` on the device, or if null the next field"
        yield Field(pointer, input_name(input, "at"), note)
        yield Field("float" if input.type is Type.F32 else "int", input_name(input))
        return
    note = f"The input `{input.name}`, {input.type}[{', '.join(map(str, input.dims))}]"
    yield Field(pointer, input_name(input), note)
    for type, role in ("int", "len"), (_STRIDE, "stride"):
        yield from (Field(type, input_name(input, f"{role}{n}")) for n in range(len(input.dims)))


def attention(variant: Variant) -> Record:
    """What a plan reads comes first, so that a launcher can leave the tensors empty."""
    heads, dtype = variant.heads, variant.dtype
    q = f"{dtype}[tokens, {heads}, {variant.head_dim}], requests packed end to end"
    out = f"{dtype}[tokens, {heads}, {variant.value_dim}]"
    fields = (
        Field("void*", "workspace", "On 32 bytes. It need not be cleared"),
        Field("const int*", "cu_q_lens", "[requests + 1]; rows past its last entry give 0"),
        Field("const int*", "kv_lens", "[requests], counting the new tokens, which are cached"),
        Field("const int*", "key_range", "Null, or [requests, 2]: see only keys in [start, stop)"),
        Field("int", "tokens"),
        Field("int", "requests"),
        Field("int", "splits", "How many ways to split every tile's keys; 0 lets the plan choose"),
        *(field for input in variant.read_inputs for field in _input(input)),
        *_tensor("const void*", "q", q, "q", "token", "head"),
        *_tensor("void*", "out", out, "out", "token", "head"),
        Field("float*", "lse", f"Null, or [{heads}, tokens]: natural log, sink included"),
        *_caches(variant, "const void*"),
        Field("const int*", "block_table", "[requests, table_width]"),
        Field(_STRIDE, "table_stride"),
        Field("int", "table_width"),
        Field("int", "pages", "Of the cache; if it is unpaged, its rows"),
        Field(
            "const int*",
            "kv_starts",
            "In place of a table, [requests]: first rows of an unpaged cache, a slot stride apart",
        ),
        *_scales("kv"),
    )
    return Record(f"{prefix(variant)}_args", fields)


def index(variant: Variant) -> Record:
    q = f"{variant.dtype}[tokens, {variant.heads}, {variant.head_dim}], requests packed end to end"
    fields = (
        Field("void*", "workspace", "On 32 bytes. It need not be cleared"),
        Field("const int*", "cu_q_lens", "[requests + 1]; rows past its last entry give -1s"),
        Field("const int*", "kv_lens", "[requests], counting the new tokens, which are cached"),
        Field("int", "tokens"),
        Field("int", "requests"),
        *(field for input in variant.read_inputs for field in _input(input)),
        *_tensor("const void*", "q", q, "q", "token", "head"),
        *_tensor("int*", "picks", f"The result, [tokens, {variant.top}]", "picks", "token"),
        *_caches(variant, "const void*"),
        Field("const int*", "block_table", "[requests, table_width]"),
        Field(_STRIDE, "table_stride"),
        Field("int", "table_width"),
        Field("int", "pages", "Of the cache"),
        *_scales("k"),
    )
    return Record(f"{prefix(variant)}_args", fields)


def append(variant: Variant) -> Record:
    dims = dict(zip(caches(variant), (variant.head_dim, variant.value_dim), strict=False))
    new = (
        _tensor("const void*", x, note, f"new_{x}", "token", "head")
        for x, dim in dims.items()
        for note in [f"{variant.dtype}[tokens, {variant.kv_heads}, {dim}]"]
    )
    fields = (
        Field("const void*", "slots", f"[tokens], each page * {variant.page} + offset"),
        Field(_STRIDE, "slots_stride"),
        Field("int", "wide_slots", "Whether they are i64, and not i32"),
        Field("int", "tokens"),
        Field(_STRIDE, "pages"),
        *(field for tensor in new for field in tensor),
        *_caches(variant, "void*"),
        *_scales(caches(variant)),
    )
    return Record(f"{prefix(variant)}_append_args", fields)


def _state(const: str, suffix: str, lse: str) -> list[Field]:
    out, name = f"out{suffix}", f"lse{suffix}"
    return [
        *_tensor(f"{const}void*", out, "[tokens, heads, width]", out, "token", "head"),
        *_tensor(f"{const}float*", name, lse, name, "head", "token"),
    ]


MERGE = Record(
    "attnc_merge_states_args",
    (
        Field("int", "dtype", "Of the outputs: one of the enum"),
        *(Field("int", name) for name in ("tokens", "heads", "width")),
        *_state("const ", "_a", "[heads, tokens], natural log"),
        *_state("const ", "_b", "[heads, tokens]"),
        *_state("", "", "Null, or [heads, tokens]"),
    ),
)

SLOTS = Record(
    "attnc_to_slots_args",
    (
        Field("int*", "slots", "The result, [rows, width], contiguous"),
        Field("const int*", "picks", "[rows, width]"),
        *(Field(_STRIDE, name) for name in ("pick_row_stride", "pick_stride")),
        Field("const int*", "request_of_row", "[rows]"),
        Field(_STRIDE, "request_stride"),
        Field("const int*", "block_table", "[requests, table_width]"),
        *(Field(_STRIDE, name) for name in ("table_row_stride", "table_stride")),
        *(Field("int", name) for name in ("rows", "width", "requests", "table_width", "page")),
    ),
)

"""The structs that carry a call's arguments. One record gives both the C text and the packing."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from attnc.codegen import abi
from attnc.codegen.program import lower
from attnc.dsl.ir import DType, Format, Type, Variant

# In the order of the header's enum.
MERGED_TYPES = (DType.F32, DType.F16, DType.BF16)

_STRIDE = "long long"
_CODES = {"int": "i", "float": "f", _STRIDE: "q"}
_ELEMENTS: dict[Type | DType | Format, str] = {
    Type.BOOL: "unsigned char",
    Type.I32: "int",
    Type.F32: "float",
}


@dataclass(frozen=True)
class Field:
    type: str
    name: str
    note: str = ""
    default: float = 0


@dataclass(frozen=True)
class Record:
    name: str
    fields: tuple[Field, ...]

    def packer(self, derived: str = "") -> struct.Struct:
        """`derived` has the codes of the members that a derived struct adds."""
        codes = "".join("P" if "*" in each.type else _CODES[each.type] for each in self.fields)
        return struct.Struct(f"@{codes}0q{derived}")


def prefix(variant: Variant) -> str:
    return f"attnc_{variant.name}"


def caches(variant: Variant) -> str:
    return "k" if variant.latent else "kv"


def _tensor(type: str, name: str, note: str, stem: str, *axes: str) -> list[Field]:
    return [Field(type, name, note), *(Field(_STRIDE, f"{stem}_{axis}_stride") for axis in axes)]


def _fields(argument: abi.Argument) -> Iterator[Field]:
    element = "void" if argument.name == "slots" else _ELEMENTS.get(argument.type, "void")
    types = {
        abi.Role.ADDRESS: f"{'' if getattr(argument, 'written', False) else 'const '}{element}*",
        abi.Role.SIZE: "int",
        abi.Role.STRIDE: _STRIDE,
        abi.Role.VALUE: "float" if argument.type is Type.F32 else "int",
    }
    for at, field in enumerate(argument.fields):
        default = getattr(argument, "default", 0) if field.role is abi.Role.VALUE else 0
        yield Field(types[field.role], field.name, "" if at else argument.comment, default or 0)


def with_workspace(name: str, operation: abi.Operation, alignment: int) -> Record:
    workspace = Field("void*", "workspace", f"On {alignment} bytes. It need not be cleared")
    return Record(name, (workspace, *(field for each in operation for field in _fields(each))))


def of(variant: Variant, name: str) -> Record:
    operation = lower(variant).operations[name]
    if name != "append":
        return with_workspace(f"{prefix(variant)}_args", operation, 32)
    fields = (field for each in operation for field in _fields(each))
    return Record(f"{prefix(variant)}_append_args", tuple(fields))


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

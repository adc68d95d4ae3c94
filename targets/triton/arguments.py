"""The argument table in Triton: a kernel's parameters, and what the host passes for them."""

from collections.abc import Iterable

from attnc.codegen.abi import Argument, Cache, Field, Number, Role, Tensor
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.program import Program
from attnc.dsl.ir import DType, Format, Type

_POINTERS = {Type.BOOL: "BYTES", Type.I32: "INTS", Type.F32: "FLOATS"}
_TORCH = {Type.BOOL: "torch.uint8", Type.I32: "torch.int32", Type.F32: "torch.float32"}
# Within a kernel, `q` is a position.
_RENAMED = {"q": "queries"}


def _name(field: Field) -> str:
    return _RENAMED.get(field.name, field.name)


def _type(argument: Argument, field: Field) -> str:
    if field.role is not Role.ADDRESS:
        is_float = field.role is Role.VALUE and argument.type is Type.F32
        return "tl.int64" if field.role is Role.STRIDE else "tl.float32" if is_float else "tl.int32"
    if isinstance(argument.type, DType | Format):
        return "BYTES" if isinstance(argument, Cache) else "DATA"
    return _POINTERS[argument.type]


def parameters(arguments: Iterable[Argument]) -> str:
    lines = (", ".join(f"{_name(f)}: {_type(each, f)}" for f in each.fields) for each in arguments)
    return ",\n    ".join(lines)


def summaries(program: Program) -> str:
    """Parameters for their words, each with its comma."""
    words = (each.words for each in program.summaries)
    return " ".join(f"{input_name(each)}: {_POINTERS[each.type]}," for each in words)


def names(program: Program, arguments: Iterable[Argument]) -> str:
    """Of `summaries` and `parameters`, for a kernel to hand on."""
    words = (input_name(each.words) for each in program.summaries)
    return ", ".join((*words, *(_name(field) for each in arguments for field in each.fields)))


def load_numbers(arguments: Iterable[Argument]) -> str:
    """Statements that give each number its value, for the KV head `g`."""
    lines = []
    for number in (each for each in arguments if isinstance(each, Number)):
        index = f"g * {number.fields[1].name}" if number.by_head else "0"
        loaded = f"_scalar({number.address}, {index}, {number.value})"
        lines.append(f"{number.value} = {loaded}{' != 0' if number.type is Type.BOOL else ''}")
    return "\n    ".join(lines)


def multiples(arguments: Iterable[Argument]) -> dict[str, int]:
    """What the host's `_is_aligned` proves of addresses and strides."""
    return {
        _name(field): whole // (1 if field.role is Role.ADDRESS else size)
        for each in arguments
        if isinstance(each.type, DType | Format)
        for whole in [each.type.full_alignment if isinstance(each.type, Format) else 16]
        for size in [1 if isinstance(each, Cache) else each.type.bytes]
        for field in each.fields
        if field.role is not Role.SIZE
    }


def _packed(argument: Argument) -> str:
    name = argument.name
    if not isinstance(argument, Number | Tensor):
        return name
    dtype = _TORCH[argument.type] if isinstance(argument.type, Type) else None
    given = f'inputs["{name}"]' if argument.input else name
    if isinstance(argument, Number):
        if argument.default is not None:
            given = f"{argument.default} if {name} is None else {name}"
        return f"*_number({given}, {dtype}{', by_head=True' if argument.by_head else ''})"
    if argument.input:
        return f"*_table({given}, {dtype})"
    address = name if argument.strides or argument.written else f"{name}.contiguous()"
    strides = f"{name}.stride()"
    if isinstance(argument, Cache):
        address, strides = f"_as_bytes({name})", f"_in_bytes({strides}, {name}.itemsize)"
    words = [address, *(f"min({name}.shape[{axis}], 2**31 - 1)" for axis, _ in argument.sizes)]
    words += [f"*{strides}[:{len(argument.strides)}]"] if argument.strides else []
    if not argument.optional:
        return ", ".join(words)
    if not argument.strides:
        return f"_NULL[{dtype}] if {name} is None else {address}"
    rest = ", 0" * (len(argument.fields) - 1)
    return f"*((_NULL[{dtype}]{rest}) if {name} is None else ({', '.join(words)}))"


def packed(arguments: Iterable[Argument]) -> str:
    """The host's expressions for `parameters`, from variables of the arguments' names."""
    return ",\n".join(map(_packed, arguments))

"""How the statement IR is written in CUDA C++, and how its functions are defined and called."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from attnc.codegen import abi
from attnc.codegen.cache.accesses import Access
from attnc.codegen.ir import cpp_forms, statements
from attnc.codegen.ir.cpp_forms import CppDialect
from attnc.codegen.ir.printer import UNARY, Dialect, Form, address, by_name, print_value
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import SMOOTH, Prim
from attnc.dsl.ir import DType, Input, Type, Variant

# A warp's lanes each hold one row.
_FORMS = {
    **cpp_forms.OPERATORS,
    Prim.ABS: Form("abs({0})"),
    Prim.AS_FLOAT: Form("__uint_as_float({0})"),
    Prim.AS_BITS: Form("int(__float_as_uint({0}))"),
    Prim.ROW_MIN: Form("__reduce_min_sync(WARP, {0})"),
    Prim.ROW_MAX: Form("__reduce_max_sync(WARP, {0})"),
    Prim.ROW_ANY: Form("bool(__any_sync(WARP, {0}))"),
    Prim.ROW_ALL: Form("bool(__all_sync(WARP, {0}))"),
}

_FLOAT_FORMS = {
    **by_name("fNAMEf({0}, {1})", Prim.MIN, Prim.MAX),
    **by_name("NAMEf({0})", Prim.SQRT, Prim.FLOOR, *SMOOTH),
    Prim.SIGMOID: Form("(1.0f / (1.0f + expf(-({0}))))"),
    Prim.ABS: Form("fabsf({0})"),
    Prim.POW: Form("powf({0}, {1})"),
    Prim.ROW_MIN: Form("-greatest(-({0}))", UNARY),
    Prim.ROW_MAX: Form("greatest({0})"),
}

# Good to 11 bits or more: enough beside 16-bit probabilities, but not for f32.
_FAST_FORMS = {
    Prim.TANH: Form("fast_tanh({0})"),
    Prim.SIGMOID: Form("__fdividef(1.0f, 1.0f + __expf(-({0})))"),
    **by_name("__NAMEf(fast_turn({0}))", Prim.SIN, Prim.COS),
    **by_name("__NAMEf({0})", Prim.EXP, Prim.LOG, Prim.LOG2),
}

_EXACT_FORMS = {
    Prim.DIV: Form("__fdiv_rn({0}, {1})"),
    Prim.SQRT: Form("__fsqrt_rn({0})"),
    Prim.POW: Form("float(pow(double({0}), double({1})))"),
    **by_name("float(NAME(double({0})))", *SMOOTH),
    Prim.SIGMOID: Form("float(1.0 / (1.0 + exp(-double({0}))))"),
    Prim.SIN: Form("exact_wave({0}, 0.0)"),
    Prim.COS: Form("exact_wave({0}, 0.5)"),
}

# The compiler never fuses this product with a sum.
_UNFUSED = {Prim.MUL: Form("__fmul_rn({0}, {1})")}

# Where the templates keep what a function asks for by name.
_OWNERS = {
    "row": "q|h|t",
    "item": "r|g|q_len|kv_len|k_start|k_stop|split|splits|piece",
    "call": "tokens|requests|pages|table_width",
    "bounds": r"(may|must)_(lo|hi)\d+",
    "extremes": r"row_(lo|hi)\d+",
    "steps": r"(skipped|from_step)\d+",
}
# How the templates say what the work rules ask of the machine.
_MACHINE = {
    "forced": "call.splits",
    "short_tokens": "SHORT_ROWS / GROUP",
    "tall_workers": "call.blocks",
    "short_workers": "call.blocks * TEAMS",
    "TALL_ROWS": "TILE_ROWS",
    "SHORT_ROWS": "TILE_ROWS",
    "TALL_KEYS": "TILE_KEYS",
}
# A parameter's value, or what a variable of this name holds: a function's results, or some fields.
Given = str | Function | Sequence[str]


@dataclass(frozen=True)
class Functions:
    """Definitions of the statement IR's functions, and calls that match them.

    A function reads tensors and numbers from the kernel's `call`.
    """

    variant: Variant
    operation: abi.Operation

    def define(self, functions: Iterable[Function], on_host: Sequence[Function]) -> Iterator[str]:
        structs: cpp_forms.Structs = {}
        for function in {each.name: each for each in functions}.values():
            parameters = ", ".join(f"{t} {name}" for name, t in self._parameters(function).items())
            qualifier = "__host__ DEVICE" if any(function is x for x in on_host) else "DEVICE"
            head = f"{qualifier} {{returns}} {function.name}({parameters})"
            numbers = (
                f"const {_type_of(each)} {each.value} = {_number(each, 'g')};"
                for each in self._numbers(function)
            )
            text = cpp_forms.define(function, self._dialect(function), head, numbers, structs)
            tables = "|".join(
                input.name for input in (*self.variant.inputs, *function.tables) if input.dims
            )
            text = re.sub(rf"\b(in|len\d+|stride\d+)_({tables})\b", r"call.\g<0>", text)
            # One kernel may walk tiles of two sizes, so the constant's name is left to the caller.
            yield re.sub(r"\bTILE_KEYS\b", "tile_keys", text)

    def index_of(self, access: Access) -> str:
        """As an expression outside the namespace `spec`."""
        made = statements.function("index", "", at=access.index)
        helper = r"\b(quotient|modulo|wrap_\w+|floor_div|floor_mod|exact_wave)\("
        return re.sub(helper, r"spec::\g<0>", print_value(access.index, self._dialect(made)))

    def invoke(self, function: Function, /, **given: Given) -> str:
        parameters = self._parameters(function)
        if self.variant.batch_invariant and "short_tokens" in parameters:
            # With one split, all requests take the same tiles, so chunking changes no bit.
            given.setdefault("short_tokens", f"call.splits == 1 ? 0 : {_MACHINE['short_tokens']}")
        return f"spec::{function.name}({gather(parameters, **given)})"

    def number(self, name: str, g: str) -> str:
        (argument,) = (each for each in abi.NUMBERS if each.name == name)
        return _number(argument, g)

    def _dialect(self, function: Function) -> Dialect:
        # An indexer rounds no probability, so nothing would hide the error of a fast form.
        accurate = self.variant.dtype is DType.F32 or self.variant.is_indexer
        fast = {} if accurate else _FAST_FORMS
        unfused = _UNFUSED if function.exact else {}
        floats = _FLOAT_FORMS | fast | unfused
        return CppDialect(_FORMS, load=_load, exact_forms=_EXACT_FORMS, float_forms=floats)

    def _numbers(self, function: Function) -> list[abi.Number]:
        return [each for each in self.operation.numbers if each.value in function.names]

    def _parameters(self, function: Function) -> dict[str, str]:
        numbers = self._numbers(function)
        tensors = (each for each in self.operation if each.input)
        held = {field.name for each in (*numbers, *tensors) for field in each.fields}
        own = {name: t for name, t in cpp_forms.parameters(function).items() if name not in held}
        if any(each.by_head for each in numbers):
            own["g"] = "int"
        reads_call = function.tables or not held.isdisjoint(function.names)
        return {"call": "const Call&", **own} if reads_call else own


def _type_of(number: abi.Number) -> str:
    assert isinstance(number.type, Type)
    return cpp_forms.TYPES[number.type]


def _load(input: Input, indices: Sequence[str], in_bounds: str | None) -> str:
    element = f"read({' + '.join(address(input, indices))}, {in_bounds or 'true'})"
    return f"({element} != 0)" if input.type is Type.BOOL else element


def _number(argument: abi.Number, g: str) -> str:
    at = f"call.{argument.address}"
    index = f"{g} * call.{argument.name}_stride" if argument.by_head else "0"
    value = f"{at} ? {at}[{index}] : call.{argument.value}"
    return f"({value}) != 0" if argument.type is Type.BOOL else value


def gather(names: Iterable[str], /, **given: Given) -> str:
    """A value for each name. By default it is what the templates keep under that name."""

    def find(name: str) -> str:
        if isinstance(value := given.get(name), str):
            return value
        for holder, held in given.items():
            fields = held.results if isinstance(held, Function) else held
            if not isinstance(held, str) and name in fields:
                return f"{holder}.{name}"
        owners = (owner for owner, names in _OWNERS.items() if re.fullmatch(names, name))
        return _MACHINE.get(name) or ".".join([*owners, name])

    return ", ".join(map(find, names))

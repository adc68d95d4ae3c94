"""What the dialects that print C++ have in common.

A dialect adds its math functions, the conversions' rounding and the operations across rows. Its
source must define `INFINITY`, `NAN` and whatever `helpers` gives for the printed text.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from attnc.codegen.ir import build as b
from attnc.codegen.ir import printer
from attnc.codegen.ir.printer import PRODUCT, UNARY, Dialect, Form, address, bits, infix
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import ANY_INT, Prim, Value
from attnc.dsl.ir import INT_MIN, Input, Type

# C++'s order of binding.
CHOICE, _OR, _AND, _BITS, COMPARE = range(1, 6)

TYPES = {Type.BOOL: "bool", Type.I32: "int", Type.F32: "float"}
# Those defined so far, by their members: rules that can stand in for each other share one.
Structs = dict[tuple[tuple[str, str], ...], str]

OPERATORS = {
    **printer.arithmetic(COMPARE),
    Prim.QUOT: infix("/", PRODUCT),
    Prim.NOT: Form("!{0}", UNARY, (UNARY + 1,)),
    Prim.BITAND: bits("&", _BITS),
    Prim.BITOR: bits("|", _BITS),
    Prim.BITXOR: bits("^", _BITS),
    Prim.AND: infix("&&", _AND, (_AND, _BITS + 1)),
    # Compilers warn of a bare `&&` beneath `||`.
    Prim.OR: infix("||", _OR, (_BITS + 1, _BITS + 1)),
    Prim.SELECT: Form("{0} ? {1} : {2}", CHOICE, (_OR, _OR, _OR)),
    Prim.FLOORDIV: Form("floor_div({0}, {1})"),
    Prim.MOD: Form("floor_mod({0}, {1})"),
}

# Signed overflow is undefined in C++, and the language's ints wrap.
_WRAPPING = {
    **printer.by_name("wrap_NAME({0}, {1})", Prim.ADD, Prim.SUB, Prim.MUL, Prim.SHL),
    Prim.NEG: Form("wrap_sub(0, {0})"),
    Prim.ABS: Form("wrap_abs({0})"),
}

# A signed division by a variable takes more instructions, and more registers.
_UNSIGNED = {Prim.QUOT: Form("quotient({0}, {1})"), Prim.REM: Form("modulo({0}, {1})")}

_HELPERS = {
    "quotient": "int quotient(unsigned a, unsigned b) {{ return int(a / b); }}",
    "modulo": "int modulo(unsigned a, unsigned b) {{ return int(a % b); }}",
    "wrap_add": "int wrap_add(int a, int b) {{ return int(unsigned(a) + unsigned(b)); }}",
    "wrap_sub": "int wrap_sub(int a, int b) {{ return int(unsigned(a) - unsigned(b)); }}",
    "wrap_mul": "int wrap_mul(int a, int b) {{ return int(unsigned(a) * unsigned(b)); }}",
    "wrap_shl": "int wrap_shl(int a, int n) {{ return int(unsigned(a) << n); }}",
    "wrap_abs": "int wrap_abs(int a) {{ return a < 0 ? int(0u - unsigned(a)) : a; }}",
    "floor_div": "float floor_div(double x, double y) {{ return float({floor}(x / y)); }}",
    "floor_mod": "float floor_mod(double x, double y) {{ return float(x - {floor}(x / y) * y); }}",
}


def helpers(printed: str, qualifier: str, floor: str) -> list[str]:
    """One-line definitions of the helpers that `printed` calls. `floor` must take a double."""
    return [
        f"{qualifier} {text.format(floor=floor)}"
        for name, text in _HELPERS.items()
        if f"{name}(" in printed
    ]


def may_overflow(value: Value) -> bool:
    """Whether an int operation could leave what C++ defines."""
    if value.type is not Type.I32 or value.prim not in _WRAPPING:
        return False
    x, y = value.args[0], value.args[-1]
    if value.prim is Prim.SHL:
        return x.lo < 0 or value.range == ANY_INT
    if value.prim in (Prim.ADD, Prim.SUB) and y.is_const:
        # Constants are gathered, so a range proved for the sum may not hold for these operands.
        offset = y.lo if value.prim is Prim.ADD else -y.lo
        return not b.fits((x.lo + offset, x.hi + offset))
    return value.range == ANY_INT


def literal(value: Value) -> str:
    """A float gets the fewest digits that name its f32."""
    number = value.data
    if isinstance(number, bool):
        return str(number).lower()
    if not isinstance(number, float):
        # 2147483648 is no int, so its negation would be a long.
        return f"({INT_MIN + 1} - 1)" if number == INT_MIN else str(number)
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return f"{np.float32(number)!s}f"


def load(input: Input, indices: Sequence[str], in_bounds: str | None) -> str:
    """A bool is held as a byte."""
    pointer, *offsets = address(input, indices)
    element = f"{pointer}[{' + '.join(offsets)}]"
    if input.type is Type.BOOL:
        return f"(({in_bounds}) && {element} != 0)" if in_bounds else f"({element} != 0)"
    return f"(({in_bounds}) ? {element} : 0)" if in_bounds else element


@dataclass(frozen=True)
class CppDialect(Dialect):
    """Chooses a form by its operands' ranges too.

    `forms` adds to `OPERATORS` an int's ABS, and whichever ROW_ primitives are printed.
    """

    literal: Callable[[Value], str] = literal
    load: Callable[[Input, Sequence[str], str | None], str] = load
    types: Mapping[Type, str] = field(default_factory=TYPES.copy)
    constant: str = "const {type} {name} = {value};"
    variable: str = "{type} {name} = {value};"
    assign: str = "{name} = {value};"
    loop: str = "for (int {name} = 1; {name} <= {value}; ++{name}) {{"
    end_loop: str | None = "}"

    def form(self, value: Value) -> Form:
        if may_overflow(value):
            return _WRAPPING[value.prim]
        if value.prim in _UNSIGNED and min(arg.lo for arg in value.args) >= 0:
            return _UNSIGNED[value.prim]
        return super().form(value)


def parameters(function: Function) -> dict[str, str]:
    """Names, with their types."""
    return {str(param.data): TYPES[param.type] for param in function.params}


def define(
    function: Function, dialect: Dialect, head: str, first: Iterable[str], structs: Structs
) -> str:
    """`head` has `{returns}` for the result's type, and the body opens with the lines `first`."""
    printed = printer.print_function(function, dialect)
    types = {name: TYPES[value.type] for name, value in function.results.items()}
    lines, returns, result = [], next(iter(types.values())), ", ".join(printed.results)
    if len(types) > 1:
        own = function.name.title().replace("_", "")
        returns, result = structs.setdefault(tuple(types.items()), own), f"{{{result}}}"
        members = (f"    {type} {name};" for name, type in types.items())
        lines = [f"struct {own} {{", *members, "};", ""] if returns == own else []
    body = (f"    {line}" for line in (*first, *printed.lines, f"return {result};"))
    lines += [f"// {function.summary}", f"{head.format(returns=returns)} {{", *body, "}"]
    return "\n".join(lines)

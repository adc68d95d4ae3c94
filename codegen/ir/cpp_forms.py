"""What the dialects that print C++ have in common.

A dialect adds its math functions, the conversions' rounding and the operations across rows. Its
source must define `INFINITY`, `NAN` and whatever `helpers` gives for the printed text.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.printer import Dialect, Form, infix
from attnc.codegen.ir.values import ANY_INT, Prim, Value
from attnc.dsl.ir import INT_MIN, Input, Type

# C++'s order of binding.
CHOICE, _OR, _AND, _BITS, COMPARE, _SHIFT, _SUM, PRODUCT, UNARY = range(1, 10)

TYPES = {Type.BOOL: "bool", Type.I32: "int", Type.F32: "float"}

_COMPARISONS = {Prim.LT: "<", Prim.LE: "<=", Prim.EQ: "==", Prim.NE: "!="}


def _bits(symbol: str, binds: int) -> Form:
    """Few readers know how these bind, so sums and other bit operators get brackets."""
    return infix(symbol, binds, (UNARY, UNARY))


OPERATORS = {
    Prim.ADD: infix("+", _SUM),
    Prim.SUB: infix("-", _SUM),
    Prim.MUL: infix("*", PRODUCT),
    Prim.DIV: infix("/", PRODUCT),
    Prim.QUOT: infix("/", PRODUCT),
    Prim.REM: infix("%", PRODUCT),
    Prim.NEG: Form("-{0}", UNARY, (UNARY + 1,)),
    Prim.NOT: Form("!{0}", UNARY, (UNARY + 1,)),
    Prim.BITAND: _bits("&", _BITS),
    Prim.BITOR: _bits("|", _BITS),
    Prim.BITXOR: _bits("^", _BITS),
    Prim.SHL: _bits("<<", _SHIFT),
    Prim.SHR: _bits(">>", _SHIFT),
    Prim.AND: infix("&&", _AND, (_AND, _BITS + 1)),
    # Compilers warn of a bare `&&` beneath `||`.
    Prim.OR: infix("||", _OR, (_BITS + 1, _BITS + 1)),
    Prim.SELECT: Form("{0} ? {1} : {2}", CHOICE, (_OR, _OR, _OR)),
    Prim.TO_INT: Form("int({0})"),
    Prim.TO_FLOAT: Form("float({0})"),
    Prim.FLOORDIV: Form("floor_div({0}, {1})"),
    Prim.MOD: Form("floor_mod({0}, {1})"),
    **{prim: infix(symbol, COMPARE, (_SHIFT, _SHIFT)) for prim, symbol in _COMPARISONS.items()},
}

# Signed overflow is undefined in C++, and the language's ints wrap.
_WRAPPING = {
    Prim.ADD: Form("wrap_add({0}, {1})"),
    Prim.SUB: Form("wrap_sub({0}, {1})"),
    Prim.MUL: Form("wrap_mul({0}, {1})"),
    Prim.SHL: Form("wrap_shl({0}, {1})"),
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
    """Of `in_NAME`, a pointer, with 64-bit strides `stride0_NAME`... A bool is held as a byte."""
    offsets = (f"{index} * {input_name(input, f'stride{n}')}" for n, index in enumerate(indices))
    element = f"{input_name(input)}[{' + '.join(offsets)}]"
    if input.type is Type.BOOL:
        return f"(({in_bounds}) && {element} != 0)" if in_bounds else f"({element} != 0)"
    return f"(({in_bounds}) ? {element} : 0)" if in_bounds else element


@dataclass(frozen=True)
class CppDialect(Dialect):
    """Chooses a form by type and range too: `forms` is for ints where `float_forms` has one."""

    float_forms: Mapping[Prim, Form] = field(default_factory=dict)

    def form(self, value: Value) -> Form:
        if may_overflow(value):
            return _WRAPPING[value.prim]
        if value.prim in _UNSIGNED and min(arg.lo for arg in value.args) >= 0:
            return _UNSIGNED[value.prim]
        exact = value.data is True and value.prim in self.exact_forms
        if value.type is Type.F32 and value.prim in self.float_forms and not exact:
            return self.float_forms[value.prim]
        return super().form(value)


def dialect(
    forms: Mapping[Prim, Form], float_forms: Mapping[Prim, Form], exact_forms: Mapping[Prim, Form]
) -> CppDialect:
    """`forms` adds to `OPERATORS`: at least an int's MIN, MAX and ABS, and the ROW_ primitives."""
    return CppDialect(
        forms={**OPERATORS, **forms},
        float_forms=float_forms,
        exact_forms=exact_forms,
        literal=literal,
        load=load,
        types=TYPES,
        constant="const {type} {name} = {value};",
        variable="{type} {name} = {value};",
        assign="{name} = {value};",
        loop="for (int {name} = 1; {name} <= {value}; ++{name}) {{",
        end_loop="}",
    )

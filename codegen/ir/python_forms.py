"""What the dialects that print Python have in common."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnc.codegen.ir.printer import Dialect, Form, infix, print_function
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Prim
from attnc.dsl.ir import Type

# Python's order of binding. Bools are joined by `&` and `|`, which bind tighter than comparisons.
COMPARE, _OR, _XOR, _AND, _SHIFT, _SUM, PRODUCT, UNARY = range(1, 9)

_COMPARISONS = {Prim.LT: "<", Prim.LE: "<=", Prim.EQ: "==", Prim.NE: "!="}


def _bits(symbol: str, binds: int) -> Form:
    """Few readers know how these bind, so sums and other bit operators get brackets."""
    return infix(symbol, binds, (UNARY, UNARY))


OPERATORS = {
    Prim.ADD: infix("+", _SUM),
    Prim.SUB: infix("-", _SUM),
    Prim.MUL: infix("*", PRODUCT),
    Prim.NEG: Form("-{0}", UNARY, (UNARY + 1,)),
    Prim.BITAND: _bits("&", _AND),
    Prim.BITOR: _bits("|", _OR),
    Prim.BITXOR: _bits("^", _XOR),
    Prim.SHL: _bits("<<", _SHIFT),
    Prim.SHR: _bits(">>", _SHIFT),
    Prim.AND: infix("&", _AND),
    Prim.OR: _bits("|", _OR),
    **{prim: infix(symbol, COMPARE, (_SHIFT, _SHIFT)) for prim, symbol in _COMPARISONS.items()},
}


def literal(number: object) -> str:
    """A float gets the fewest digits that name its f32, unless they could pass for an f64."""
    if not isinstance(number, float):
        return str(number)
    if not math.isfinite(number):
        return f'float("{number}")'
    short = float(str(np.float32(number)))
    return repr(short if 2.0**-126 <= abs(short) < 3e38 else number)


# For rules whose ints never wrap, which a host evaluates in a microsecond or two.
_HOST = Dialect(
    forms={
        **OPERATORS,
        Prim.QUOT: infix("//", PRODUCT),
        Prim.REM: infix("%", PRODUCT),
        Prim.DIV: infix("/", PRODUCT),
        Prim.FLOOR: Form("{0} // 1", PRODUCT, (PRODUCT,)),
        Prim.TO_INT: Form("int({0})"),
        Prim.TO_FLOAT: Form("float({0})"),
        Prim.MIN: Form("min({0}, {1})"),
        Prim.MAX: Form("max({0}, {1})"),
        Prim.SELECT: Form("{1} if {0} else {2}", 0, (COMPARE,) * 3),
    },
    exact_forms={},
    literal=lambda value: literal(value.data),
    load=NotImplemented,
    types=dict.fromkeys(Type, ""),
    constant="{name} = {value}",
    variable="",
    assign="",
    loop="",
)


def host_definition(function: Function, name: str) -> str:
    """Plain Python. It takes keywords, and ignores those that it has no use for."""
    printed = print_function(function, _HOST)
    body = f'"""{function.summary}"""', *printed.lines, f"return {', '.join(printed.results)}"
    return "\n    ".join([f"def {name}(*, {', '.join(function.names)}, **_):", *body])


def on_host(function: Function) -> Callable[..., Any]:
    scope: dict[str, Any] = {}
    exec(host_definition(function, function.name), scope)
    made: Callable[..., Any] = scope[function.name]
    return made

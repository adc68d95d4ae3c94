"""What the dialects that print Python have in common."""

import math

import numpy as np

from attnc.codegen.printer import Form, infix
from attnc.codegen.values import Prim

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

"""Constructors of values. Each folds constants and drops what the known ranges make needless."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from attnc.codegen.ir.values import ANY_INT, SMOOTH, Axis, Prim, Range, Value, make
from attnc.dsl.ir import INT_MAX, INT_MIN, Type

Operand = Value | bool | int | float

_FOLDS: dict[Prim, Callable[..., float]] = {
    Prim.ADD: np.add,
    Prim.SUB: np.subtract,
    Prim.MUL: np.multiply,
    Prim.NEG: np.negative,
    Prim.ABS: np.abs,
    Prim.MIN: np.fmin,
    Prim.MAX: np.fmax,
    Prim.DIV: np.divide,
    Prim.POW: np.power,
    Prim.SQRT: np.sqrt,
    **SMOOTH,
    Prim.FLOORDIV: lambda x, y: np.floor(x / y),
    Prim.MOD: lambda x, y: x - np.floor(x / y) * y,
    Prim.FLOOR: np.floor,
    Prim.TO_FLOAT: float,
}


def const(number: Operand) -> Value:
    if isinstance(number, Value):
        return number
    if isinstance(number, bool):
        return make(Prim.CONST, Type.BOOL, data=number)
    if isinstance(number, int):
        number = (number - INT_MIN) % 2**32 + INT_MIN
        return make(Prim.CONST, Type.I32, data=number, within=(number, number))
    with np.errstate(over="ignore"):
        return make(Prim.CONST, Type.F32, data=float(np.float32(number)))


TRUE, FALSE = const(True), const(False)
ZERO, ONE = const(0), const(1)


def param(
    name: str, within: Range = ANY_INT, axes: Axis = Axis.NONE, type: Type = Type.I32
) -> Value:
    return make(Prim.PARAM, type, data=name, within=within, axes=axes)


def fits(span: Range) -> bool:
    return span[0] >= INT_MIN and span[1] <= INT_MAX


def integer(prim: Prim, args: tuple[Value, ...], span: Range) -> Value:
    """An int operation whose result, before it wraps, lies in `span`."""
    if span[0] == span[1]:
        return const(span[0])
    return make(prim, Type.I32, args, within=span if fits(span) else ANY_INT)


def real(prim: Prim, *args: Value, exact: bool | None = None) -> Value:
    """A float operation. A range can make its operands constant, and no dialect expects that."""
    if not all(arg.is_const for arg in args):
        return make(prim, Type.F32, args, data=exact)
    with np.errstate(all="ignore"):
        return const(float(_FOLDS[prim](*np.array([arg.data for arg in args], np.float64))))


def add(left: Operand, right: Operand, within: Range | None = None) -> Value:
    """`within` is a range that the caller has proved for the sum."""
    a, b = const(left), const(right)
    if a.type is Type.F32:
        return real(Prim.ADD, a, b)
    if a.is_const:
        a, b = b, a
    span = within or (a.lo + b.lo, a.hi + b.hi)
    if b.is_const and a.prim is Prim.ADD and a.args[1].is_const:
        a, b = a.args[0], const(a.args[1].lo + b.lo)
    return a if b is ZERO else integer(Prim.ADD, (a, b), span)


def sub(left: Operand, right: Operand, within: Range | None = None) -> Value:
    a, b = const(left), const(right)
    if a.type is Type.F32:
        return real(Prim.SUB, a, b)
    if a is b:
        return ZERO
    if b.is_const and b.lo != INT_MIN:
        return add(a, -b.lo, within)
    return integer(Prim.SUB, (a, b), within or (a.lo - b.hi, a.hi - b.lo))


def product_range(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def mul(left: Operand, right: Operand, within: Range | None = None) -> Value:
    a, b = const(left), const(right)
    if a.is_const:
        a, b = b, a
    if b.is_const and b.data == 1:
        return a
    if a.type is Type.F32:
        return real(Prim.MUL, a, b)
    return integer(Prim.MUL, (a, b), within or product_range(a.range, b.range))


def neg(a: Value) -> Value:
    if a.type is Type.F32:
        return real(Prim.NEG, a)
    return integer(Prim.NEG, (a,), (-a.hi, -a.lo))


def absolute(a: Value) -> Value:
    if a.type is Type.F32:
        return real(Prim.ABS, a)
    if a.lo >= 0:
        return a
    return integer(Prim.ABS, (a,), (max(-a.hi, 0), max(-a.lo, a.hi)))


def _extreme(prim: Prim, a: Value, b: Value) -> Value:
    if a.is_const:
        a, b = b, a
    if a is b or (a.prim is prim and b in a.args):
        return a
    if a.type is Type.F32:
        return real(prim, a, b)
    pick = min if prim is Prim.MIN else max
    for low, high in ((a, b), (b, a)):
        if low.hi <= high.lo:
            return low if prim is Prim.MIN else high
    return integer(prim, (a, b), (pick(a.lo, b.lo), pick(a.hi, b.hi)))


def minimum(*operands: Operand) -> Value:
    return reduce(lambda a, b: _extreme(Prim.MIN, a, b), map(const, operands))


def maximum(*operands: Operand) -> Value:
    return reduce(lambda a, b: _extreme(Prim.MAX, a, b), map(const, operands))


def _ordered(prim: Prim, holds: np.ufunc, a: Value, b: Value) -> Value:
    if a.is_const and b.is_const:
        return const(bool(holds(*np.array([a.data, b.data]))))
    return make(prim, Type.BOOL, (a, b))


def lt(left: Operand, right: Operand) -> Value:
    a, b = const(left), const(right)
    if a.type is Type.I32 and (a is b or a.lo >= b.hi or a.hi < b.lo):
        return const(a.hi < b.lo)
    return _ordered(Prim.LT, np.less, a, b)


def le(left: Operand, right: Operand) -> Value:
    a, b = const(left), const(right)
    if a.type is Type.I32 and (a is b or a.hi <= b.lo or a.lo > b.hi):
        return const(a.lo <= b.hi)
    return _ordered(Prim.LE, np.less_equal, a, b)


def eq(left: Operand, right: Operand) -> Value:
    a, b = const(left), const(right)
    if a.is_const:
        a, b = b, a
    if a.type is Type.BOOL and b.is_const:
        return a if b is TRUE else negate(a)
    if a.type is not Type.F32 and (a is b or a.hi < b.lo or b.hi < a.lo):
        return const(a is b)
    if a.is_const:
        return const(a.data == b.data)
    return make(Prim.EQ, Type.BOOL, (a, b))


def ne(left: Operand, right: Operand) -> Value:
    return negate(eq(left, right))


def negate(a: Value) -> Value:
    if a.is_const:
        return const(a is FALSE)
    if a.prim is Prim.NOT:
        return a.args[0]
    if a.prim in (Prim.EQ, Prim.NE):
        return make(Prim.NE if a.prim is Prim.EQ else Prim.EQ, Type.BOOL, a.args)
    # With a NaN, neither order holds, so only ints swap.
    if a.prim in (Prim.LT, Prim.LE) and a.args[0].type is Type.I32:
        return make(Prim.LE if a.prim is Prim.LT else Prim.LT, Type.BOOL, a.args[::-1])
    return make(Prim.NOT, Type.BOOL, (a,))


def _connect(prim: Prim, unit: Value, terms: tuple[Value, ...]) -> Value:
    kept = [term for term in dict.fromkeys(terms) if term is not unit]
    if any(term.is_const for term in kept):
        return negate(unit)
    return reduce(lambda a, b: make(prim, Type.BOOL, (a, b)), kept) if kept else unit


def both(*terms: Value) -> Value:
    return _connect(Prim.AND, TRUE, terms)


def either(*terms: Value) -> Value:
    return _connect(Prim.OR, FALSE, terms)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = const(if_true), const(if_false)
    if condition.is_const or a is b:
        return a if condition is TRUE else b
    if a.type is Type.BOOL:
        return either(both(condition, a), both(negate(condition), b))
    span = min(a.lo, b.lo), max(a.hi, b.hi)
    return make(Prim.SELECT, a.type, (condition, a, b), within=span)


def over_rows(prim: Prim, a: Value) -> Value:
    if Axis.ROW not in a.axes:
        return a
    return make(prim, a.type, (a,), within=a.range, axes=a.axes & ~Axis.ROW)


def to_float(a: Value) -> Value:
    return real(Prim.TO_FLOAT, a)


def as_float(a: Value) -> Value:
    if a.is_const:
        return const(float(np.int32(a.lo).view(np.float32)))
    return make(Prim.AS_FLOAT, Type.F32, (a,))


def as_bits(a: Value) -> Value:
    if isinstance(a.data, float):
        return const(int(np.float32(a.data).view(np.int32)))
    return make(Prim.AS_BITS, Type.I32, (a,))


_LOGIC: dict[Prim, Callable[..., Value]] = {Prim.LT: lt, Prim.LE: le, Prim.EQ: eq, Prim.NE: ne}
_LOGIC |= {Prim.AND: both, Prim.OR: either, Prim.NOT: negate, Prim.SELECT: select}


def rebuild(old: Value, args: tuple[Value, ...]) -> Value:
    """`old`'s operation on other arguments. No dialect expects a constant condition or float."""
    if old.prim in _LOGIC:
        return _LOGIC[old.prim](*args)
    if old.type is Type.F32 and old.prim in _FOLDS:
        return real(old.prim, *args, exact=old.data if isinstance(old.data, bool) else None)
    return make(old.prim, old.type, args, data=old.data, within=old.range)

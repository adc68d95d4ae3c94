"""Values with Python's operators, so that a rule reads as the arithmetic that it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import ANY_INT, Prim, Range, Value, make
from attnc.dsl.ir import Type


def _binary(build: Callable[..., Value], swapped: bool = False) -> Callable[[Term, Like], Term]:
    return lambda x, y: Term(build(*_alike(y, x) if swapped else _alike(x, y)))


def _divide(x: Value, y: Value) -> Value:
    return b.real(Prim.DIV, _widened(x), _widened(y))


@dataclass(frozen=True, eq=False)
class Term:
    """An int beside a float widens, and `/` gives a float."""

    value: Value

    __add__ = __radd__ = _binary(b.add)
    __mul__ = __rmul__ = _binary(b.mul)
    __sub__, __rsub__ = _binary(b.sub), _binary(b.sub, True)
    __truediv__, __rtruediv__ = _binary(_divide), _binary(_divide, True)
    __floordiv__, __mod__ = _binary(integers.floor_div), _binary(integers.floor_mod)
    __lt__, __gt__ = _binary(b.lt), _binary(b.lt, True)
    __le__, __ge__ = _binary(b.le), _binary(b.le, True)
    __and__, __or__ = _binary(b.both), _binary(b.either)
    equals, differs = _binary(b.eq), _binary(b.ne)
    plus = _binary(integers.saturating_add)

    def times(self, factor: Like) -> Term:
        """Of a count and a positive factor. Like `plus`, it stops at the end of i32."""
        return Term(integers.saturating_mul(self.value, value_of(factor))).within(0, ANY_INT[1])

    def __invert__(self) -> Term:
        return Term(b.negate(self.value))

    def __abs__(self) -> Term:
        return Term(b.absolute(self.value))

    def __bool__(self) -> bool:
        return bool(self.value)

    def within(self, lo: int, hi: int) -> Term:
        """An int that is known to lie there, which spares it the guards against wrapping."""
        x = self.value
        if x.prim in (Prim.CONST, Prim.PARAM):
            return self
        span = max(lo, x.lo), min(hi, x.hi)
        return Term(make(x.prim, x.type, x.args, data=x.data, within=span, axes=x.axes))


Like = Term | Value | bool | int | float


def value_of(x: Like) -> Value:
    return x.value if isinstance(x, Term) else b.const(x)


def term(x: Like) -> Term:
    return Term(value_of(x))


def _widened(x: Value) -> Value:
    return b.to_float(x) if x.type is Type.I32 else x


def _alike(*terms: Like) -> list[Value]:
    values = list(map(value_of, terms))
    return list(map(_widened, values)) if any(x.type is Type.F32 for x in values) else values


def integer(name: str, within: Range = ANY_INT) -> Term:
    return Term(b.param(name, within))


def real(name: str) -> Term:
    return Term(b.param(name, type=Type.F32))


def flag(name: str) -> Term:
    return Term(b.param(name, type=Type.BOOL))


def where(condition: Like, if_true: Like, if_false: Like) -> Term:
    return Term(b.select(value_of(condition), *_alike(if_true, if_false)))


def least(*terms: Like) -> Term:
    return Term(b.minimum(*_alike(*terms)))


def most(*terms: Like) -> Term:
    return Term(b.maximum(*_alike(*terms)))


def to_float(x: Like) -> Term:
    return Term(_widened(value_of(x)))


def apply(prim: Prim, x: Like) -> Term:
    return Term(b.real(prim, _widened(value_of(x))))


def floor(x: Term) -> Term:
    return apply(Prim.FLOOR, x)


def ceil(x: Term) -> Term:
    return Term(b.neg(floor(Term(b.neg(x.value))).value))


def whole(x: Term, lo: int, hi: int = 2**30) -> Term:
    """A float, rounded down and held between `lo` and `hi`, as an int."""
    held = floor(least(most(x, lo), hi)).value
    if isinstance(held.data, float):
        return Term(b.const(int(held.data)))
    return Term(make(Prim.TO_INT, Type.I32, (held,), within=(lo, hi)))


def divide_up(x: Like, y: Like) -> Term:
    return (term(x) + (term(y) - 1)) // y


def rule(name: str, summary: str, **results: Like) -> Function:
    return function(name, summary, **{key: value_of(x) for key, x in results.items()})

"""Interval arithmetic: what an expression can be while a scope's variable runs over a range.

Every answer errs outward. A span holds each value that the expression takes, wrapped ones too. A
condition's span runs from "true of every key" to "true of some key".
"""

import math
from typing import NamedTuple

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.expressions import Scope, apply, is_distance
from attnc.codegen.ir.values import Prim, Value
from attnc.codegen.mask import scans
from attnc.dsl.ir import COMPARISONS, INT_MAX, INT_MIN, Apply, Builtin, Const, Expr, Op, Read, Type

# A tile is at least this wide, so a shorter period always runs through all of its values.
_LEAST_TILE = 16


class Span(NamedTuple):
    lo: Value
    hi: Value


UNDECIDED = Span(b.FALSE, b.TRUE)


def _choose(condition: Value, if_true: Span, if_false: Span) -> Span:
    return Span(*(b.select(condition, x, y) for x, y in zip(if_true, if_false, strict=True)))


def _opposite(truth: Span) -> Span:
    return Span(b.negate(truth.hi), b.negate(truth.lo))


def _compare(op: Op, x: Span, y: Span) -> Span:
    if op in (Op.GT, Op.GE):
        x, y = y, x
    if op in (Op.EQ, Op.NE):
        same = b.both(b.le(x.hi, y.lo), b.le(y.hi, x.lo))
        equal = Span(same, b.both(b.le(x.lo, y.hi), b.le(y.lo, x.hi)))
        return equal if op is Op.EQ else _opposite(equal)
    below = b.lt if op in (Op.LT, Op.GT) else b.le
    return Span(below(x.hi, y.lo), below(x.lo, y.hi))


class Spans:
    """Spans over `keys`. Tables are scanned only if `width` bounds the number of those keys."""

    def __init__(self, scope: Scope, keys: Span, width: Value | None = None) -> None:
        self._scope, self._keys, self._width = scope, keys, width
        self._known: dict[Expr, Span | None] = {}

    def of(self, expr: Expr) -> Span:
        """Of an int or a bool."""
        span = self._of(expr)
        assert span is not None
        return span

    def _of(self, expr: Expr) -> Span | None:
        """None for a float whose span cannot be told."""
        if expr not in self._known:
            self._known[expr] = self._derive(expr)
        return self._known[expr]

    def _derive(self, expr: Expr) -> Span | None:
        if not self._scope.moves(expr):
            value = self._scope.lower(expr, exact=True)
            return Span(value, value)
        if isinstance(expr, Builtin):
            return Span(*(self._scope.position(expr.name, end) for end in self._keys))
        if self._width is not None and (step := scans.step_for(expr, self._scope)):
            return Span(*scans.extremes(expr, self._scope, *self._keys, self._width, step))
        if isinstance(expr, Read):
            return self._widest(expr)
        assert isinstance(expr, Apply)
        args = [span for arg in expr.args if (span := self._of(arg)) is not None]
        if len(args) < len(expr.args):
            return self._widest(expr)
        if expr.type is Type.BOOL:
            return self._truth(expr, args)
        if expr.type is Type.F32:
            return self._float(expr, args)
        return self._int(expr, args) or self._if_fixed(expr, args)

    def _widest(self, expr: Expr) -> Span | None:
        if expr.type is Type.F32:
            return None
        return UNDECIDED if expr.type is Type.BOOL else self._static(expr)

    def _static(self, expr: Expr) -> Span:
        return Span(*map(b.const, self._scope.lower(expr).range))

    def _truth(self, expr: Apply, args: list[Span]) -> Span:
        if expr.op in (Op.AND, Op.OR):
            join = b.both if expr.op is Op.AND else b.either
            return Span(join(*(arg.lo for arg in args)), join(*(arg.hi for arg in args)))
        if expr.op is Op.NOT:
            return _opposite(args[0])
        if expr.op in COMPARISONS and expr.args[0].type is not Type.BOOL:
            return _compare(expr.op, *args)
        if expr.op is Op.SELECT:
            test, x, y = args
        else:
            test, same = args
            x, y = (same, _opposite(same)) if expr.op is Op.EQ else (_opposite(same), same)
        ends = zip(test, _opposite(test), x, y, strict=True)
        return Span(*(b.either(b.both(yes, p), b.both(no, q)) for yes, no, p, q in ends))

    def _float(self, expr: Apply, args: list[Span]) -> Span | None:
        """Only steps that are monotone and cannot make a NaN: a NaN lies in no span."""
        constants = [arg.exact for arg in expr.args if isinstance(arg, Const)]
        linear = expr.op in (Op.ADD, Op.SUB, Op.MUL) or (
            expr.op is Op.DIV and isinstance(expr.args[1], Const)
        )
        tame = bool(constants) and constants[0] != 0 and math.isfinite(constants[0])
        if expr.op not in (Op.FLOAT, Op.NEG) and not (linear and tame):
            return None
        return self._monotone(expr, args)

    def _monotone(self, expr: Apply, args: list[Span]) -> Span:
        """For an operator that only rises, or only falls, in its one moving operand."""
        first, last = (apply(expr, list(end), exact=True) for end in zip(*args, strict=True))
        return Span(b.minimum(first, last), b.maximum(first, last))

    def _int(self, expr: Apply, args: list[Span]) -> Span | None:
        x, y = args[0], args[-1]
        fixed = y.lo is y.hi
        match expr.op:
            case Op.SUB if is_distance(expr):
                return Span(apply(expr, [x.lo, y.hi], True), apply(expr, [x.hi, y.lo], True))
            case Op.ADD:
                add = integers.saturating_add
                return self._unless_wrapped(expr, add(x.lo, y.lo), add(x.hi, y.hi))
            case Op.SUB | Op.NEG:
                x = Span(b.ZERO, b.ZERO) if expr.op is Op.NEG else x
                sub = integers.saturating_sub
                return self._unless_wrapped(expr, sub(x.lo, y.hi), sub(x.hi, y.lo))
            case Op.MUL if x.lo is x.hi or fixed:
                return self._scaled(expr, *((x, y.lo) if fixed else (y, x.lo)))
            case Op.SHL if fixed:
                return self._scaled(expr, x, integers.shift(Prim.SHL, b.ONE, y.lo))
            case Op.FLOORDIV if fixed:
                wraps = b.both(b.eq(x.lo, INT_MIN), b.eq(y.lo, -1))
                return _choose(wraps, self._static(expr), self._monotone(expr, args))
            case Op.SHR if fixed:
                return Span(*(apply(expr, [end, y.lo], True) for end in x))
            case Op.FLOOR:
                return Span(*map(integers.floor_to_int, x))
            case Op.MOD if fixed:
                return self._periodic(expr, x, y.lo)
            case Op.BITAND if fixed and integers.exponent_of(b.add(y.lo, 1)) is not None:
                return self._periodic(expr, x, b.add(y.lo, 1))
            case Op.MIN | Op.MAX:
                return Span(*(apply(expr, list(end), True) for end in zip(*args, strict=True)))
            case Op.ABS:
                lo, hi = b.maximum(x.lo, b.neg(x.hi), 0), b.maximum(b.neg(x.lo), x.hi)
                return _choose(b.eq(x.lo, INT_MIN), self._static(expr), Span(lo, hi))
            case Op.SELECT:
                test, x, y = args
                hull = Span(b.minimum(x.lo, y.lo), b.maximum(x.hi, y.hi))
                return _choose(test.lo, x, _choose(test.hi, hull, y))
        return None

    def _unless_wrapped(self, expr: Expr, lo: Value, hi: Value) -> Span:
        """`lo` and `hi` were computed with saturation, so an end that touches may have wrapped."""
        inside = b.both(b.lt(INT_MIN, lo), b.lt(hi, INT_MAX))
        return _choose(inside, Span(lo, hi), self._static(expr))

    def _scaled(self, expr: Expr, x: Span, factor: Value) -> Span:
        size = b.maximum(b.absolute(factor), 1)
        lo, hi = (integers.saturating_mul(end, size) for end in x)
        usable = b.both(b.lt(INT_MIN, lo), b.lt(hi, INT_MAX), b.ne(factor, INT_MIN))
        first, last = (b.mul(end, factor) for end in x)
        span = _choose(b.lt(factor, 0), Span(last, first), Span(first, last))
        return _choose(usable, span, self._static(expr))

    def _periodic(self, expr: Apply, x: Span, period: Value) -> Span:
        moving = expr.args[0]
        steady = isinstance(moving, Builtin) or is_distance(moving)
        if steady and period.lo > 0 and period.hi <= _LEAST_TILE:
            return self._static(expr)
        first, last = (integers.floor_div(end, period) for end in x)
        within = Span(*(integers.floor_mod(end, period) for end in x))
        return _choose(b.both(b.lt(0, period), b.eq(first, last)), within, self._static(expr))

    def _if_fixed(self, expr: Apply, args: list[Span]) -> Span:
        """Any operator is exact where none of its operands moves."""
        fixed = b.both(*(b.eq(*arg) for arg in args))
        value = apply(expr, [arg.lo for arg in args], exact=True)
        return _choose(fixed, Span(value, value), self._static(expr))

"""Interval arithmetic: what an expression can be while a scope's variable runs over a range.

Every answer errs outward. A span holds each value that the expression takes, wrapped ones too. A
condition's span runs from "true of every key" to "true of some key". Floats that may be NaN span
from -inf to inf, unless one row's value is both ends.
"""

import math
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.expressions import Scope, apply, is_distance, read
from attnc.codegen.ir.values import Prim, Value
from attnc.codegen.mask import scans
from attnc.codegen.mask.extremes import Extremes
from attnc.codegen.mask.tables import Summaries
from attnc.dsl.ir import (
    COMPARISONS,
    INT_MAX,
    INT_MIN,
    Apply,
    Builtin,
    Const,
    Expr,
    Op,
    Read,
    Type,
)

# A tile is at least this wide, so a shorter period always runs through all of its values.
_LEAST_TILE = 8
_BY_A_FACTOR = Op.MUL, Op.SHL, Op.SHR, Op.FLOORDIV, Op.MOD
# Functions that only rise, each with the least number that it takes.
_RISING = {Op.SQRT: 0.0, Op.LOG: 0.0, Op.LOG2: 0.0, Op.EXP: -math.inf, Op.EXP2: -math.inf}
_GREATEST_ROOT = math.isqrt(INT_MAX)


class Span(NamedTuple):
    lo: Value
    hi: Value


UNDECIDED = Span(b.FALSE, b.TRUE)
_ANY_FLOAT = Span(b.const(-math.inf), b.const(math.inf))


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
    every = below(x.hi, y.lo)
    if x.lo.type is Type.F32 and below is b.le:  # an infinite end may stand for a NaN
        every = b.both(every, b.lt(x.hi, math.inf), b.lt(-math.inf, y.lo))
    return Span(every, below(x.lo, y.hi))


def _is_finite(x: Span) -> Value:
    return b.both(b.lt(-math.inf, x.lo), b.lt(x.hi, math.inf))


def _finite(lo: Value, hi: Value) -> Span:
    return _choose(_is_finite(Span(lo, hi)), Span(lo, hi), _ANY_FLOAT)


def _selected(test: Span, x: Span, y: Span) -> Span:
    hull = Span(b.minimum(x.lo, y.lo), b.maximum(x.hi, y.hi))
    return _choose(test.lo, x, _choose(test.hi, hull, y))


def _size(x: Span) -> Span:
    """Of `abs(x)`. An int's saturates."""
    if x.lo.type is Type.F32:
        return Span(b.maximum(x.lo, b.neg(x.hi), 0.0), b.maximum(b.neg(x.lo), x.hi))
    below, above = (integers.saturating_sub(0, end) for end in x)
    return Span(b.maximum(x.lo, above, 0), b.maximum(below, x.hi))


def _corners(expr: Apply, x: Span, y: Span) -> Span:
    """For an operator that, with either operand held, only rises or only falls in the other."""
    values = [apply(expr, list(pair), exact=True) for pair in product(x, y)]
    return Span(b.minimum(*values), b.maximum(*values))


def is_square(expr: Expr, scope: Scope) -> bool:
    if not isinstance(expr, Apply) or expr.op not in (Op.MUL, Op.POW):
        return False
    x, y = expr.args
    if expr.op is Op.POW:
        return isinstance(y, Const) and y.value == 2
    return scope.lower(x, exact=True) is scope.lower(y, exact=True)


def _only_rounds(op: Op, bits: Value) -> bool:
    """Whether it clears, or sets, some low bits and no others."""
    low = ~bits.lo if op is Op.BITAND else bits.lo
    return bits.is_const and low >= 0 and low & (low + 1) == 0


def _within_a_period(x: Span, period: Value, otherwise: Span) -> Span:
    first, last = (integers.floor_div(end, period) for end in x)
    within = Span(*(integers.floor_mod(end, period) for end in x))
    return _choose(b.both(b.lt(0, period), b.eq(first, last)), within, otherwise)


def period_of(expr: Expr) -> int | None:
    """n, if this is `x % n` for a constant n above 1, however it is written."""
    if isinstance(expr, Apply) and expr.type is Type.I32 and isinstance(n := expr.args[-1], Const):
        period = int(n.value) + (expr.op is Op.BITAND)
        if period > 1 and (expr.op is Op.MOD or (expr.op is Op.BITAND and period.bit_count() == 1)):
            return period if period <= INT_MAX else None
    return None


@dataclass
class Spans:
    scope: Scope
    keys: Span
    width: Value | None = None  # bounds the number of those keys, so that tables can be scanned
    summaries: Summaries = field(default_factory=dict)
    rows: Extremes | None = None  # to span all the rows of a tile, and not one
    stride: int = 1  # between the keys, from the first
    _known: dict[Expr, Span | None] = field(default_factory=dict)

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
        if not self.scope.moves(expr):
            value = self.scope.lower(expr, exact=True)
            if self.rows is None or not self.scope.reads_row(expr):
                return Span(value, value)
            if self.rows.has_room_for(value):
                return Span(*self.rows.of(value))
        elif isinstance(expr, Builtin):
            return Span(*(self.scope.position(expr.name, end) for end in self.keys))
        elif self.width is not None and (step := scans.step_for(expr, self.scope, self.summaries)):
            return Span(*scans.extremes(expr, self.scope, *self.keys, self.width, step))
        if isinstance(expr, Read):
            return self._read(expr)
        assert isinstance(expr, Apply)
        period = period_of(expr)
        if period and self.stride % period == 0 and (span := self._residue(expr.args[0], period)):
            return span
        args = [span for arg in expr.args if (span := self._of(arg)) is not None]
        if len(args) < len(expr.args):
            return self._widest(expr)
        if expr.type is Type.BOOL:
            return self._truth(expr, args)
        if expr.type is Type.F32:
            return self._float(expr, args)
        return self._int(expr, args) or self._if_fixed(expr, args)

    def _read(self, expr: Read) -> Span | None:
        summary = self.summaries.get(expr)
        is_indirect = any(scans.looks_up(x, self.scope) for x in expr.indices)
        if not (summary or is_indirect or scans.has_unscanned_blocks(expr, self.scope)):
            return self._widest(expr)
        indices, span = [self.of(index) for index in expr.indices], self._widest(expr) or _ANY_FLOAT
        firsts, fixed = [each.lo for each in indices], [b.eq(*each) for each in indices]
        if summary:
            del fixed[summary.axis]
            least, most, holds = summary.between(firsts, indices[summary.axis].hi)
            return _choose(b.both(holds, *fixed), Span(least, most), span)
        # Two neighbours are read, as a range of keys often holds the end of one block or document.
        lasts, moving = list(firsts), [n for n, x in enumerate(expr.indices) if self.scope.moves(x)]
        for axis in moving[-1:]:
            lasts[axis] = indices[axis].hi
            fixed[axis] = b.le(lasts[axis], integers.saturating_add(firsts[axis], 1))
        ends = [read(expr.input, at) for at in (firsts, lasts)]
        low, high = (b.both, b.either) if expr.type is Type.BOOL else (b.minimum, b.maximum)
        holds = b.both(*fixed, *(b.eq(end, end) for end in ends))
        return _choose(holds, Span(low(*ends), high(*ends)), span)

    def _residue(self, x: Expr, period: int) -> Span | None:
        """Of `x % period`, where every key leaves the same remainder as the first."""
        if isinstance(x, Builtin):
            value = self.scope.at(self.keys.lo).lower(x)
            value = integers.floor_mod(value, period)
            by_row = self.rows is not None and not self.scope.moves(x)
            return Span(*self.rows.of(value)) if self.rows and by_row else Span(value, value)
        whole = Span(b.ZERO, b.const(period - 1))
        if isinstance(x, Apply) and is_distance(x):
            left, right = (self._residue(arg, period) or whole for arg in x.args)
            apart = Span(b.sub(left.lo, right.hi), b.sub(left.hi, right.lo))
            return _within_a_period(apart, b.const(period), whole)
        if isinstance(x, Apply) and x.op is Op.ABS and is_distance(x.args[0]):
            lo, hi = self._residue(x.args[0], period) or whole
            return Span(b.minimum(lo, 1), b.select(b.eq(hi, 0), 0, whole.hi))
        return None

    def _widest(self, expr: Expr) -> Span | None:
        if expr.type is Type.F32:
            return None
        return UNDECIDED if expr.type is Type.BOOL else self._static(expr)

    def _static(self, expr: Expr) -> Span:
        return Span(*map(b.const, self.scope.lower(expr).range))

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
        if expr.op in (Op.FLOAT, Op.NEG) or (linear and tame):
            return self._monotone(expr, args)
        x, y = args[0], args[-1]
        if expr.op in (Op.ADD, Op.SUB):
            y = y if expr.op is Op.ADD else Span(y.hi, y.lo)
            return _finite(*(apply(expr, list(end), exact=True) for end in zip(x, y, strict=True)))
        if expr.op is Op.ABS:
            return _finite(*_size(x))
        if expr.op is Op.SELECT:
            x, y = (_choose(b.eq(arm.lo, arm.lo), arm, _ANY_FLOAT) for arm in args[1:])
            return _selected(args[0], x, y)
        holds = b.both(*map(_is_finite, args))
        if is_square(expr, self.scope):
            span = Span(*(b.mul(end, end) for end in _size(x)))
        elif expr.op is Op.MUL:
            span = _corners(expr, x, y)
        elif expr.op in (Op.DIV, Op.FLOORDIV):
            holds = b.both(holds, b.either(b.lt(0.0, y.lo), b.lt(y.hi, 0.0)))
            span = _corners(expr, x, y)
        elif expr.op in (Op.MIN, Op.MAX, *_RISING):
            holds = b.both(holds, b.le(_RISING[expr.op], x.lo)) if expr.op in _RISING else holds
            span = Span(*(apply(expr, list(end), exact=True) for end in zip(*args, strict=True)))
        else:
            return None
        return _choose(holds, span, _ANY_FLOAT)

    def _monotone(self, expr: Apply, args: list[Span]) -> Span:
        """For an operator that only rises, or only falls, in its one moving operand."""
        first, last = (apply(expr, list(end), exact=True) for end in zip(*args, strict=True))
        return Span(b.minimum(first, last), b.maximum(first, last))

    def _int(self, expr: Apply, args: list[Span]) -> Span | None:
        x, y = args[0], args[-1]
        fixed = y.lo is y.hi
        # A factor that could differ by row often does not.
        by_row = expr.op in _BY_A_FACTOR and not (fixed or self.scope.moves(expr.args[1]))
        if by_row and (span := self._int(expr, [x, Span(y.lo, y.lo)])):
            return _choose(b.eq(*y), span, self._static(expr))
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
            case Op.MUL | Op.POW if is_square(expr, self.scope):
                size = _size(x)
                span = Span(*(b.mul(end, end) for end in size))
                return _choose(b.le(size.hi, _GREATEST_ROOT), span, self._if_fixed(expr, args))
            case Op.MUL:
                most = integers.saturating_mul(_size(x).hi, b.maximum(_size(y).hi, 1))
                return _choose(
                    b.lt(most, INT_MAX), _corners(expr, x, y), self._if_fixed(expr, args)
                )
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
            case Op.BITAND | Op.BITOR if fixed and _only_rounds(expr.op, y.lo):
                return Span(*(apply(expr, [end, y.lo], True) for end in x))
            case Op.MIN | Op.MAX:
                return Span(*(apply(expr, list(end), True) for end in zip(*args, strict=True)))
            case Op.ABS:
                lo, hi = b.maximum(x.lo, b.neg(x.hi), 0), b.maximum(b.neg(x.lo), x.hi)
                return _choose(b.eq(x.lo, INT_MIN), self._static(expr), Span(lo, hi))
            case Op.SELECT:
                return _selected(*args)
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
        return _within_a_period(x, period, self._static(expr))

    def _if_fixed(self, expr: Apply, args: list[Span]) -> Span:
        """Any operator is exact where none of its operands moves."""
        fixed = b.both(*(b.eq(*arg) for arg in args))
        value = apply(expr, [arg.lo for arg in args], exact=True)
        return _choose(fixed, Span(value, value), self._static(expr))

"""What one row sees of a run of keys, as a word: bit `j` is for the run's key `j`.

A word costs about as much as the mask does for a few keys. Terms are solved where they can be:
for `k`, for a digit of it, or once for each stretch in which they cannot change.
"""

from dataclasses import replace
from functools import cache, reduce
from math import gcd
from typing import NamedTuple

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import Scope, is_distance
from attnc.codegen.ir.integers import bitwise, ceil_div, floor_mod, shift
from attnc.codegen.ir.statements import Function, function
from attnc.codegen.ir.values import Axis, Prim, Value
from attnc.codegen.mask.intervals import Solver
from attnc.codegen.mask.keysets import Interval, KeySet
from attnc.codegen.mask.runs import GRAIN, RUN
from attnc.codegen.mask.spans import Span, Spans, period_of
from attnc.codegen.mask.tables import Summaries
from attnc.codegen.mask.walk import CANDIDATES
from attnc.dsl.ir import INT_MAX, Apply, Builtin, Const, Expr, Op, Read, Type, operands

_ALL = b.const(-1)


class _Bits(NamedTuple):
    may: Value
    must: Value


def _and(x: Value, y: Value) -> Value:
    if x is _ALL or y is _ALL or x is y:
        return y if x is _ALL else x
    return b.ZERO if b.ZERO in (x, y) else bitwise(Prim.BITAND, x, y)


def _or(x: Value, y: Value) -> Value:
    if x is b.ZERO or y is b.ZERO or x is y:
        return y if x is b.ZERO else x
    return _ALL if _ALL in (x, y) else bitwise(Prim.BITOR, x, y)


def _not(x: Value) -> Value:
    return bitwise(Prim.BITXOR, x, _ALL)


def _filled(condition: Value) -> Value:
    return b.select(condition, _ALL, 0)


def _first(count: Value) -> Value:
    """So many low bits, of a count that is not negative."""
    low = _not(shift(Prim.SHL, _ALL, b.minimum(count, RUN - 1)))
    return b.select(b.lt(count, RUN), low, _ALL)


def _between(part: Interval, first: Value, stride: int = 1) -> Value:
    def before(end: Value) -> Value:
        count = b.sub(b.maximum(end, first), first, (0, INT_MAX))
        return _first(count if stride == 1 else ceil_div(count, stride))

    upper = _ALL if part.hi.lo == INT_MAX else before(part.hi)
    return upper if part.lo is b.ZERO else _and(upper, _not(before(part.lo)))


def row_bits(mask: Expr, scope: Scope, summaries: Summaries, stride: int = 1) -> Function:
    """`bits` has every key that the row sees, and none that a closed-form term hides."""
    words = _Words(scope, summaries, stride)
    candidates = _between(CANDIDATES, words.first, stride)
    may, must = (_and(word, candidates) for word in words.of(mask))
    summary = f"The keys of a run of {RUN} that a row may see, and whether it sees all of those."
    name = "row_bits" if stride == 1 else "strided_bits"
    return function(name, summary, bits=may, decided=b.eq(may, must))


class _Words:
    def __init__(self, scope: Scope, summaries: Summaries, stride: int) -> None:
        self._scope, self._stride, self._solver = scope, stride, Solver(scope)
        self.first = b.param("k_first", (0, INT_MAX - RUN * stride), Axis.KEY)
        last = b.add(self.first, (RUN - 1) * stride)
        if scope.along == "q":  # past the request's last token, `q` could wrap
            last = b.minimum(last, b.sub(scope.count, 1))
        self._spans = Spans(scope, Span(self.first, last), summaries=summaries, stride=stride)
        self._known: dict[Expr, _Bits] = {}
        # Many terms may share a long `let`, which is then looked at once.
        self._steps: dict[Expr, int] = {}
        self._digits: dict[Expr, Apply | None] = {}
        self._rewritten: dict[Expr, Expr] = {}
        self._at = cache(scope.at)
        self._digit_solver = cache(lambda period: Solver(scope.over_digit(period)))

    def of(self, expr: Expr) -> _Bits:
        if expr not in self._known:
            self._known[expr] = self._derive(expr)
        return self._known[expr]

    def _derive(self, expr: Expr) -> _Bits:
        if self._scope.moves(expr) and isinstance(expr, Apply) and expr.args[0].type is Type.BOOL:
            return self._logic(expr.op, [self.of(arg) for arg in expr.args])
        keys = self._solver.where(expr, True)
        if not self._scope.moves(expr) or not (keys.must or self._solver.is_open(expr)):
            return _Bits(*map(_filled, reversed(self._spans.of(expr))))
        solved = self._of_keys(keys, self.first, self._stride)
        if not self._solver.is_open(expr):
            return solved
        found = (self._stepwise(expr) or self._periodic(expr)) if self._stride == 1 else None
        found = found or _Bits(*map(_filled, reversed(self._spans.of(expr))))
        return _Bits(_and(found.may, solved.may), found.must)

    def _logic(self, op: Op, args: list[_Bits]) -> _Bits:
        if op in (Op.AND, Op.OR):
            return _Bits(
                *(reduce(_and if op is Op.AND else _or, w) for w in zip(*args, strict=True))
            )
        if op is Op.NOT:
            return _Bits(_not(args[0].must), _not(args[0].may))
        test, yes = args[:2]
        no = args[2] if op is Op.SELECT else self._logic(Op.NOT, [yes])
        yes, no = (no, yes) if op is Op.NE else (yes, no)
        sides = [test, yes], [self._logic(Op.NOT, [test]), no]
        return self._logic(Op.OR, [self._logic(Op.AND, side) for side in sides])

    def _of_keys(self, keys: KeySet, first: Value, stride: int = 1) -> _Bits:
        words = ((_between(part, first, stride) for part in parts) for parts in keys.both)
        return _Bits(*(reduce(_or, each, b.ZERO) for each in words))

    def _stepwise(self, expr: Expr) -> _Bits | None:
        """If it changes only at multiples of some step, as what reads `k // 48` does."""
        step = self._step(expr)
        if step < GRAIN or (step < RUN and self._digit(expr)):
            return None
        word, passed = b.ZERO, floor_mod(self._scope.position(self._scope.along, self.first), step)
        for start in range(0, RUN - 1 + step, step):
            offset = b.maximum(b.sub(start, passed), 0)
            at = b.add(self.first, min(start, RUN - 1))
            holds, earlier = _filled(self._at(at).lower(expr)), _first(offset)
            word = _or(_and(word, earlier), _and(holds, _not(earlier)))
        return _Bits(word, word)

    def _step(self, expr: Expr) -> int:
        """`expr` keeps its value from one multiple of this to the next."""
        if expr not in self._steps:
            moving = map(self._step, filter(self._scope.moves, operands(expr)))
            self._steps[expr] = _divisor(expr, self._scope) or gcd(*moving)
        return self._steps[expr]

    def _digit(self, expr: Expr) -> Apply | None:
        """The `x % n` through which alone `expr` moves, if `x` goes up or down by one a key."""
        if expr not in self._digits:
            found: Apply | None = None
            if isinstance(expr, Apply) and period_of(expr):
                is_steady = isinstance(expr.args[0], Builtin) or is_distance(expr.args[0])
                found = expr if is_steady else None
            elif inner := [self._digit(x) for x in operands(expr) if self._scope.moves(x)]:
                found = inner[0] if len({x and self._scope.lower(x) for x in inner}) == 1 else None
            self._digits[expr] = found
        return self._digits[expr]

    def _with_digit(self, expr: Expr) -> Expr:
        """Of one that has a `_digit`."""
        if not self._scope.moves(expr):
            return expr
        if expr not in self._rewritten:
            new: Expr = Builtin(Type.I32, expr.span, "digit")
            if isinstance(expr, Read):
                new = replace(expr, indices=tuple(map(self._with_digit, expr.indices)))
            elif isinstance(expr, Apply) and not period_of(expr):
                new = replace(expr, args=tuple(map(self._with_digit, expr.args)))
            self._rewritten[expr] = new
        return self._rewritten[expr]

    def _periodic(self, expr: Expr) -> _Bits | None:
        if not (digit := self._digit(expr)) or not (period := period_of(digit)):
            return None
        scope, solver, inner = self._scope, self._digit_solver(period), self._with_digit(expr)
        keys, now = solver.where(inner, True), self._at(self.first).lower(digit)
        if solver.is_open(inner) or period > INT_MAX // 2:
            return None
        falls = is_distance(x := digit.args[0]) and scope.moves(operands(x)[1])
        now = b.sub(period - 1, now) if falls else now

        def word(part: Interval) -> Value:
            lo, hi = (b.minimum(b.maximum(end, 0), period) for end in (part.lo, part.hi))
            lo, hi = (b.sub(period, hi), b.sub(period, lo)) if falls else (lo, hi)
            later = Interval(b.add(lo, period), b.add(hi, period))
            return _or(_between(Interval(lo, hi), now), _between(later, now))

        words = (reduce(_or, map(word, parts), b.ZERO) for parts in keys.both)
        if period < RUN:
            repeats = b.const(sum(1 << n for n in range(0, RUN, period)))
            words = (b.mul(_and(x, b.const((1 << period) - 1)), repeats) for x in words)
        return _Bits(*words)


def _divisor(node: Expr, scope: Scope) -> int | None:
    if isinstance(node, Builtin):
        return 1
    if not (isinstance(node, Apply) and node.type is Type.I32 and node.op in (Op.FLOORDIV, Op.SHR)):
        return None
    x, by = node.args
    if not isinstance(by, Const):
        return None
    divisor = int(by.value) if node.op is Op.FLOORDIV else 1 << int(by.value) % 32
    if period := period_of(x):
        x, divisor = operands(x)[0], gcd(period, divisor) * (divisor > 0)
    is_index = isinstance(x, Builtin) and x.name == scope.along
    return divisor if is_index and 0 < divisor <= INT_MAX // 2 else None

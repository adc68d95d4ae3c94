"""Solving a mask for a scope's variable: the keys that one query may see, and those that it must.
Along queries the two trade places, and "keys" below are the tokens that see one key.

Every comparison is reduced to `x >= T`, where only `x` moves, and the operators of `x` are then
undone one at a time until `x` is a built-in name. Thresholds saturate rather than wrap, which is
exact while `x` stays strictly inside the range of i32. Where that is not known beforehand, it is
tested when the kernel runs.
"""

from collections.abc import Iterable
from functools import reduce

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.expressions import Scope
from attnc.codegen.ir.integers import saturating_add, saturating_mul, saturating_sub
from attnc.codegen.ir.values import Prim, Value
from attnc.codegen.mask import keysets
from attnc.codegen.mask.keysets import END, UNKNOWN, KeySet, Motion
from attnc.codegen.mask.spans import Span, Spans
from attnc.dsl.ir import COMPARISONS, INT_MAX, INT_MIN, Apply, Builtin, Expr, Op, Type, operands

_MIRRORED = {Op.LT: Op.GT, Op.LE: Op.GE, Op.GT: Op.LT, Op.GE: Op.LE, Op.EQ: Op.EQ, Op.NE: Op.NE}

# Below this, every int is an f32.
_WHOLE_FLOATS = 2**24

# `abs`, `min`, `max` and `if` each solve an operand twice; past this many steps they give up.
_STEPS_A_COMPARISON = 256


def solve(mask: Expr, scope: Scope) -> tuple[KeySet, list[Expr]]:
    """The mask's keys, and the conditions within it that have no closed form."""
    solver = Solver(scope)
    return solver.where(mask, True), solver.open_terms


def _join(sets: Iterable[KeySet], all_of: bool) -> KeySet:
    return reduce(keysets.intersection if all_of else keysets.union, sets)


def _guard(condition: Value, holds: bool) -> KeySet:
    return keysets.everything_if(condition if holds else b.negate(condition))


class Solver:
    """Each method gives the keys at which a condition has the truth value `holds`."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._on_diagonal = scope.on_diagonal()
        last_key = b.maximum(b.sub(scope.count, 1), 0)
        self._spans = Spans(scope, Span(b.ZERO, last_key))
        self._solved: dict[tuple[Expr, bool], KeySet] = {}
        self._drifts: dict[Expr, int | None] = {}
        self._steps_left = 0
        self.open_terms: list[Expr] = []

    def where(self, condition: Expr, holds: bool) -> KeySet:
        if (condition, holds) not in self._solved:
            self._solved[condition, holds] = self._where(condition, holds)
        return self._solved[condition, holds]

    def is_open(self, condition: Expr) -> bool:
        """Of a comparison or a read."""
        self.where(condition, True)
        return condition in self.open_terms

    def _where(self, expr: Expr, holds: bool) -> KeySet:
        if not self._scope.moves(expr):
            return _guard(self._scope.lower(expr), holds)
        if not isinstance(expr, Apply):
            self.open_terms.append(expr)
            return UNKNOWN
        args = expr.args
        if expr.op is Op.NOT:
            return self.where(args[0], not holds)
        if expr.op in (Op.AND, Op.OR):
            return _join((self.where(arg, holds) for arg in args), (expr.op is Op.AND) == holds)
        if expr.op is Op.SELECT:
            return self._branch(args[0], self.where(args[1], holds), self.where(args[2], holds))
        assert expr.op in COMPARISONS
        if args[0].type is Type.BOOL:
            same = (expr.op is Op.EQ) == holds
            return self._branch(args[0], self.where(args[1], same), self.where(args[1], not same))
        keys = self._comparison(expr, holds)
        if keys.partial or not keys.must:
            self.open_terms.append(expr)
        return keys.moving(self._motion(expr, holds, keys))

    def _branch(self, test: Expr, if_true: KeySet, if_false: KeySet) -> KeySet:
        return keysets.union(
            keysets.intersection(self.where(test, True), if_true),
            keysets.intersection(self.where(test, False), if_false),
        )

    def _comparison(self, expr: Apply, holds: bool) -> KeySet:
        op, (x, limit) = expr.op, expr.args
        if self._scope.moves(limit):
            op, x, limit = _MIRRORED[op], limit, x
        if self._scope.moves(limit):
            return UNKNOWN
        self._steps_left = _STEPS_A_COMPARISON
        value = self._scope.lower(limit, exact=True)
        if x.type is Type.I32:
            return self._against(op, x, value, saturating_add(value, 1), holds)
        if not (isinstance(x, Apply) and x.op is Op.FLOAT):
            return UNKNOWN
        below = integers.floor_to_int(value)
        above = saturating_add(below, 1)
        ceiling = b.select(b.lt(b.to_float(below), value), above, below)
        # An int that rounds as it widens is past any limit smaller than this. NaN fails too.
        small = b.lt(b.absolute(value), float(_WHOLE_FLOATS))
        return keysets.trusted_if(small, self._against(op, x.args[0], ceiling, above, holds))

    def _against(self, op: Op, x: Expr, reaches: Value, passes: Value, holds: bool) -> KeySet:
        """`x op limit`, given the least ints that reach the limit and that pass it."""
        if op in (Op.GE, Op.LT):
            return self._at_least(x, reaches, holds == (op is Op.GE))
        if op in (Op.GT, Op.LE):
            return self._at_least(x, passes, holds == (op is Op.GT))
        equal = holds == (op is Op.EQ)
        sides = self._at_least(x, reaches, equal), self._at_least(x, passes, not equal)
        return _join(sides, all_of=equal)

    def _at_least(self, x: Expr, threshold: Value, holds: bool) -> KeySet:
        """`x >= threshold`, where a threshold of INT_MAX stands for any that is higher too."""
        if isinstance(x, Builtin) and self._scope.moves(x):
            threshold = saturating_sub(threshold, self._scope.origins[x.name])
            return keysets.between(*((threshold, END) if holds else (b.ZERO, threshold)))
        if not self._scope.moves(x):
            keys = _guard(b.le(threshold, self._scope.lower(x)), holds)
        elif isinstance(x, Apply) and self._steps_left > 0:
            self._steps_left -= 1
            keys = self._undo(x, threshold, holds)
        else:
            keys = UNKNOWN
        return keys if keys is UNKNOWN else keysets.trusted_if(self._stays_inside(x), keys)

    def _stays_inside(self, x: Expr) -> Value:
        lo, hi = self._spans.of(x)
        return b.both(b.lt(INT_MIN, lo), b.lt(hi, INT_MAX))

    def _at_most(self, x: Expr, limit: Value, holds: bool) -> KeySet:
        return self._at_least(x, saturating_add(limit, 1), not holds)

    def _undo(self, x: Apply, threshold: Value, holds: bool) -> KeySet:
        if x.op in (Op.MIN, Op.MAX):
            sides = [self._at_least(arg, threshold, holds) for arg in x.args]
            return _join(sides, all_of=(x.op is Op.MIN) == holds)
        if x.op is Op.SELECT:
            sides = [self._at_least(arg, threshold, holds) for arg in x.args[1:]]
            return self._branch(x.args[0], *sides)
        moving = [arg for arg in x.args if self._scope.moves(arg)]
        if len(moving) > 1 or moving[0].type is not Type.I32:
            return UNKNOWN
        inner, leads = moving[0], moving[0] is x.args[0]
        if x.op in (Op.NEG, Op.ABS):
            negative = self._at_most(inner, saturating_sub(0, threshold), holds)
            if x.op is Op.NEG:
                return negative
            return _join([self._at_least(inner, threshold, holds), negative], all_of=not holds)

        other = self._scope.lower(x.args[1 if leads else 0])
        match x.op:
            case Op.ADD:
                return self._at_least(inner, saturating_sub(threshold, other), holds)
            case Op.SUB if leads:
                return self._at_least(inner, saturating_add(threshold, other), holds)
            case Op.SUB:
                return self._at_most(inner, saturating_sub(other, threshold), holds)
            case Op.MUL if other.is_const and INT_MIN < other.lo < 0:
                limit = integers.floor_div(b.maximum(threshold, -INT_MAX), other)
                return self._at_most(inner, limit, holds)
            case Op.MUL | Op.FLOORDIV | Op.SHL | Op.SHR if leads or x.op is Op.MUL:
                if x.op in (Op.SHL, Op.SHR):
                    other = integers.shift(Prim.SHL, b.ONE, other)
                undo = integers.ceil_div if x.op in (Op.MUL, Op.SHL) else saturating_mul
                keys = self._at_least(inner, undo(threshold, b.maximum(other, 1)), holds)
                return keysets.trusted_if(b.lt(0, other), keys)
        return UNKNOWN

    def _motion(self, comparison: Apply, holds: bool, keys: KeySet) -> Motion:
        motion = Motion.UNKNOWN
        left, right = map(self._drift, comparison.args)
        if left is not None and left == right:
            motion |= Motion.SLIDES
        if len(keys.may) == 1 and self._on_diagonal.lower(comparison) is b.const(holds):
            motion |= Motion.HOLDS_QUERY
        return motion

    def _drift(self, expr: Expr) -> int | None:
        """How much `expr` grows when `q` and `k` both grow by one, if that is a constant."""
        if expr not in self._drifts:
            drifts = [self._drift(arg) for arg in operands(expr)]
            known = [drift for drift in drifts if drift is not None]
            drift: int | None = None
            if isinstance(expr, Builtin):
                drift = {"q": 1, "k": 1, "h": None, "t": None}.get(expr.name, 0)
            elif len(known) == len(drifts):
                if isinstance(expr, Apply) and expr.op in (Op.ADD, Op.SUB):
                    drift = known[0] + (known[1] if expr.op is Op.ADD else -known[1])
                elif not any(known):
                    drift = 0
            self._drifts[expr] = drift
        return self._drifts[expr]

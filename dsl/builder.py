"""The typing rules: builds IR nodes, widening ints and folding constants on the way."""

import math
from collections.abc import Sequence
from itertools import pairwise

from attnc.dsl import ir, limits
from attnc.dsl.errors import SpecError
from attnc.dsl.folding import SMOOTH, constant, fold, wrap
from attnc.dsl.ir import COMPARISONS, INT_MAX, INT_MIN, Apply, Const, Expr, Op, Type
from attnc.dsl.source import Span
from attnc.dsl.syntax_errors import too_deep

A_TYPE = {Type.BOOL: "a bool", Type.I32: "an int", Type.F32: "a float"}
COMPARE_IT = "compare it, as in `x != 0`"
CHOOSE_A_NUMBER = "a bool is not a number; write `1 if x else 0`"

_ON_FLOATS = frozenset({Op.DIV, Op.SQRT, *SMOOTH})
_ON_INTS = frozenset({Op.BITAND, Op.BITOR, Op.BITXOR, Op.SHL, Op.SHR})
_BITWISE_ON_BOOLS = {Op.BITAND: Op.AND, Op.BITOR: Op.OR}


class Builder:
    """Builds the nodes of one variant, within the limits on depth and size."""

    def __init__(self) -> None:
        self._depths: dict[Expr, int] = {}
        self._terms = 0

    def spend(self, terms: int, span: Span) -> None:
        self._terms += terms
        if self._terms > limits.TERMS:
            message = f"this block expands to more than {limits.TERMS:,} terms"
            remedy = "name a repeated part with `let`: it is built once"
            raise limits.PastLimit(message, span, remedy)

    def literal(self, value: bool | int | float, span: Span) -> Const:
        if isinstance(value, int) and not INT_MIN <= value <= INT_MAX:
            remedy = f"ints run from {INT_MIN} to {INT_MAX}; write a float"
            if 0 < value < 2**32:
                remedy += f", or `{wrap(value)}` for the same bits"
            raise SpecError("this number does not fit in an i32", span, remedy)
        result = constant(value, span)
        # A literal past f32's range is infinite on every target, so it is in the reference too.
        return constant(result.exact, span) if math.isinf(result.exact) else result

    def widen(self, expr: Expr) -> Expr:
        if expr.type is Type.I32:
            return self._apply(Op.FLOAT, [expr], Type.F32, expr.span)
        return expr

    def read(self, source: ir.Input, indices: Sequence[Expr], span: Span) -> Expr:
        for index in indices:
            if index.type is not Type.I32:
                remedy = CHOOSE_A_NUMBER if index.type is Type.BOOL else "use `//` or `floor`"
                raise SpecError(f"an index is an int, not {A_TYPE[index.type]}", span, remedy)
        return self._measured(ir.Read(source.type, span, source, tuple(indices)))

    def chain(self, ops: Sequence[tuple[Op, Span]], args: Sequence[Expr], span: Span) -> Expr:
        """Operands joined by operators of one precedence."""
        first = ops[0][0]
        if first in COMPARISONS:
            pairs = zip(ops, pairwise(args), strict=True)
            return self.logic(Op.AND, [self.operate(op, xy, at) for (op, at), xy in pairs], span)
        if first in _BITWISE_ON_BOOLS and all(arg.type is Type.BOOL for arg in args):
            return self.logic(_BITWISE_ON_BOOLS[first], args, span)
        if first in (Op.AND, Op.OR):
            return self.logic(first, args, span)
        result = args[0]
        for (op, at), arg in zip(ops, args[1:], strict=True):
            result = self.operate(op, [result, arg], at)
        return result

    def logic(self, op: Op, args: Sequence[Expr], span: Span) -> Expr:
        """AND or OR, flat and free of constants."""
        terms: dict[Expr, None] = {}
        for arg in args:
            parts = arg.args if isinstance(arg, Apply) and arg.op is op else (arg,)
            self.spend(len(parts) - 1, span)
            terms.update(dict.fromkeys(parts))
        decisive = op is Op.OR
        if any(isinstance(term, Const) and term.value == decisive for term in terms):
            return constant(decisive, span)
        rest = [term for term in terms if not isinstance(term, Const)]
        if len(rest) > 1:
            return self._apply(op, rest, Type.BOOL, span)
        return rest[0] if rest else constant(not decisive, span)

    def extremum(self, op: Op, args: Sequence[Expr], span: Span) -> Expr:
        """MIN or MAX, as a balanced tree."""
        if len(args) == 1:
            return args[0]
        middle = (len(args) + 1) // 2
        halves = [self.extremum(op, half, span) for half in (args[:middle], args[middle:])]
        return self.operate(op, halves, span)

    def select(self, condition: Expr, then: Expr, otherwise: Expr, span: Span) -> Expr:
        if (then.type is Type.BOOL) != (otherwise.type is Type.BOOL):
            message = f"one branch is {A_TYPE[then.type]} and the other {A_TYPE[otherwise.type]}"
            raise SpecError(message, span, "make both bools, or both numbers")
        if then.type is not otherwise.type:
            then, otherwise = self.widen(then), self.widen(otherwise)
        if isinstance(condition, Const):
            return then if condition.value else otherwise
        return self._apply(Op.SELECT, [condition, then, otherwise], then.type, span)

    def operate(self, op: Op, args: Sequence[Expr], span: Span) -> Expr:
        """An operator of one or two operands. NOT's operand is already known to be a bool."""
        types = {arg.type for arg in args}
        if types == {Type.BOOL} and op in (Op.NOT, Op.EQ, Op.NE, Op.BITXOR):
            return self._apply(Op.NE if op is Op.BITXOR else op, args, Type.BOOL, span)
        _check_operands(op, args, span)
        if op is Op.FLOOR:
            return args[0] if types == {Type.I32} else self._apply(op, args, Type.I32, span)
        if op in _ON_FLOATS or Type.F32 in types:
            args = [self.widen(arg) for arg in args]
        elif op is Op.POW:
            _check_exponent(args[1], span)
        return self._apply(op, args, Type.BOOL if op in COMPARISONS else args[0].type, span)

    def _apply(self, op: Op, args: Sequence[Expr], result: Type, span: Span) -> Expr:
        node = Apply(result, span, op, tuple(args))
        constants = [arg for arg in args if isinstance(arg, Const)]
        if len(constants) == len(args) and not _divides_by_zero(node):
            return fold(op, constants, span)
        return self._measured(node)

    def _measured(self, node: Expr) -> Expr:
        depth = 1 + max((self._depths.get(arg, 1) for arg in ir.operands(node)), default=0)
        if depth > limits.DEPTH:
            raise too_deep(node.span)
        self._depths[node] = depth
        return node


def check_divisors(*roots: Expr) -> None:
    """Runs on finished expressions, so that `k // n if n > 0 else k` is legal when `n` is 0."""
    for node in ir.walk(*roots):
        if _divides_by_zero(node):
            raise SpecError("this divides by zero", node.span, "make the divisor another number")


def _divides_by_zero(node: Expr) -> bool:
    if not (isinstance(node, Apply) and node.op in (Op.FLOORDIV, Op.MOD)):
        return False
    divisor = node.args[1]
    return isinstance(divisor, Const) and divisor.type is Type.I32 and divisor.value == 0


def _check_operands(op: Op, args: Sequence[Expr], span: Span) -> None:
    types = {arg.type for arg in args}
    symbol = "-" if op is Op.NEG else op.value
    given = " and ".join(A_TYPE[arg.type] for arg in args)
    if op in _ON_INTS and types != {Type.I32}:
        wanted = "two ints" if op in (Op.SHL, Op.SHR) else "two ints or two bools"
        remedy = "use `floor` to make an int"
        if Type.BOOL in types:
            remedy = f"`{symbol}` binds tighter than a comparison; are parentheses missing?"
        if op is Op.BITXOR and Type.F32 in types:
            remedy = "write `**` for a power"
        raise SpecError(f"`{symbol}` takes {wanted}, not {given}", span, remedy)
    if Type.BOOL in types:
        wanted = "numbers" if len(args) > 1 else "a number"
        raise SpecError(f"`{symbol}` takes {wanted}, not {given}", span, CHOOSE_A_NUMBER)


def _check_exponent(exponent: Expr, span: Span) -> None:
    if not (isinstance(exponent, Const) and 0 <= exponent.value <= limits.EXPONENT):
        message = f"a power of an int needs a constant exponent from 0 to {limits.EXPONENT}"
        raise SpecError(message, span, "make the base a float, as in `2.0 ** x`, or write `1 << x`")

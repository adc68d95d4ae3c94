"""Whether a model's spec may show keys that its engine does not have."""

import math
import operator
from functools import cache

from attnc.dsl.ir import Apply, Builtin, Const, Expr, Op, Read, Type

# An int as multiples of `q` and of `k`, and a constant.
_Line = tuple[int, int, int]
_ORDERS = {Op.LT: operator.lt, Op.LE: operator.le, Op.GT: operator.gt, Op.GE: operator.ge}
_EITHER = frozenset((False, True))


def may_add_keys(mask: Expr, least: float = -math.inf, most: float = math.inf) -> bool:
    """Whether it may be true with `q - k` in that range, where the model's own mask is false.

    It follows only sums of `q` and `k`. In doubt, the answer is yes.
    """

    @cache
    def line(x: Expr) -> _Line | None:
        if isinstance(x, Const) and x.type is Type.I32:
            # A larger one might make a sum wrap.
            return (0, 0, int(x.value)) if abs(x.value) <= 2**28 else None
        if isinstance(x, Builtin):
            return {"q": (1, 0, 0), "k": (0, 1, 0)}.get(x.name)
        if isinstance(x, Apply) and x.op in (Op.ADD, Op.SUB):
            return joined(x.args[0], x.args[1], 1 if x.op is Op.ADD else -1)
        return None

    def joined(x: Expr, y: Expr, sign: int) -> _Line | None:
        a, b = line(x), line(y)
        return a and b and (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2])

    def ends(x: Expr, y: Expr) -> tuple[float, float]:
        """Of `x - y`."""
        if isinstance(x, Apply) and x.op is Op.ABS:
            inner, bound = line(x.args[0]), line(y)
            if inner in ((1, -1, 0), (-1, 1, 0)) and bound and bound[:2] == (0, 0):
                return max(least, -most, 0) - bound[2], math.inf
        found = joined(x, y, -1)
        if not found or not found[0] or found[0] != -found[1]:
            return -math.inf, math.inf
        a, b = (found[0] * distance + found[2] for distance in (least, most))
        return min(a, b), max(a, b)

    @cache
    def values(x: Expr) -> frozenset[bool]:
        if isinstance(x, Const | Read):
            return frozenset([isinstance(x, Const) and bool(x.value)])
        assert isinstance(x, Apply)
        if x.op is Op.NOT:
            return frozenset(not each for each in values(x.args[0]))
        if x.op in (Op.AND, Op.OR):
            join, parts = all if x.op is Op.AND else any, [values(y) for y in x.args]
            return frozenset(join(map(pick, parts)) for pick in (min, max))
        if x.op is Op.SELECT:
            return frozenset().union(*(values(x.args[2 - y]) for y in values(x.args[0])))
        low, high = ends(*x.args)
        if x.op in _ORDERS:
            return frozenset(_ORDERS[x.op](end, 0) for end in (low, high))
        return _EITHER if low <= 0 <= high else frozenset([x.op is Op.NE])

    return True in values(mask)

"""Finding a key's distance from its query in a score, however the spec spells it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import DISTANCE, POSITION
from attnc.codegen.ir.statements import decided
from attnc.codegen.ir.values import ANY_INT, Axis, Prim, Value, ordered
from attnc.codegen.score.rewriting import moves, replaced, rewrite
from attnc.dsl.ir import COMPARISONS, Type

# An int as a sum of multiples, which is exact since ints wrap. The constant is a multiple of ONE.
Sum = dict[Value, int]

_ORDERS = frozenset(Prim[op.name] for op in COMPARISONS if op.name in Prim.__members__)
# A position near the key or the row, and how far beyond it the key is.
ANCHOR = b.param("k_anchor", POSITION)
ONWARD = b.param("onward", axes=Axis.KEY, type=Type.F32)


def sums(root: Value) -> dict[Value, Sum]:
    """Of each int beneath `root`."""
    found: dict[Value, Sum] = {}
    for value in (v for v in ordered(root) if v.type is Type.I32):
        x, y = value.args[:1], value.args[-1:]
        if value.is_const:
            parts = [({b.ONE: value.lo}, 1)]
        elif value.prim in (Prim.ADD, Prim.SUB):
            parts = [(found[x[0]], 1), (found[y[0]], 1 if value.prim is Prim.ADD else -1)]
        elif value.prim is Prim.NEG:
            parts = [(found[x[0]], -1)]
        elif value.prim is Prim.MUL and y[0].is_const:
            parts = [(found[x[0]], y[0].lo)]
        else:
            parts = [({value: 1}, 1)]
        found[value] = combined(*parts)
    return found


def combined(*parts: tuple[Sum, int]) -> Sum:
    whole: Counter[Value] = Counter()
    for part, factor in parts:
        whole.update({term: factor * count for term, count in part.items()})
    return {term: n for term, count in whole.items() if (n := b.const(count).lo)}


def total(terms: Sum) -> Value:
    def add(so_far: Value, term: Value) -> Value:
        if terms[term] != -1:
            return b.add(so_far, b.mul(term, terms[term]))
        return b.neg(term) if so_far is b.ZERO else b.sub(so_far, term)

    return reduce(add, sorted(terms, key=lambda term: term.is_const), b.ZERO)


@dataclass(frozen=True)
class Distance:
    """`k - origin`, where the origin is `q` and something that a tile's rows share."""

    param: Value
    k: Value
    origin: Value

    def at(self, k: Value) -> Value:
        return b.sub(k, self.origin, self.param.range)

    def spelled(self, root: Value) -> Value:
        return replaced(root, {self.param: self.at(self.k)})

    def ramped(self, root: Value) -> Value:
        """`root` with floats of the distance counted on from ANCHOR.

        They are the same below 2**24 and a rounding apart beyond, so decisions and angles stay.
        """
        if self.param.range == ANY_INT:
            return root

        def as_float(x: Value) -> Value | None:
            if x is self.param:
                return b.add(b.to_float(self.at(ANCHOR)), ONWARD)
            if not moves(x):
                return b.to_float(x)
            if x.prim in (Prim.NEG, Prim.ABS, Prim.MIN, Prim.MAX) and x.range != ANY_INT:
                args = [found for arg in x.args if (found := as_float(arg)) is not None]
                return b.real(x.prim, *args) if len(args) == len(x.args) else None
            return None

        angles = (v.args[0] for v in ordered(root) if v.prim in (Prim.SIN, Prim.COS))
        kept = decided(root).union(ordered(*angles))

        def rule(value: Value, _: tuple[Value, ...]) -> Value | None:
            if value in kept:
                return value
            return as_float(value.args[0]) if value.prim is Prim.TO_FLOAT else None

        return rewrite(root, rule)


def find_distance(logit: Value, names: Mapping[str, Value]) -> tuple[Value, Distance]:
    """The logit, with the distance's parameter wherever `q` and `k` are only subtracted."""
    q, k, kept = names["q"], names["k"], decided(logit)

    def as_ints(value: Value, args: tuple[Value, ...]) -> Value | None:
        ints = [arg.args[0] for arg in args if arg.prim is Prim.TO_FLOAT]
        if value.prim is Prim.SUB and value not in kept and set(ints) == {q, k}:
            return b.to_float(b.sub(ints[0], ints[1], DISTANCE))
        return None

    logit = rewrite(logit, as_ints)
    forms = sums(logit)
    of_distance = {v: form for v, form in forms.items() if form.get(k, 0) == -form.get(q, 0) != 0}

    def shift_of(form: Sum) -> Sum:
        shared = {term: n for term, n in form.items() if not term.axes and not term.is_const}
        return combined((shared, -form[k])) if abs(form[k]) == 1 else {}

    # Counted from a request's first new token, a query is as tame as `q` is.
    token = {names["kv_len"]: -1, names["q_len"]: 1}
    shifts = [shift_of(form) for form in of_distance.values()]
    shift = token if token in shifts else shifts[0] if shifts else {}
    span = DISTANCE if shift in ({}, token) else ANY_INT
    origin = {q: 1} | shift
    distance = Distance(b.param("distance", span, Axis.ROW | Axis.KEY), k, total(origin))
    zero = {distance.param: 1, k: -1} | origin

    def is_query(value: Value) -> bool:
        return span != ANY_INT and forms.get(value) == origin

    done: dict[Value, Value] = {}

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        done.update(zip(value.args, args, strict=True))
        if form := of_distance.get(value):
            rest = combined((form, 1), (zero, form[k]))
            return total(combined(*(({done.get(term, term): n}, 1) for term, n in rest.items())))
        if value.prim in _ORDERS and k in value.args and any(map(is_query, value.args)):
            return b.rebuild(value, tuple(distance.param if x is k else b.ZERO for x in value.args))
        return None

    return rewrite(logit, rule), distance

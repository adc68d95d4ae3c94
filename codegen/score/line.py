"""Tiles over which a score is a straight line in the key, which a softmax takes almost for free.

There a row's logit is `factor * (core + tilt * (k - k_anchor)) + offset`. The core is the dot
product, or a function of it that no key changes, such as a cap.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from attnc.codegen.ir import build as b
from attnc.codegen.ir.expressions import POSITION
from attnc.codegen.ir.values import ANY_INT, Prim, Range, Value, ordered
from attnc.codegen.score.distance import ANCHOR, Distance, sums
from attnc.codegen.score.rewriting import moves, names_of, narrowed, replaced
from attnc.dsl.ir import Type

# A line is looked for between _FAR and a distance within _NEAR. Sums of such distances cannot wrap.
_NEAR, _FAR = 1 << 16, 1 << 29
# Within these, the terms' roundings stay far below a weight's, whatever the terms cancel.
_FACTORS, _MOST_RISE, _MOST_OFFSET = (1e-12, 1e12), 512.0, 2.0**22
# Within this, a product with a scale neither overflows nor vanishes where the score's would not.
_GAINS = 1e-3, 1e3

_ZERO, _ONE = b.const(0.0), b.const(1.0)
_FIRST, _LAST = b.param("k_first", POSITION), b.param("k_last", POSITION)
_SCALE = b.param("scale", type=Type.F32)


class _Form(NamedTuple):
    """`factor * core + bias`, where the bias rises by `slope` a key."""

    core: Value | None
    factor: Value
    bias: Value
    slope: Value


@dataclass(frozen=True)
class Fit:
    core: Value | None  # of `s` times `gain`; None for the dot product, which is not yet scaled
    gain: float
    results: dict[str, Value]  # holds, factor, tilt and offset

    @property
    def values(self) -> list[Value]:
        return [*self.results.values(), *([] if self.core is None else [self.core])]


def _plus(x: Value, y: Value) -> Value:
    return y if x is _ZERO else x if y is _ZERO else b.add(x, y)


def _form(logit: Value, s: Value, rising: tuple[Value, ...]) -> _Form | None:
    """`rising` are the ints that go up by one from key to key."""
    forms: dict[Value, _Form | None] = {}
    ints = sums(logit)

    def scaled(form: _Form, prim: Prim, *by: Value) -> _Form:
        def scale(x: Value) -> Value:
            if x is _ZERO or (x is _ONE and prim is Prim.MUL):
                return x if x is _ZERO else by[0]
            return b.real(prim, x, *by, exact=False if prim is Prim.DIV else None)

        return _Form(form.core, *map(scale, form[1:]))

    def of(value: Value) -> _Form | None:
        if not moves(value):
            return _Form(None, _ZERO, value, _ZERO)
        if value.prim is Prim.TO_FLOAT and value.args[0].range != ANY_INT:
            counts = {term: n for term, n in ints[value.args[0]].items() if moves(term)}
            if set(counts) <= set(rising):
                return _Form(None, _ZERO, value, b.const(float(sum(counts.values()))))
        args = [form for arg in value.args if (form := forms.get(arg))]
        if len(args) == len(value.args):
            match value.prim:
                case Prim.NEG:
                    return scaled(args[0], Prim.NEG)
                case Prim.ADD | Prim.SUB if args[0].core is None or args[1].core is None:
                    x, y = args[0], args[1] if value.prim is Prim.ADD else scaled(args[1], Prim.NEG)
                    return _Form(y.core if x.core is None else x.core, *map(_plus, x[1:], y[1:]))
                case Prim.MUL | Prim.DIV if not moves(value.args[1]):
                    return scaled(args[0], value.prim, value.args[1])
                case Prim.MUL if not moves(value.args[0]):
                    return scaled(args[1], Prim.MUL, value.args[0])
        leaves = {v for v in ordered(value) if v.prim is Prim.PARAM and moves(v)}
        return _Form(value, _ONE, _ZERO, _ZERO) if leaves == {s} else None

    for value in (v for v in ordered(logit) if v.type is Type.F32):
        forms[value] = of(value)
    found = forms[logit]
    return found if found and found.core is not None else None


def _regions(logit: Value, s: Value, distance: Distance) -> dict[Range, _Form]:
    """The distances between which the score is a line: all, or those far to either side."""

    def between(span: Range) -> _Form | None:
        within = b.param("distance", span, distance.param.axes)
        return _form(narrowed(logit, distance.param, within), s, (within, distance.k))

    for span in distance.param.range, (-_FAR, _FAR):
        if form := between(span):
            return {span: form}
    found: dict[Range, _Form] = {}
    for side in (lambda end: (-_FAR, -end), lambda end: (end, _FAR)) * (
        "distance" in names_of(logit)
    ):
        ends = range(-_NEAR, _NEAR)
        if between(side(ends[-1])):
            end = ends[bisect_left(ends, True, key=lambda end: bool(between(side(end))))]
            form = between(side(end))
            if form and all(form.core is other.core for other in found.values()):
                found[side(end)] = form
    return found


def _results(form: _Form, s: Value, span: Range, distance: Distance) -> dict[str, Value]:
    factor = b.mul(form.factor, _SCALE) if form.core is s else form.factor
    keys, first = b.sub(_LAST, _FIRST, POSITION), distance.at(_FIRST)
    # Outside its region the line is not used, but its ints must still keep to their ranges.
    anchor = b.minimum(b.maximum(distance.at(ANCHOR), span[0]), span[1])
    at_anchor = {b.param("distance", span, distance.param.axes): anchor, distance.k: ANCHOR}
    offset, is_level = replaced(form.bias, at_anchor), form.slope is _ZERO
    inside = b.both(
        b.le(span[0], first), b.le(first, b.sub(span[1], b.minimum(keys, 2 * _FAR + 1)))
    )
    holds = b.both(
        b.TRUE if span == distance.param.range else inside,
        b.le(_FACTORS[0], factor),
        b.le(factor, _FACTORS[1]),
        b.le(b.absolute(offset), _MOST_OFFSET),
        b.TRUE if is_level else b.le(b.mul(b.absolute(form.slope), b.to_float(keys)), _MOST_RISE),
    )
    tilt = _ZERO if is_level else b.real(Prim.DIV, form.slope, factor, exact=False)
    return {"holds": holds, "factor": factor, "tilt": tilt, "offset": offset}


def _gain(core: Value, s: Value) -> tuple[Value, float]:
    """A constant factor of `s` can join the scale. `build.mul` puts it last."""
    first, *others = [v for v in ordered(core) if s in v.args]
    gain = first.args[-1].data
    if others or first.prim is not Prim.MUL or not isinstance(gain, float):
        return core, 1.0
    return (replaced(core, {first: s}), gain) if _GAINS[0] <= gain <= _GAINS[1] else (core, 1.0)


def fit(logit: Value, s: Value, distance: Distance) -> Fit | None:
    """None if the score is a line over no tile."""
    regions = _regions(logit, s, distance)
    if not regions:
        return None
    results, *others = (_results(form, s, span, distance) for span, form in regions.items())
    for other in others:
        chosen = {name: b.select(other["holds"], other[name], x) for name, x in results.items()}
        results = chosen | {"holds": b.either(results["holds"], other["holds"])}
    (core,) = {form.core for form in regions.values()}
    assert core is not None
    if results["holds"] is b.FALSE:
        return None
    return Fit(None, 1.0, results) if core is s else Fit(*_gain(core, s), results)

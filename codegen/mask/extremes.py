"""A tile's rows in a few numbers: the least and the greatest of each term that the rows decide."""

import math

from attnc.codegen.ir import build as b
from attnc.codegen.ir.values import Axis, Prim, Value
from attnc.dsl.ir import Type

# A kernel keeps them while it walks. Further terms are bounded from their operands.
_MOST_TERMS = 12


class Extremes:
    """Gathers the results of one function, as tests ask for them as parameters."""

    def __init__(self) -> None:
        self.results: dict[str, Value] = {}
        self._known: dict[Value, tuple[Value, Value]] = {}

    def has_room_for(self, value: Value) -> bool:
        return value in self._known or value.prim is Prim.PARAM or len(self._known) < _MOST_TERMS

    def of(self, value: Value) -> tuple[Value, Value]:
        if Axis.ROW not in value.axes:
            return value, value
        if value not in self._known:
            names = f"row_lo{len(self._known)}", f"row_hi{len(self._known)}"
            self.results |= zip(names, _over_rows(value), strict=True)
            lo, hi = (b.param(name, value.range, type=value.type) for name in names)
            self._known[value] = lo, hi
        return self._known[value]


def _over_rows(x: Value) -> tuple[Value, Value]:
    if x.type is Type.BOOL:
        return b.over_rows(Prim.ROW_ALL, x), b.over_rows(Prim.ROW_ANY, x)
    lo = hi = x
    if x.type is Type.F32:
        lo, hi = (b.select(b.eq(x, x), x, end) for end in (-math.inf, math.inf))
    return b.over_rows(Prim.ROW_MIN, lo), b.over_rows(Prim.ROW_MAX, hi)

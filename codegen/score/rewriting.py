"""Rewriting a score's values, and folding what narrower ranges then decide."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from attnc.codegen.ir import build as b
from attnc.codegen.ir import integers
from attnc.codegen.ir.hoisting import folded
from attnc.codegen.ir.values import SMOOTH, Axis, Prim, Value, ordered
from attnc.dsl.ir import Type

_INT_BUILDERS: dict[Prim, Callable[..., Value]] = {
    Prim.ADD: b.add,
    Prim.SUB: b.sub,
    Prim.MUL: b.mul,
    Prim.NEG: b.neg,
    Prim.ABS: lambda x: b.neg(x) if x.hi <= 0 else b.absolute(x),
    Prim.MIN: b.minimum,
    Prim.MAX: b.maximum,
    Prim.SHR: partial(integers.shift, Prim.SHR),
}
# Each is monotone in every operand, so its extremes are at the corners of their bounds.
_MONOTONE: dict[Prim, Callable[..., float]] = {
    Prim.ADD: np.add,
    Prim.SUB: np.subtract,
    Prim.MUL: np.multiply,
    Prim.DIV: np.divide,
    Prim.NEG: np.negative,
    Prim.MIN: np.minimum,
    Prim.MAX: np.maximum,
    Prim.FLOOR: np.floor,
    Prim.SQRT: np.sqrt,
    **{prim: exact for prim, exact in SMOOTH.items() if prim not in (Prim.SIN, Prim.COS)},
}
_UNROUNDED = frozenset({Prim.NEG, Prim.MIN, Prim.MAX, Prim.FLOOR})
# Covers a rounding, and the absolute error of a function that hardware approximates.
_ROUNDING, _APPROXIMATION = 2.0**-21, 2.0**-9

Bounds = tuple[float, float]


def moves(value: Value) -> bool:
    return Axis.KEY in value.axes


def names_of(value: Value) -> set[str]:
    return {str(v.data) for v in ordered(value) if v.prim is Prim.PARAM}


def outermost(roots: Iterable[Value], wanted: Callable[[Value], bool]) -> list[Value]:
    """The wanted values that `roots` reach without passing through another, in order."""
    roots = list(roots)
    values, reached = ordered(*roots), set(roots)
    found = []
    for value in reversed(values):
        if value in reached and wanted(value):
            found.append(value)
        elif value in reached:
            reached.update(value.args)
    return found[::-1]


def rewrite(root: Value, rule: Callable[[Value, tuple[Value, ...]], Value | None]) -> Value:
    """From the leaves up. `rule` gets a value and its new arguments, and may leave it be."""
    new: dict[Value, Value] = {}
    for value in ordered(root):
        args = tuple(new[arg] for arg in value.args)
        ruled = rule(value, args)
        new[value] = _rebuilt(value, args) if ruled is None else ruled
    return new[root]


def replaced(root: Value, by: Mapping[Value, Value]) -> Value:
    return rewrite(root, lambda value, _: by.get(value))


def _rebuilt(old: Value, args: tuple[Value, ...]) -> Value:
    if args == old.args:
        return old
    if old.prim is Prim.LOAD and args[0] is b.FALSE:
        return b.const({Type.BOOL: False, Type.I32: 0, Type.F32: 0.0}[old.type])
    if old.type is not Type.I32:
        return b.rebuild(old, args)
    if old.prim is Prim.QUOT and args[0].lo >= 0 and args[1].lo > 0:
        return integers.floor_div(*args)
    if old.prim is Prim.TO_INT and isinstance(args[0].data, float):
        return b.const(int(args[0].data))
    if old.prim in _INT_BUILDERS:
        # A range that was proved for the old value holds for the new one, which equals it.
        new = _INT_BUILDERS[old.prim](*args)
        if old.lo <= new.lo and new.hi <= old.hi:
            return new
    return folded(b.rebuild(old, args))


def narrowed(root: Value, old: Value, new: Value) -> Value:
    """`root` where `old` is known to keep to `new`'s range. Floats carry bounds here too."""
    bounds: dict[Value, Bounds | None] = {}

    def of(value: Value) -> Bounds | None:
        if value not in bounds:
            bounds[value] = _bounds(value, [of(arg) for arg in value.args if _is_number(arg)])
        return bounds[value]

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        known = [found for arg in args if _is_number(arg) and (found := of(arg))]
        if value is old:
            return new
        if not args or args[0].type is not Type.F32 or len(known) < len(args):
            return None
        return _decided(value, args, known[0], known[-1])

    return rewrite(root, rule)


def _is_number(value: Value) -> bool:
    return value.type is not Type.BOOL


def _decided(value: Value, args: tuple[Value, ...], x: Bounds, y: Bounds) -> Value | None:
    """What bounds tell of an operation on floats. Those that have bounds are no NaN."""
    apart, below = x[1] < y[0] or y[1] < x[0], x[1] < y[0]
    match value.prim:
        case Prim.TO_INT:
            return b.integer(Prim.TO_INT, args, (int(x[0]), int(x[1])))
        case Prim.LT | Prim.LE if apart:
            return b.const(below)
        case Prim.EQ | Prim.NE if apart or args[0] is args[1]:
            return b.const(apart is (value.prim is Prim.NE))
        case Prim.MIN | Prim.MAX if apart:
            return args[below is (value.prim is Prim.MAX)]
        case Prim.ABS if x[0] > 0 or x[1] < 0:
            return args[0] if x[0] > 0 else b.neg(args[0])
    return None


def _bounds(value: Value, args: list[Bounds | None]) -> Bounds | None:
    """None if it may be infinite or a NaN."""
    known = [arg for arg in args if arg]
    if value.type is Type.I32:
        return value.range
    if isinstance(value.data, float):
        return (value.data, value.data) if math.isfinite(value.data) else None
    if not known or len(known) < len(args):
        return None
    if value.prim is Prim.TO_FLOAT:
        return float(np.float32(known[0][0])), float(np.float32(known[0][1]))
    if value.prim is Prim.SELECT:
        return min(lo for lo, _ in known), max(hi for _, hi in known)
    if value.prim not in _MONOTONE or (value.prim is Prim.DIV and math.prod(known[1]) <= 0):
        return None
    with np.errstate(all="ignore"):
        corners = np.asarray(_MONOTONE[value.prim](*np.meshgrid(*known)))
    if not np.all(np.abs(corners) < 1e30):
        return None
    slack = 0.0 if value.prim in _UNROUNDED else _ROUNDING * np.abs(corners)
    if value.data is False:
        slack = _APPROXIMATION * (1 + np.abs(corners))
    return float(np.min(corners - slack)), float(np.max(corners + slack))

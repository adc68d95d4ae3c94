"""Operators on constants, with the meaning that they have at run time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnc.dsl.ir import COMPARISONS, INT_MAX, INT_MIN, Const, Op, Type
from attnc.dsl.source import Span

_COMMON: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.POW: operator.pow,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}
_INTS: dict[Op, Callable[..., Any]] = {
    **_COMMON,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.MIN: min,
    Op.MAX: max,
    Op.BITAND: operator.and_,
    Op.BITOR: operator.or_,
    Op.BITXOR: operator.xor,
    Op.SHL: lambda a, b: a << (b % 32),
    Op.SHR: lambda a, b: a >> (b % 32),
}
# On arrays of int32, which wrap by themselves.
ON_ARRAYS: dict[Op, Callable[..., Any]] = {
    **_COMMON,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
}
# On numpy's floats, which give infinities and NaN where Python's raise.
_FLOATS: dict[Op, Callable[..., Any]] = {
    **_COMMON,
    Op.FLOORDIV: lambda a, b: np.floor(a / b),
    Op.MOD: lambda a, b: a - np.floor(a / b) * b,
    Op.MIN: np.fmin,
    Op.MAX: np.fmax,
    Op.DIV: operator.truediv,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.LOG: np.log,
    Op.LOG2: np.log2,
    Op.TANH: np.tanh,
    Op.FLOAT: float,
}


def constant(value: bool | int | float, span: Span) -> Const:
    if isinstance(value, float):
        return _float(value, value, span)
    return Const(Type.BOOL if isinstance(value, bool) else Type.I32, span, value, value)


def wrap(value: int) -> int:
    return (value - INT_MIN) % 2**32 + INT_MIN


def fold(op: Op, args: Sequence[Const], span: Span) -> Const:
    """Any operator but AND, OR and SELECT. An int divisor is not zero."""
    exact = [arg.exact for arg in args]
    if op is Op.NOT:
        return constant(not exact[0], span)
    if op in COMPARISONS:
        return constant(bool(_COMMON[op](*exact)), span)
    if op is Op.FLOOR:
        clamped = 0 if math.isnan(exact[0]) else min(max(exact[0], INT_MIN), INT_MAX)
        return constant(math.floor(clamped), span)
    if args[0].type is Type.I32 and op is not Op.FLOAT:
        return constant(wrap(_INTS[op](*exact)), span)
    with np.errstate(all="ignore"):
        value = _FLOATS[op](*(np.float64(arg.value) for arg in args))
        return _float(float(value), float(_FLOATS[op](*map(np.float64, exact))), span)


def _float(value: float, unrounded: float, span: Span) -> Const:
    with np.errstate(over="ignore"):
        return Const(Type.F32, span, value, float(np.float32(unrounded)))
